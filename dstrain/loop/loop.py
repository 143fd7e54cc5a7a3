"""The training loop. It is handed finished parts and knows none of their classes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dstrain.core.distributed.failure import propagate_errors
from dstrain.core.distributed.metric_reducer import MetricReducer, add_into
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.protocols import (
    BatchLoader,
    Callback,
    Engine,
    Metrics,
    Progress,
    Schedule,
    Step,
    Task,
)
from dstrain.core.seeding import seed_everything
from dstrain.loop.meter import Meter, Outcome


@dataclass(frozen=True)
class Phase:
    """One model's part of every step. Most runs have one; a GAN has two."""

    name: str
    task: Task
    engine: Engine
    schedule: Schedule


@dataclass
class Loop:
    loader: BatchLoader
    phases: Sequence[Phase]
    evaluate: Callable[[Progress, Sequence[Callback]], Metrics]
    log_due: Callable[[Step], bool]
    eval_due: Callable[[Step], bool]
    save_due: Callable[[Step], bool]
    eval_on_start: bool
    save: Callable[[Progress], None]
    finish_saving: Callable[[], None]
    callbacks: Sequence[Callback]
    early_callbacks: Sequence[
        Callback
    ]  # those whose `on_step` may ask to save or leave at any step
    has_user_callbacks: bool  # whether there are users' callbacks, which may ask in any hook
    meter: Meter
    reducer: MetricReducer
    ranks: Ranks
    seed: int

    def __post_init__(self) -> None:
        early_callbacks = set(map(id, self.early_callbacks))
        self._others = [one for one in self.callbacks if id(one) not in early_callbacks]

    def run(self, progress: Progress) -> None:
        """Train until the last step, or until a callback stops or interrupts the run."""
        # The other ranks hear of a failure first, since a callback may wait for them as it ends.
        with self._ending(progress), propagate_errors(self.ranks, self.finish_saving):
            self._tell("on_start", progress)
            if self.eval_on_start and progress.step == 0:
                self.evaluate(progress, self.callbacks)
            self._train(progress)

    def _train(self, progress: Progress) -> None:
        clock = time.perf_counter()
        for step in self.loader:
            if step.starts_epoch:
                self._tell("on_epoch_start", progress)
            self._tell("on_step_start", progress)
            outcomes = {phase.name: self._update(phase, step, progress) for phase in self.phases}
            progress.step, progress.epoch = step.number, step.epoch
            is_last = step.number == progress.total_steps
            evaluates = is_last or self.eval_due(step)

            # Requests go in the step's one collective, unless more may come of what follows it.
            early = None if evaluates or self.has_user_callbacks else self._requests(step, progress)
            outcomes, flops, asked = self._over_all_ranks(step, outcomes, early)
            self.meter.add(step, outcomes, flops, time.perf_counter() - clock)
            if is_last or self.log_due(step):
                self._tell("on_log", progress, self.meter.take_line(self.phases[0].task, outcomes))
            if evaluates:
                self.evaluate(progress, self.callbacks)

            clock = time.perf_counter()  # throughput leaves out evaluating and saving
            for callback in self._others:
                callback.on_step(progress)
            if step.ends_epoch:
                self._tell("on_epoch_end", progress)
            save, stop, interrupt = asked or self.ranks.all_reduce(self._requests(step, progress))
            leaving = self._settle(progress, bool(stop or is_last), bool(interrupt))
            if leaving or save:
                self._tell("on_save_start", progress)
                self.save(progress)
                progress.save_requested, clock = False, time.perf_counter()
                self._tell("on_save", progress)
            if leaving:
                return

    def _update(self, phase: Phase, step: Step, progress: Progress) -> Outcome:
        progress.phase, hyperparameters = phase.name, phase.schedule(step.number - 1)
        self._tell("on_backward_start", progress)
        shares, flops = self._accumulate(phase, step)
        update = phase.engine.step(
            hyperparameters,
            again=partial(self._accumulate, phase, step),
            inspect=partial(self._tell, "on_backward", progress),
        )
        return Outcome(shares, update, hyperparameters["lr"], flops)

    def _accumulate(self, phase: Phase, step: Step) -> tuple[dict[str, Tensor], float]:
        """Backpropagate this rank's micro-batches; return its share of the sums and of the work."""
        self._seed_dropout(phase, step)
        shares: dict[str, Tensor] = {}
        flops = 0.0
        for position, batch in enumerate(step.micro_batches, start=1):
            compute = partial(phase.task.sums, batch=batch)
            sums = phase.engine.forward(compute, last=position == len(step.micro_batches))
            first, *others = (loss / step.totals[name] for name, loss in sums.losses.items())
            phase.engine.backward(share := sum(others, first))
            add_into(shares, {"loss": share, **sums.metrics})
            flops += sums.flops
        return shares, flops

    def _requests(self, step: Step, progress: Progress) -> list[bool]:
        """What this rank asks for. No rank acts on it before all have heard, or it would wait."""
        progress.save_requested |= self.save_due(step)
        for lookout in self.early_callbacks:
            lookout.on_step(progress)
        return [progress.save_requested, progress.stop_requested, bool(progress.interruption)]

    def _over_all_ranks(
        self, step: Step, outcomes: dict[str, Outcome], requests: list[bool] | None
    ) -> tuple[dict[str, Outcome], float, list[float] | None]:
        shares = {phase: outcome.sums for phase, outcome in outcomes.items()}
        flops = step.flops + sum(outcome.flops for outcome in outcomes.values())
        totals, (flops, *asked) = self.reducer.of_groups(
            shares, [flops, *(requests or [False] * 3)]
        )
        outcomes = {phase: one._replace(sums=totals[phase]) for phase, one in outcomes.items()}
        return outcomes, flops, asked if requests else None

    def _settle(self, progress: Progress, stop: bool, interrupt: bool) -> bool:
        """Whether the run leaves now. A run that is finished is not interrupted."""
        if stop:
            progress.stop_requested, progress.interruption = True, None
        elif interrupt:
            progress.interruption = next(filter(None, self.ranks.gather(progress.interruption)))
        return stop or interrupt

    def _seed_dropout(self, phase: Phase, step: Step) -> None:
        """Random state is derived, never stored, so a resume draws the same numbers."""
        seed = seed_everything(self.seed, step.number, self.ranks.rank, phase.name)
        if self.ranks.device.type == "cuda":
            torch.cuda.manual_seed(seed)

    @contextmanager
    def _ending(self, progress: Progress) -> Iterator[None]:
        """Every callback gets to end, and none hides the error that ended the run."""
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

    def _tell(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(*arguments)
