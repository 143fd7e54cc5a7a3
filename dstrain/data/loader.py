"""Load each step's examples, and collate them into this rank's micro-batches."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from typing import Any, cast

from torch.distributed import ReduceOp

from dstrain.config.planning.facts import Position
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.protocols import Callback, CollatingTask, LazyBatches, Progress, StagedTask, Step
from dstrain.data.examples import unpacked
from dstrain.data.micro_batches import MicroBatchScheduler
from dstrain.data.order import WHOLE, Draw, Examples, Sampler

# It does the work that needs the model before a step's loss, and returns the examples to train on.
Stage = Callable[[list[Any]], list[Any]]


@dataclass(frozen=True)
class StepCollator:
    task: CollatingTask
    scheduler: MicroBatchScheduler
    rank: int
    count_flops: Callable[[Sequence[Any]], float] = lambda _: 0.0
    unpacked_step: int | None = None  # For `check`, this step has one example in each micro-batch.

    def __call__(
        self, examples: Sequence[Any], number: int, epoch: float, ends_epoch: bool
    ) -> Step:
        scheduler = self.scheduler
        if number == self.unpacked_step:
            scheduler = replace(scheduler, micro_size=1, packed=False)
        assignment = scheduler.assign(examples)
        assigned = [[examples[index] for index in one[self.rank]] for one in assignment]
        # Images are slow to decode. A staged task may run collectives as it collates.
        prefetches = bool(scheduler.cost_model.image) and not isinstance(self.task, StagedTask)
        batches = LazyBatches(self.task.collate, assigned, prefetches)
        flops = sum(map(self.count_flops, filter(None, assigned)))
        totals, tokens = self.task.denominators(examples), sum(map(len, examples))
        return Step(number, epoch, batches, totals, tokens, ends_epoch, flops=flops)


@dataclass(frozen=True)
class ReadingGroup:
    """In a large world, each group of ranks reads and shares out only its own part of a step."""

    ranks: Ranks
    size: int

    @property
    def part(self) -> slice:
        data = self.ranks.mesh.data
        return slice(data.rank // self.size, None, data.size // self.size)

    def combined(self, step: Step) -> Step:
        """Give a group's step the totals of all groups, and as many micro-batches as any has."""
        mesh, batches = self.ranks.mesh, cast(LazyBatches, step.micro_batches)
        is_first = mesh.is_first_of_its_examples and not mesh.data.rank % self.size
        own = [value * is_first for value in (step.size, *step.totals.values())]
        size, *totals = self.ranks.reduce_on_host(own)
        batches.pad(int(self.ranks.reduce_on_host([len(batches)], ReduceOp.MAX)[0]))
        return replace(step, size=int(size), totals=dict(zip(step.totals, totals, strict=True)))


@dataclass
class TrainingLoader(Callback):
    """This loader prefetches the next step in a thread. Its state is that of the current step."""

    sampler: Sampler
    collate_step: StepCollator
    batch_size: int
    total_steps: int
    position: Position
    group: ReadingGroup | None = None  # Without one, every rank reads the whole step.
    stage: Stage | None = None
    _next: Future[tuple[Step | None, Draw] | None] | None = None

    def __iter__(self) -> Iterator[Step]:
        remaining = max(0, self.total_steps - self.position.step)
        part = self.group.part if self.group else WHOLE
        draws = self.sampler.draws(self.position, self.batch_size, part)
        prepared = map(self._prepare, itertools.islice(draws, remaining))
        with ThreadPoolExecutor(1, "dstrain-loader") as worker:
            self._next = worker.submit(next, prepared, None)
            while ready := self._next.result():
                (step, draw), self._next = ready, worker.submit(next, prepared, None)
                if step is None:  # Collectives must stay in this thread.
                    assert self.stage is not None
                    step = self._collated(replace(draw, examples=self.stage(draw.examples)))
                self.position = draw.position
                yield self.group.combined(step) if self.group else step

    def on_step(self, progress: Progress) -> None:
        # A stream's bad row will end the run at the next step, so save what has been trained.
        if self._next and self._next.exception():
            progress.save_requested = True

    def _prepare(self, draw: Draw) -> tuple[Step | None, Draw]:
        return None if self.stage else self._collated(draw), draw

    def _collated(self, draw: Draw) -> Step:
        return self.collate_step(draw.examples, draw.position.step, draw.epoch, draw.ends_epoch)

    def state_dict(self) -> dict[str, Any]:
        return asdict(self.position)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.position = Position(**state)


@dataclass(frozen=True)
class EvaluationLoader:
    """This loader yields every example once, each time that it is iterated."""

    examples: Examples
    collate_step: StepCollator
    stage: Stage = list

    def __iter__(self) -> Iterator[Step]:
        done, count = 0, len(self.examples)
        groups = in_groups(self.examples, self.collate_step.scheduler.group_size)
        for number, group in enumerate(groups, start=1):
            done += len(group)
            yield self.collate_step(
                self.stage(unpacked(group)), number, done / count, done == count
            )


def in_groups(examples: Examples, size: int) -> Iterator[list[Any]]:
    for start in range(0, len(examples), size):
        yield [examples[index] for index in range(start, min(start + size, len(examples)))]
