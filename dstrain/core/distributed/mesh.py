"""The device mesh gives a rank's position on each axis of parallelism. It imports no torch."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Axis:
    """Describes one dimension of the mesh: its size, this rank's index and its process group."""

    size: int = 1
    rank: int = 0
    group: Any = field(default=None, compare=False)  # None is torch's default process group.


@dataclass(frozen=True)
class Mesh:
    """Holds the axes. Batching, seeding, loss scaling and memory use `data`, never the world.

    Only the data axis has more than one rank so far. A plan's mesh has sizes and no groups.
    """

    data: Axis = Axis()
    sequence: Axis = Axis()
    tensor: Axis = Axis()
    expert: Axis = Axis()  # It divides the data axis, and so adds no ranks.

    @property
    def world_size(self) -> int:
        return self.data.size * self.sequence.size * self.tensor.size
