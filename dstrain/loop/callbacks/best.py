"""Tracks the best evaluation so far, and implements early stopping."""

import math
from dataclasses import dataclass, field
from typing import Any

from dstrain.core.errors import metric_in
from dstrain.core.logs.messages import notice, say
from dstrain.core.protocols import Callback, Metrics, Progress


@dataclass
class Best(Callback):
    metric: str
    greater_is_better: bool
    patience: int | None
    data_fingerprint: str
    is_asked_for: bool = True
    step: int | None = None
    value: float | None = None
    evaluations_since: int = 0
    history: list[tuple[int, float]] = field(default_factory=list)

    @property
    def is_out_of_patience(self) -> bool:
        return self.patience is not None and self.evaluations_since >= self.patience

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        if not (self.is_asked_for or self.metric in metrics):
            return
        value = metric_in(metrics, self.metric)
        if progress.step == 0:
            return  # The starting weights have no checkpoint to go back to.
        if self._improves(value):
            self.step, self.value, self.evaluations_since = progress.step, value, 0
            self.history.append((progress.step, value))
            progress.save_requested = True
            return
        self.evaluations_since += 1
        if self.is_out_of_patience:
            say(
                f"{self.metric} has not improved for {self.patience} evaluation(s); stopping early."
            )
            progress.stop_requested = True

    def _improves(self, value: float) -> bool:
        if self.value is None:
            return not math.isnan(value)
        return value > self.value if self.greater_is_better else value < self.value

    def state_dict(self) -> dict[str, Any]:
        unsaved = ("patience", "is_asked_for")
        return {name: value for name, value in vars(self).items() if name not in unsaved}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        criteria = ("metric", "greater_is_better", "data_fingerprint")
        if all(state[name] == getattr(self, name) for name in criteria):
            vars(self).update(state)
        else:
            notice("the evaluation has changed, so the best checkpoint is looked for anew")
