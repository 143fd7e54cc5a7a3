"""Batch loaders over a user's data. A rank loads only its own examples of each step."""

import itertools
import math
import os
import signal
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from dstrain.config.planning.facts import Position
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.distributed.supervisor import PREEMPTION_SIGNALS
from dstrain.core.protocols import LazyBatches, Progress, Step
from dstrain.workflows.trainer.custom.batches import on_device
from dstrain.workflows.trainer.custom.spilling import StepStore
from dstrain.workflows.trainer.custom.splits import Split
from dstrain.workflows.trainer.custom.task import Context, Task

WEIGHT = "weight"
_DUMMY_EXAMPLES = 2  # BatchNorm refuses to train on one.


@dataclass(frozen=True)
class MicroBatch:
    data: Any
    size: int  # It is 0 for a dummy batch, which only keeps this rank in the collectives.
    weight: float
    context: Context
    device: torch.device


@dataclass(frozen=True)
class Loading:
    """Turn the keys of steps into this rank's micro-batches."""

    task: Task
    ranks: Ranks
    seed: int

    def __call__(
        self, split: Split, steps: Iterable[list[Any]], epoch: int, micro_size: int
    ) -> Iterator[Iterator[tuple[Any, int]]]:
        """Yield each step's batches with their sizes. Take all of one before the next."""
        for_loader, for_us = itertools.tee(self._assign(keys, micro_size) for keys in steps)
        to_load = (keys or dummy for assignment, dummy in for_loader for keys in assignment)
        batches = self._load(split, to_load, epoch)
        for assignment, _ in for_us:
            yield ((next(batches), len(keys)) for keys in assignment)

    def weigh(
        self, loaded: Iterable[tuple[Any, int]], context: Context
    ) -> tuple[LazyBatches, float]:
        """Return the micro-batches, and the total that the step's summed loss is divided by."""
        parts, store, device = [], StepStore(), self.ranks.device
        is_summed = getattr(self.task, "is_summed", False)
        for data, size in loaded:
            weight = 0 if not size else 1 if is_summed else self.task.weight(data)
            weight = size if weight is None else float(weight)
            parts.append((store.keep(data), size, weight))

        def make(part: tuple[Callable[[], Any], int, float]) -> MicroBatch:
            load, size, weight = part
            return MicroBatch(on_device(load(), device), size, weight, context, device)

        own = sum(weight for *_, weight in parts)
        total = 1 if is_summed else self.ranks.all_reduce([own], self.ranks.mesh.data)[0]
        return LazyBatches(make, parts), total

    def _assign(self, keys: list[Any], micro_size: int) -> tuple[list[list[Any]], list[Any]]:
        """Return this rank's micro-batches of keys, nearly equal in size, and a dummy batch's."""
        world = self.ranks.mesh.data.size
        count = world * math.ceil(len(keys) / (micro_size * world))
        # Prefer a dummy batch to a micro-batch of one, on which BatchNorm cannot train.
        used = min(count, max(len(keys) // 2, math.ceil(len(keys) / micro_size)))
        ends = [math.ceil(len(keys) * index / used) for index in range(count + 1)]
        batches = [keys[start:end] for start, end in itertools.pairwise(ends)]
        return batches[self.ranks.mesh.data.rank :: world], keys[:_DUMMY_EXAMPLES]

    def _load(self, split: Split, batches: Iterable[list[Any]], epoch: int) -> Iterator[Any]:
        fetch, options = partial(split.fetch, seed=self.seed, epoch=epoch), split.loader_options
        if not (options.get("num_workers") or options.get("pin_memory")):
            return map(fetch, batches)
        start = partial(_start_worker, options.get("worker_init_fn"))
        loader: DataLoader[Any] = DataLoader(
            _BatchDataset(fetch),
            batch_size=None,
            sampler=batches,
            collate_fn=_as_it_is,
            generator=torch.Generator(),
            **{**options, "worker_init_fn": start},
        )
        return iter(loader)


@dataclass
class TrainingLoader:
    """An epoch goes through each split in turn. The position is its index and an offset in it."""

    splits: Sequence[Split]
    loading: Loading
    batch_size: int
    micro_size: int
    total_steps: int
    position: Position

    def __iter__(self) -> Iterator[Step]:
        while self.position.step < self.total_steps:
            yield from self._rest_of_split()

    def _rest_of_split(self) -> Iterator[Step]:
        step, epoch, offset = self.position.step, self.position.epoch, self.position.offset
        (index,) = self.position.streams or (0,)
        split, lengths = self.splits[index], [one.length or 0 for one in self.splits]
        steps = split.steps(self.loading.seed, epoch, self.batch_size, offset)
        remaining = self.total_steps - step
        # Read one step more, to know whether the split ends with the last.
        to_load, to_count = itertools.tee(itertools.islice(steps, remaining + 1))
        sizes = itertools.pairwise(itertools.chain(map(len, to_count), [0]))
        loaded = self.loading(split, itertools.islice(to_load, remaining), epoch, self.micro_size)
        following = (index + 1) % len(self.splits)
        after_split = partial(Position, epoch=epoch + (not following), streams=(following,))
        self.position = after_split(step)  # This holds if nothing is left of the split.
        for own, (size, next_size) in zip(loaded, sizes, strict=False):
            starts_epoch, ends_epoch = not (index or offset), not (next_size or following)
            step, offset = step + 1, offset + size
            batches, total = self.loading.weigh(own, Context(step, epoch, split.name))
            share = (sum(lengths[:index]) + offset) / sum(lengths) if all(lengths) else 0.0
            inside_split = Position(step, epoch, offset, (index,))
            self.position = inside_split if next_size else after_split(step)
            done = epoch + (1.0 if ends_epoch else min(1.0, share))
            yield Step(step, done, batches, {WEIGHT: total or 1}, size, ends_epoch, starts_epoch)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.position)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = Position(**state)


@dataclass(frozen=True)
class EvaluationLoader:
    """Yield every example once and in order, each time that it is iterated."""

    split: Split
    loading: Loading
    micro_size: int
    limit: int | None  # It caps the number of examples.
    progress: Progress

    def __iter__(self) -> Iterator[Step]:
        micro_size, now = self.split.batch_size or self.micro_size, self.progress
        size = micro_size * self.loading.ranks.mesh.data.size
        keys = itertools.chain.from_iterable(self.split.steps(self.loading.seed, 0, size))
        capped = itertools.islice(keys, self.limit)
        steps = iter(lambda: list(itertools.islice(capped, size)), [])
        context = Context(now.step, int(now.epoch), self.split.name)
        for number, own in enumerate(self.loading(self.split, steps, 0, micro_size), start=1):
            batches, total = self.loading.weigh(own, context)
            # A summed loss stays the sum over the whole data set.
            is_summed = getattr(self.loading.task, "is_summed", False)
            totals = {WEIGHT: number == 1 if is_summed else total}
            yield Step(number, 0.0, batches, totals, 0, False)


@dataclass(frozen=True)
class _BatchDataset(torch.utils.data.Dataset[Any]):
    fetch: Callable[[list[Any]], Any]

    def __getitem__(self, keys: list[Any]) -> Any:
        return self.fetch(keys)


def _as_it_is(batch: Any) -> Any:
    return batch


def _start_worker(users_own: Callable[[int], None] | None, number: int) -> None:
    """Ignore the launcher's signals in a DataLoader worker, so that its rank can still save."""

    def obey_only_the_rank() -> None:
        while signal.sigwaitinfo(PREEMPTION_SIGNALS).si_pid != os.getppid():
            continue
        os._exit(0)

    if hasattr(signal, "sigwaitinfo"):
        signal.pthread_sigmask(signal.SIG_BLOCK, PREEMPTION_SIGNALS)
        threading.Thread(target=obey_only_the_rank, daemon=True).start()
    if users_own:
        users_own(number)
