"""Reads any range of a checkpoint's tensor, however the ranks that wrote it had sharded it."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from dstrain.core.stripes import Stripes

TRAINED, FROZEN = "rank", "frozen"  # file name prefixes; frozen files are hard-linked


class StoredSlice(NamedTuple):
    file: Path
    key: str
    start: int
    length: int
    stripes: Stripes | None = None  # If it is set, `start` counts only these elements.


class LazyTensor(ABC):
    """A tensor that takes no memory until it is read."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.numel * self.dtype.itemsize

    @abstractmethod
    def read_full(self, dtype: torch.dtype | None = None) -> torch.Tensor: ...


@dataclass(frozen=True)
class StoredTensor(LazyTensor):
    shape: tuple[int, ...]
    dtype: torch.dtype
    slices: Sequence[StoredSlice]

    @property
    def was_trained(self) -> bool:
        return any(part.file.name.startswith(TRAINED) for part in self.slices)

    def read(
        self,
        start: int,
        length: int,
        dtype: torch.dtype | None = None,
        stripes: Stripes | None = None,
    ) -> torch.Tensor:
        """Return a range of the flattened tensor, or of only the elements in `stripes`."""
        values = torch.empty(length, dtype=dtype or self.dtype)
        if stripes is None:
            for part in self.slices:
                _read_overlap(part, values, start)
        elif length:
            origin, last = stripes.index(start), stripes.index(start + length - 1)
            around = self.read(origin, last + 1 - origin, dtype)
            for stored, own in stripes.views(around, origin, values, start):
                own.copy_(stored)
        return values

    def read_full(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        return self.read(0, self.numel, dtype).view(self.shape)


def _read_overlap(part: StoredSlice, values: torch.Tensor, start: int) -> None:
    """Copy what a slice holds of the range that begins at `start` into `values`."""
    first, end = start, start + len(values)
    if part.stripes:
        first, end = map(part.stripes.count_before, (first, end))
    first, end = max(first, part.start), min(end, part.start + part.length)
    if first >= end:
        return
    # Open it for each read, so that mapped pages do not pile up in this process.
    with safe_open(part.file, "pt") as file:
        mapped = file.get_tensor(part.key).flatten()[first - part.start : end - part.start]
    if part.stripes is None:
        values[first - start : end - start] = mapped
        return
    for wanted, stored in part.stripes.views(values, start, mapped, first):
        wanted.copy_(stored)


def materialise(tree: Any, device: torch.device | str = "cpu") -> Any:
    """Return a copy of the tree with its stored tensors loaded onto `device`."""
    if isinstance(tree, StoredTensor):
        return tree.read_full().to(device)
    if isinstance(tree, dict):
        return {key: materialise(value, device) for key, value in tree.items()}
    if isinstance(tree, list):
        return [materialise(value, device) for value in tree]
    return tree


def slices_in(tree: Any) -> Iterator[StoredSlice]:
    if isinstance(tree, StoredTensor):
        yield from tree.slices
    elif isinstance(tree, dict | list):
        for branch in tree.values() if isinstance(tree, dict) else tree:
            yield from slices_in(branch)
