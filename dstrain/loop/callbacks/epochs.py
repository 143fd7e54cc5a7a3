"""Keeps a table with one row of results for each epoch."""

import contextlib
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dstrain.core.files import write_json
from dstrain.core.logs.messages import notice, say_table
from dstrain.core.protocols import Callback, Metrics, Progress

_ROWS: TypeAdapter[Any] = TypeAdapter(list[dict[str, int | float | None]], config={"strict": True})
_NOT_AVERAGED = (
    *("grad_norm", "learning_rate", "num_examples", "skipped_updates"),
    *("_per_second", "peak_memory_bytes", "utilisation"),
)


@dataclass
class Epochs(Callback):
    """Records each epoch's training metrics, averaged over examples, and its last evaluation."""

    path: Path
    rows: list[Metrics] = field(default_factory=list)
    sums: dict[str, list[float]] = field(default_factory=dict)
    evaluation: Metrics = field(default_factory=dict)
    examples: float = 0

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        count, self.examples = metrics["num_examples"] - self.examples, metrics["num_examples"]
        for name, value in metrics.items():
            if not name.endswith(_NOT_AVERAGED) and not name.startswith("seconds/"):
                total, counted = self.sums.get(name, (0.0, 0.0))
                self.sums[name] = [total + value * count, counted + count]

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        self.evaluation = dict(metrics) if progress.step else {}

    def on_epoch_end(self, progress: Progress) -> None:
        self.rows, self.sums, self.evaluation = self._with_current(progress), {}, {}
        self._write(self.rows)

    def on_end(self, progress: Progress) -> None:
        if rows := self._with_current(progress):
            if progress.stop_requested or progress.interruption:  # Else the folder may be gone.
                self._write(rows)
            names = list(dict.fromkeys(name for row in rows for name in row))
            cells = [[f"{row[name]:.6g}" if name in row else "" for name in names] for row in rows]
            say_table(names, cells)

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "path"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)

    def _with_current(self, progress: Progress) -> list[Metrics]:
        means = {name: total / count for name, (total, count) in self.sums.items()}
        row = {"epoch": progress.epoch, "step": progress.step, **means, **self.evaluation}
        return [*self.rows, row] if means else self.rows

    def _write(self, rows: list[Metrics]) -> None:
        finite = [{key: x if math.isfinite(x) else None for key, x in row.items()} for row in rows]
        with contextlib.suppress(OSError):  # MetricsFile reports a full disk.
            write_json(self.path, finite)


def read_epochs(path: Path) -> list[Metrics]:
    if not path.exists():
        return []
    try:
        return list(_ROWS.validate_json(path.read_bytes()))
    except (OSError, ValidationError):
        notice(f"{path} is damaged, so the result has no table of epochs")
        return []
