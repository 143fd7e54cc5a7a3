"""Runs the training loop. It receives finished parts and knows none of their classes."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from dstrain.core.distributed.failure import propagate_errors
from dstrain.core.distributed.metric_reducer import MetricReducer, add_into
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.protocols import (
    BatchLoader,
    Callback,
    Checkpointer,
    Engine,
    Metrics,
    Progress,
    Step,
    TrainModule,
)
from dstrain.core.seeding import seed_everything
from dstrain.loop.cadence import Cadences
from dstrain.loop.meter import Meter, Outcome

# A span is entered around each part of a step: "data", "forward", "backward" and "optimizer".
Span = Callable[[str], AbstractContextManager[Any]]


@dataclass
class Loop:
    loader: BatchLoader
    modules: Mapping[str, TrainModule[Engine]]  # Each step updates them in this order.
    evaluate: Callable[[Progress, Sequence[Callback]], Metrics]
    cadences: Cadences
    saver: Checkpointer
    callbacks: Sequence[Callback]
    early_callbacks: Sequence[Callback]  # Their `on_step` runs before the step's all-reduce.
    has_user_callbacks: bool  # These may ask for a save or a stop in any hook.
    meter: Meter
    ranks: Ranks
    seed: int
    span: Span

    def __post_init__(self) -> None:
        early = set(map(id, self.early_callbacks))
        self._late_callbacks = [one for one in self.callbacks if id(one) not in early]
        self._reducer = MetricReducer(self.ranks)

    def run(self, progress: Progress) -> None:
        """Train until the last step, or until a callback stops or interrupts the run."""
        # The other ranks hear of a failure first, since a callback may wait for them as it ends.
        with self._ending(progress), propagate_errors(self.ranks, self.saver.wait_for_pending):
            self._call_hook("on_start", progress)
            if self.cadences.evaluates_on_start and progress.step == 0:
                self.evaluate(progress, self.callbacks)
            self._train(progress)

    def _train(self, progress: Progress) -> None:
        clock, first = time.perf_counter(), next(iter(self.modules.values()))
        for step in self._steps():
            if step.starts_epoch:
                self._call_hook("on_epoch_start", progress)
            self._call_hook("on_step_start", progress)
            outcomes = {name: self._update(name, step, progress) for name in self.modules}
            progress.step, progress.epoch = step.number, step.epoch
            is_last = step.number == progress.total_steps
            evaluates = is_last or self.cadences.evaluate(step)

            # Send the save and stop flags with the metrics all-reduce, unless an evaluation or a
            # user's callback may still set them.
            early = None if evaluates or self.has_user_callbacks else self._flags(step, progress)
            outcomes, flops, flags = self._all_reduce(step, outcomes, early)
            self.meter.add(step, outcomes, flops, time.perf_counter() - clock)
            if is_last or self.cadences.log(step):
                self._call_hook("on_log", progress, self.meter.take_line(first.task, outcomes))
            if evaluates:
                self.evaluate(progress, self.callbacks)

            clock = time.perf_counter()  # Throughput leaves out evaluating and saving.
            for callback in self._late_callbacks:
                callback.on_step(progress)
            if step.ends_epoch:
                self._call_hook("on_epoch_end", progress)
            save, stop, interrupt = flags or self.ranks.all_reduce(self._flags(step, progress))
            is_leaving = self._agree_on_leaving(progress, bool(stop or is_last), bool(interrupt))
            if self.cadences.saves_on_exit if is_leaving else save:
                self._call_hook("on_save_start", progress)
                self.saver(progress)
                progress.save_requested, clock = False, time.perf_counter()
                self._call_hook("on_save", progress)
            if is_leaving:
                return

    def _steps(self) -> Iterator[Step]:
        steps = iter(self.loader)
        while True:
            with self.span("data"):
                step = next(steps, None)
            if step is None:
                return
            yield step

    def _update(self, name: str, step: Step, progress: Progress) -> Outcome:
        """Take one optimizer step for one model."""
        module, progress.phase = self.modules[name], name
        hyperparameters = module.schedule(step.number - 1)
        self._call_hook("on_backward_start", progress)
        shares, flops = self._accumulate(name, step)
        with self.span("optimizer"):
            update = module.engine.step(
                hyperparameters,
                again=partial(self._accumulate, name, step),
                inspect=partial(self._call_hook, "on_backward", progress),
            )
        return Outcome(shares, update, hyperparameters["lr"], flops)

    def _accumulate(self, name: str, step: Step) -> tuple[dict[str, Tensor], float]:
        """Backpropagate this rank's micro-batches. Return its share of the sums and the FLOPs."""
        # Random state is derived and never stored, so a resume draws the same dropout masks.
        rank, device = self.ranks.mesh.sharding.rank, self.ranks.device
        seed_everything(self.seed, step.number, rank, name, device=device)
        module, flops = self.modules[name], 0.0
        shares: dict[str, Tensor] = {}
        for position, batch in enumerate(step.micro_batches, start=1):
            with self.span("forward"):
                compute = partial(module.task.sums, batch=batch)
                sums = module.engine.forward(compute, last=position == len(step.micro_batches))
            first, *others = (loss / step.totals[key] for key, loss in sums.losses.items())
            with self.span("backward"):
                module.engine.backward(share := sum(others, first))
            add_into(shares, {"loss": share, **sums.metrics})
            flops += sums.flops
        return shares, flops

    def _flags(self, step: Step, progress: Progress) -> list[bool]:
        """Return this rank's save, stop and interrupt flags. Acting on them alone would hang."""
        progress.save_requested |= self.cadences.save(step)
        with self.span("data"):  # The loader waits here for the step that it prefetches.
            for callback in self.early_callbacks:
                callback.on_step(progress)
        return [progress.save_requested, progress.stop_requested, bool(progress.interruption)]

    def _all_reduce(
        self, step: Step, outcomes: dict[str, Outcome], flags: list[bool] | None
    ) -> tuple[dict[str, Outcome], float, list[float] | None]:
        shares = {name: outcome.sums for name, outcome in outcomes.items()}
        flops = step.flops + sum(outcome.flops for outcome in outcomes.values())
        flops *= self.ranks.mesh.is_first_of_its_examples
        totals, (flops, *agreed) = self._reducer.of_groups(shares, [flops, *(flags or [False] * 3)])
        outcomes = {name: one._replace(sums=totals[name]) for name, one in outcomes.items()}
        return outcomes, flops, agreed if flags else None

    def _agree_on_leaving(self, progress: Progress, stop: bool, interrupt: bool) -> bool:
        """Return whether the run leaves now. A run that is finished is not interrupted."""
        if stop:
            progress.stop_requested, progress.interruption = True, None
        elif interrupt:
            progress.interruption = next(filter(None, self.ranks.gather(progress.interruption)))
        return stop or interrupt

    @contextmanager
    def _ending(self, progress: Progress) -> Iterator[None]:
        """Call every callback's `on_end`, and let none hide the error that ended the run."""
        endings = ExitStack()
        for callback in reversed(self.callbacks):
            endings.callback(callback.on_end, progress)
        try:
            yield
        except BaseException:
            with suppress(Exception):
                endings.close()
            raise
        endings.close()

    def _call_hook(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(*arguments)
