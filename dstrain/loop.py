"""The training loop. It is handed finished parts and knows none of their classes."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dstrain.distributed.ranks import Ranks
from dstrain.distributed.tally import Tally, add_into
from dstrain.meter import Meter
from dstrain.protocols import Callback, Engine, Feed, Metrics, Progress, Step, Task


@dataclass
class Loop:
    feed: Feed
    task: Task
    engine: Engine
    schedule: Callable[[int], Mapping[str, Any]]  # updates so far -> "lr" and the like
    evaluate: Callable[[], Metrics]
    log_due: Callable[[Step], bool]
    eval_due: Callable[[Step], bool]
    save_due: Callable[[Step], bool]
    eval_on_start: bool
    save: Callable[[Progress], None]
    callbacks: Sequence[Callback]
    meter: Meter
    ranks: Ranks
    seed: int

    def run(self, progress: Progress) -> None:
        """Train until the last step, or until a callback stops or interrupts the run."""
        try:
            self._tell("on_start", progress)
            if self.eval_on_start and progress.step == 0:
                self._evaluate(progress)
            self._train(progress)
        finally:
            self._tell("on_end", progress)

    def _train(self, progress: Progress) -> None:
        clock, tally = time.perf_counter(), Tally(self.ranks)
        for step in self.feed:
            hyperparameters = self.schedule(step.number - 1)
            shares = self._accumulate(step)
            update = self.engine.step(hyperparameters, again=partial(self._accumulate, step))

            self.meter.add(step, tally(shares), update, time.perf_counter() - clock)
            progress.step, progress.epoch = step.number, step.epoch
            is_last = step.number == progress.total_steps
            if is_last or self.log_due(step):
                line = self.meter.take_line(self.task, update, hyperparameters["lr"])
                self._tell("on_log", progress, line)
            if is_last or self.eval_due(step):
                self._evaluate(progress)

            clock = time.perf_counter()  # throughput leaves out evaluating and saving
            progress.save_requested |= self.save_due(step)
            self._tell("on_step", progress)
            self._agree(progress, is_last)
            leaving = progress.stop_requested or progress.interruption
            if leaving or progress.save_requested:
                self.save(progress)
                progress.save_requested, clock = False, time.perf_counter()
            if leaving:
                return

    def _accumulate(self, step: Step) -> dict[str, Tensor]:
        """Backpropagate this rank's micro-batches; return its share of the loss and metrics."""
        self._seed_dropout(step)
        shares: dict[str, Tensor] = {}
        for position, batch in enumerate(step.micro_batches, start=1):
            compute = partial(self.task.sums, batch=batch)
            sums = self.engine.forward(compute, last=position == len(step.micro_batches))
            parts = [loss / step.totals[name] for name, loss in sums.losses.items()]
            self.engine.backward(share := torch.stack(parts).sum())
            add_into(shares, {"loss": share, **sums.metrics})
        return shares

    def _evaluate(self, progress: Progress) -> None:
        if metrics := self.evaluate():
            self._tell("on_evaluate", progress, metrics)

    def _agree(self, progress: Progress, is_last: bool) -> None:
        """Make what any one rank asked for true on all, so that none waits for another."""
        asked = [progress.save_requested, progress.stop_requested, bool(progress.interruption)]
        save, stop, interrupt = map(bool, self.ranks.sum(asked))
        progress.save_requested, progress.stop_requested = save, stop or is_last
        if progress.stop_requested:
            progress.interruption = None
        elif interrupt:
            progress.interruption = next(filter(None, self.ranks.gather(progress.interruption)))

    def _seed_dropout(self, step: Step) -> None:
        """Random state is derived, never stored, so a resume draws the same numbers."""
        entropy = np.random.SeedSequence([self.seed, step.number, self.ranks.rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))

    def _tell(self, hook: str, *arguments: Any) -> None:
        for callback in self.callbacks:
            getattr(callback, hook)(*arguments)
