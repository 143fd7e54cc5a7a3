"""The training loop. It is handed finished parts and knows none of their classes."""

import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dstrain.distributed.ranks import Ranks
from dstrain.protocols import Callback, Engine, Feed, Metrics, Progress, Step, Task, Update


@dataclass
class Meter:
    """Turns steps into log lines: totals for the run, means since the last line."""

    num_tokens: int = 0
    skipped_updates: int = 0
    losses: list[float] = field(default_factory=list)
    _timed_tokens: int = 0
    _timed_seconds: float = 0.0

    def add(self, step: Step, loss: float, update: Update, seconds: float) -> None:
        self.num_tokens += step.num_tokens
        self.skipped_updates += not update.applied
        self.losses.append(loss)
        self._timed_tokens += step.num_tokens
        self._timed_seconds += seconds

    def take_line(self, update: Update, learning_rate: float) -> Metrics:
        line = {
            "loss": sum(self.losses) / len(self.losses),
            "grad_norm": update.grad_norm,
            "learning_rate": learning_rate,
            "num_tokens": self.num_tokens,
            "tokens_per_second": self._timed_tokens / self._timed_seconds,
        }
        if self.skipped_updates:
            line["skipped_updates"] = self.skipped_updates
        self.losses, self._timed_tokens, self._timed_seconds = [], 0, 0.0
        return line

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)


@dataclass
class Loop:
    feed: Feed
    task: Task
    engine: Engine
    schedule: Callable[[int], Mapping[str, Any]]  # updates so far -> "lr" and the like
    eval_feeds: Mapping[str, Feed]  # by the prefix of their metrics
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
        clock = time.perf_counter()
        for step in self.feed:
            hyperparameters = self.schedule(step.number - 1)
            share = self._accumulate(step)
            update = self.engine.step(hyperparameters, again=partial(self._accumulate, step))
            (loss,) = self.ranks.sum([share])

            self.meter.add(step, loss, update, time.perf_counter() - clock)
            progress.step, progress.epoch = step.number, step.epoch
            is_last = step.number == progress.total_steps
            if is_last or self.log_due(step):
                self._tell("on_log", progress, self.meter.take_line(update, hyperparameters["lr"]))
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

    def _accumulate(self, step: Step) -> Tensor:
        """Backpropagate this rank's micro-batches; return its share of the step's loss."""
        self._seed_dropout(step)
        shares = []
        for position, batch in enumerate(step.micro_batches, start=1):
            compute = partial(self.task.loss_sums, batch=batch)
            sums = self.engine.forward(compute, last=position == len(step.micro_batches))
            share = torch.stack([sums[name] / total for name, total in step.totals.items()]).sum()
            self.engine.backward(share)
            shares.append(share.detach())
        return torch.stack(shares).sum()

    def _evaluate(self, progress: Progress) -> None:
        metrics = {f"{name}_loss": self._loss_on(feed) for name, feed in self.eval_feeds.items()}
        if metrics:
            self._tell("on_evaluate", progress, metrics)

    def _loss_on(self, feed: Feed) -> float:
        sums: dict[str, Tensor] = {}
        totals: Counter[str] = Counter()
        for step in feed:
            totals.update(step.totals)
            for batch in step.micro_batches:
                output = self.engine.infer(partial(self.task.loss_sums, batch=batch))
                sums = {name: sums.get(name, 0) + output[name].double() for name in output}
        return self.ranks.sum([sum(sums[name] / total for name, total in totals.items())])[0]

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
