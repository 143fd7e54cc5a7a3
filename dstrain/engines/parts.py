"""A part ties a parameter that an engine holds to the model's own weight, under its own name."""

import math
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dstrain.core.distributed.mesh import Axis
from dstrain.core.protocols import Slice
from dstrain.core.stripes import Stripes


@dataclass(frozen=True)
class Part:
    """A parameter is all of its weight, unless tensor or expert parallelism has split that."""

    name: str
    shape: tuple[int, ...]  # of the whole weight
    holders: Axis  # the ranks whose parameter has the same values
    stripes: Stripes | None = None

    def share(self, values: Tensor) -> Slice:
        """Return this rank's shard of a tensor that all of the holders have in full."""
        size = math.ceil(values.numel() / self.holders.size)
        start = min(size * self.holders.rank, values.numel())
        shape = self.shape if self.stripes else tuple(values.shape)
        return Slice(shape, start, values.detach().flatten()[start : start + size], self.stripes)

    def read(self, stored: Any, like: Tensor) -> Tensor:
        """Return the parameter's values in a checkpoint's tensor."""
        values: Tensor = stored.read(0, like.numel(), stripes=self.stripes)
        return values.view(like.shape)
