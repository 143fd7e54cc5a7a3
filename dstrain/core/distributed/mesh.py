"""The device mesh gives a rank's position on each axis of parallelism. It imports no torch."""

from dataclasses import dataclass, field
from typing import Any, Self

AXES = ("sequence", "tensor", "expert")  # Each has the option `<axis>_parallel_size`.


@dataclass(frozen=True)
class Axis:
    """Describes one dimension of the mesh: its size, this rank's index and its process group."""

    size: int = 1
    rank: int = 0
    group: Any = field(default=None, compare=False)  # None is torch's default process group.


@dataclass(frozen=True)
class Mesh:
    """Holds the axes. The ranks that share a place on `data` get the same examples.

    The world is laid out as [data, sequence, tensor], so the ranks that exchange activations are
    neighbours. A plan's mesh has no groups, and DeepSpeed makes those of `tensor` and `expert`.
    """

    data: Axis = Axis()
    sequence: Axis = Axis()
    tensor: Axis = Axis()
    expert: Axis = Axis()  # It divides the sharding axis, and so adds no ranks.

    @classmethod
    def of(
        cls, world: int, rank: int = 0, sequence: int = 1, tensor: int = 1, expert: int = 1
    ) -> Self:
        return cls(
            Axis(world // (sequence * tensor), rank // (sequence * tensor)),
            Axis(sequence, rank // tensor % sequence),
            Axis(tensor, rank % tensor),
            Axis(expert, rank // tensor % expert),
        )

    @property
    def world_size(self) -> int:
        return self.data.size * self.sequence.size * self.tensor.size

    @property
    def sharding(self) -> Axis:
        """Return the axis of the ranks that average their gradients, over which ZeRO shards."""
        data, sequence = self.data, self.sequence
        return Axis(data.size * sequence.size, data.rank * sequence.size + sequence.rank)

    @property
    def is_first_of_its_examples(self) -> bool:
        """Return whether this rank reports the sums that all ranks with its examples have."""
        return not (self.sequence.rank or self.tensor.rank)

    @property
    def degrees(self) -> dict[str, int]:
        """Return the size of each axis but `data` that has several ranks."""
        return {name: size for name in AXES if (size := getattr(self, name).size) > 1}

    @property
    def splits_weights(self) -> bool:
        return self.tensor.size > 1 or self.expert.size > 1

    def __str__(self) -> str:
        return ", ".join(f"{name} parallel x {size}" for name, size in self.degrees.items())
