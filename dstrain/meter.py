"""Turning steps into log lines: totals for the run, and means since the last line."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dstrain.protocols import Metrics, Step, Task, Update


@dataclass
class Meter:
    num_tokens: int = 0
    skipped_updates: int = 0
    losses: list[float] = field(default_factory=list)
    sums: dict[str, list[float]] = field(default_factory=dict)  # of the task's metrics
    _timed_tokens: int = 0
    _timed_seconds: float = 0.0

    def add(
        self, step: Step, sums: Mapping[str, list[float]], update: Update, seconds: float
    ) -> None:
        self.num_tokens += step.num_tokens
        self.skipped_updates += not update.applied
        self.losses += sums["loss"]
        for name in sums.keys() - {"loss"}:
            before = self.sums.get(name, [0.0] * len(sums[name]))
            self.sums[name] = [old + new for old, new in zip(before, sums[name], strict=True)]
        self._timed_tokens += step.num_tokens
        self._timed_seconds += seconds

    def take_line(self, task: Task, update: Update, learning_rate: float) -> Metrics:
        line = {
            "loss": sum(self.losses) / len(self.losses),
            "grad_norm": update.grad_norm,
            "learning_rate": learning_rate,
            **task.figures(dict(sorted(self.sums.items()))),
            "num_tokens": self.num_tokens,
            "tokens_per_second": self._timed_tokens / self._timed_seconds,
        }
        if self.skipped_updates:
            line["skipped_updates"] = self.skipped_updates
        self.losses, self.sums, self._timed_tokens, self._timed_seconds = [], {}, 0, 0.0
        return line

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if not name.startswith("_")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
