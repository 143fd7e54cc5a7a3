"""Says where a rank's part of a weight lies in the whole, under tensor or expert parallelism."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple, Self

if TYPE_CHECKING:
    from torch import Tensor


class Stripes(NamedTuple):
    """Of the flattened whole, a part has `width` elements in every `stride`, from `offset` on."""

    offset: int
    width: int
    stride: int

    @classmethod
    def of_box(cls, whole: Sequence[int], corner: Sequence[int], shape: Sequence[int]) -> Self:
        """Describe a box that is narrower than the whole along only its first two dimensions."""
        strides = [math.prod(whole[axis + 1 :]) for axis in range(len(whole))]
        offset = sum(index * stride for index, stride in zip(corner, strides, strict=False))
        return cls(offset, math.prod(shape[1:]), strides[0])

    def index(self, position: int) -> int:  # type: ignore[override]
        """Return the index in the whole of an element of the part."""
        return self.offset + position // self.width * self.stride + position % self.width

    def count_before(self, index: int) -> int:
        """Return how many of the part's elements come before this index of the whole."""
        stripes, rest = divmod(max(0, index - self.offset), self.stride)
        return stripes * self.width + min(rest, self.width)

    def views(
        self, whole: "Tensor", origin: int, part: "Tensor", start: int
    ) -> Iterator[tuple["Tensor", "Tensor"]]:
        """Yield views of the same elements in a range of the whole and in a range of the part.

        The first range begins at the index `origin`, and the second at the position `start`.
        """
        stop, width = start + len(part), self.width
        full = min(stop, math.ceil(start / width) * width), max(start, stop // width * width)
        for first, end in itertools.pairwise(sorted({start, *full, stop})):
            shape = math.ceil((end - first) / width), min(width, end - first)
            offset = whole.storage_offset() + self.index(first) - origin
            own = part[first - start : end - start].view(shape)
            yield whole.as_strided(shape, (self.stride, 1), offset), own
