"""Turns steps into log lines, with totals for the run and means since the last line."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from dstrain.core.protocols import Metrics, Step, Task, Update


class Outcome(NamedTuple):
    """Holds the result of one model's update in a step."""

    sums: Mapping[str, Any]  # the loss and metrics: tensors before the all-reduce, lists after
    update: Update
    learning_rate: float
    flops: float  # this rank's


@dataclass
class Meter:
    _unit: str = "tokens"  # what a step's size counts
    _peak_flops: float = math.inf  # of all ranks' devices
    num_tokens: int = 0
    skipped_updates: int = 0
    losses: list[float] = field(default_factory=list)
    sums: dict[str, list[float]] = field(default_factory=dict)
    _last_loss: float = math.nan
    _timed_tokens: int = 0
    _timed_flops: float = 0.0
    _timed_seconds: float = 0.0

    def add(
        self, step: Step, outcomes: Mapping[str, Outcome], flops: float, seconds: float
    ) -> None:
        self.num_tokens += step.size
        self._last_loss = sum(outcome.sums["loss"][0] for outcome in outcomes.values())
        self.losses.append(self._last_loss)
        for phase, (sums, update, *_) in outcomes.items():
            self.skipped_updates += not update.applied
            own_loss = {f"{phase}/loss": [*sums["loss"], 1]} if len(outcomes) > 1 else {}
            for name, values in {**sums, **own_loss}.items():
                if name != "loss":
                    before = self.sums.get(name, [0.0] * len(values))
                    self.sums[name] = [old + new for old, new in zip(before, values, strict=True)]
        self._timed_tokens += step.size
        self._timed_flops += flops
        self._timed_seconds += seconds

    def last_loss(self) -> float:
        return self._last_loss

    def take_line(self, task: Task, outcomes: Mapping[str, Outcome]) -> Metrics:
        line = {
            "loss": sum(self.losses) / len(self.losses),
            "grad_norm": math.hypot(*(one.update.grad_norm for one in outcomes.values())),
            "learning_rate": next(iter(outcomes.values())).learning_rate,
            **task.compute_metrics(dict(sorted(self.sums.items()))),
            f"num_{self._unit}": self.num_tokens,
            f"{self._unit}_per_second": self._timed_tokens / self._timed_seconds,
        }
        if speed := self._timed_flops / self._timed_seconds:
            line["model_flops_per_second"] = speed
            line.setdefault("utilisation", speed / self._peak_flops)  # MFU; a user's metric wins.
        if len(outcomes) > 1:
            for phase, (_, update, rate, _) in outcomes.items():
                line |= {f"{phase}/grad_norm": update.grad_norm, f"{phase}/learning_rate": rate}
        if self.skipped_updates:
            line["skipped_updates"] = self.skipped_updates
        self.losses, self.sums = [], {}
        self._timed_tokens, self._timed_flops, self._timed_seconds = 0, 0.0, 0.0
        return line

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
