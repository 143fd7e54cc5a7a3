"""Choose each step's examples from the seed and the position alone, never from the ranks."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from dstrain.config.planning.facts import Position
from dstrain.data.examples import unpacked

WHOLE = slice(None)


class Examples(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int) -> Any: ...


@dataclass(frozen=True)
class Draw:
    """A draw holds the examples of one step, and the position of the run after it."""

    examples: list[Any]
    position: Position
    epoch: float
    ends_epoch: bool


class Sampler(Protocol):
    def draws(self, start: Position, batch_size: int, part: slice = WHOLE) -> Iterator[Draw]:
        """Yield the steps after `start`, without end, each with only this part of its examples."""


def permutation(count: int, seed: int | None, *context: int) -> NDArray[np.int64]:
    """Return a permutation of `range(count)`, which is the identity if there is no seed."""
    if seed is None:
        return np.arange(count)
    # NumPy keeps RandomState's stream the same across releases, unlike Generator's.
    return np.random.RandomState([seed, *context]).permutation(count)


@dataclass(frozen=True)
class Subset:
    examples: Examples
    indices: Any

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self.examples[self.indices[index]]


class Joined:
    def __init__(self, parts: Sequence[Examples]) -> None:
        self.parts = parts
        self.starts = np.cumsum([0, *map(len, parts)])

    def __len__(self) -> int:
        return int(self.starts[-1])

    def __getitem__(self, index: int) -> Any:
        part = int(np.searchsorted(self.starts, index, side="right")) - 1
        return self.parts[part][index - self.starts[part]]


def hold_out(examples: Examples, held: int, seed: int) -> tuple[Subset, Subset]:
    """Return the examples to train on and those to evaluate on, each in the order of the file."""
    drawn = permutation(len(examples), seed)
    return Subset(examples, np.sort(drawn[held:])), Subset(examples, np.sort(drawn[:held]))


@dataclass(frozen=True)
class Epochs:
    """This sampler gives each step the next examples of the epoch, or as many as are left."""

    examples: Joined
    weights: Sequence[float]  # One for each part. Without them, every example is taken once.
    seed: int | None

    def draws(self, start: Position, batch_size: int, part: slice = WHOLE) -> Iterator[Draw]:
        step, offset = start.step, start.offset
        for epoch in itertools.count(start.epoch):
            order = self._order(epoch)
            for first in range(offset, len(order), batch_size):
                step, end = step + 1, min(first + batch_size, len(order))
                examples = unpacked(self.examples[index] for index in order[first:end][part])
                position = Position(step, epoch, end)
                yield Draw(examples, position, epoch + end / len(order), end == len(order))
            offset = 0

    def _order(self, epoch: int) -> NDArray[np.int64]:
        count = len(self.examples)
        if len(self.weights) < 2:
            return permutation(count, self.seed, epoch)
        # An epoch is as long as without weights. Rounding the running sum keeps it so.
        quotas = np.diff(np.round(np.cumsum([0, *self.weights]) / sum(self.weights) * count))
        taken = [self._take(part, int(quota), epoch) for part, quota in enumerate(quotas)]
        spread = [(np.arange(len(part)) + 0.5) / max(1, len(part)) for part in taken]
        evenly = np.concatenate(taken)[np.argsort(np.concatenate(spread), kind="stable")]
        return evenly[permutation(count, self.seed, epoch)]

    def _take(self, part: int, quota: int, epoch: int) -> NDArray[np.int64]:
        """Take a source's quota. It is used up before any of it repeats, even across epochs."""
        size = len(self.examples.parts[part])
        first_pass, skipped = divmod(epoch * quota, size)
        passes = range(first_pass, first_pass + (skipped + quota) // size + 1)
        orders = [permutation(size, self.seed, number, part + 1) for number in passes]
        return np.concatenate(orders)[skipped : skipped + quota] + self.examples.starts[part]
