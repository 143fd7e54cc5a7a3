"""The training loop. It is handed finished parts and knows none of their classes."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dstrain.distributed.failure import failing_as_one
from dstrain.distributed.ranks import Ranks
from dstrain.distributed.tally import Tally, add_into
from dstrain.meter import Meter, Outcome
from dstrain.protocols import Callback, Engine, Feed, Metrics, Progress, Schedule, Step, Task
from dstrain.seeding import seed_everything


@dataclass(frozen=True)
class Phase:
    """One model's part of every step. Most runs have one; a GAN has two."""

    name: str
    task: Task
    engine: Engine
    schedule: Schedule


@dataclass
class Loop:
    feed: Feed
    phases: Sequence[Phase]
    evaluate: Callable[[Progress, Sequence[Callback]], Metrics]
    log_due: Callable[[Step], bool]
    eval_due: Callable[[Step], bool]
    save_due: Callable[[Step], bool]
    eval_on_start: bool
    save: Callable[[Progress], None]
    callbacks: Sequence[Callback]
    meter: Meter
    tally: Tally
    ranks: Ranks
    seed: int

    def run(self, progress: Progress) -> None:
        """Train until the last step, or until a callback stops or interrupts the run."""
        # The other ranks hear of a failure first, since a callback may wait for them as it ends.
        with self._ending(progress), failing_as_one(self.ranks):
            self._tell("on_start", progress)
            if self.eval_on_start and progress.step == 0:
                self.evaluate(progress, self.callbacks)
            self._train(progress)

    def _train(self, progress: Progress) -> None:
        clock = time.perf_counter()
        for step in self.feed:
            if step.starts_epoch:
                self._tell("on_epoch_start", progress)
            self._tell("on_step_start", progress)
            outcomes = {phase.name: self._update(phase, step, progress) for phase in self.phases}

            self.meter.add(step, outcomes, time.perf_counter() - clock)
            progress.step, progress.epoch = step.number, step.epoch
            is_last = step.number == progress.total_steps
            if is_last or self.log_due(step):
                self._tell("on_log", progress, self.meter.take_line(self.phases[0].task, outcomes))
            if is_last or self.eval_due(step):
                self.evaluate(progress, self.callbacks)

            clock = time.perf_counter()  # throughput leaves out evaluating and saving
            progress.save_requested |= self.save_due(step)
            self._tell("on_step", progress)
            if step.ends_epoch:
                self._tell("on_epoch_end", progress)
            self._agree(progress, is_last)
            leaving = progress.stop_requested or progress.interruption
            if leaving or progress.save_requested:
                self._tell("on_save_start", progress)
                self.save(progress)
                progress.save_requested, clock = False, time.perf_counter()
                self._tell("on_save", progress)
            if leaving:
                return

    def _update(self, phase: Phase, step: Step, progress: Progress) -> Outcome:
        progress.phase, hyperparameters = phase.name, phase.schedule(step.number - 1)
        self._tell("on_backward_start", progress)
        shares = self._accumulate(phase, step)
        update = phase.engine.step(
            hyperparameters,
            again=partial(self._accumulate, phase, step),
            inspect=partial(self._tell, "on_backward", progress),
        )
        return Outcome(self.tally(shares), update, hyperparameters["lr"])

    def _accumulate(self, phase: Phase, step: Step) -> dict[str, Tensor]:
        """Backpropagate this rank's micro-batches; return its share of the loss and metrics."""
        self._seed_dropout(phase, step)
        shares: dict[str, Tensor] = {}
        for position, batch in enumerate(step.micro_batches, start=1):
            compute = partial(phase.task.sums, batch=batch)
            sums = phase.engine.forward(compute, last=position == len(step.micro_batches))
            first, *others = (loss / step.totals[name] for name, loss in sums.losses.items())
            phase.engine.backward(share := sum(others, first))
            add_into(shares, {"loss": share, **sums.metrics})
        return shares

    def _agree(self, progress: Progress, is_last: bool) -> None:
        """Make what any one rank asked for true on all, so that none waits for another."""
        asked = [progress.save_requested, progress.stop_requested, bool(progress.interruption)]
        save, stop, interrupt = map(bool, self.ranks.sum(asked))
        progress.save_requested, progress.stop_requested = save, stop or is_last
        if progress.stop_requested:
            progress.interruption = None
        elif interrupt:
            progress.interruption = next(filter(None, self.ranks.gather(progress.interruption)))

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
