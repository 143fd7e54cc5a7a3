"""Writing metrics.jsonl. A checkpoint holds its checksum, so that a resume notices damage."""

import json
import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash

from dstrain.core.logs.messages import notice
from dstrain.core.protocols import Callback, Metrics, Progress
from dstrain.core.run_logs import forget_steps_after


@dataclass
class MetricsFile(Callback):
    path: Path
    _digest: xxhash.xxh3_64 = field(default_factory=xxhash.xxh3_64)
    _expected: str | None = None

    def on_start(self, progress: Progress) -> None:
        self._digest = xxhash.xxh3_64(forget_steps_after(progress.step, self.path).encode())
        if self._expected not in (None, self._digest.hexdigest()):
            notice(
                f"{self.path} is not as the run wrote it, so its figures up to step "
                f"{progress.step} may be missing or wrong. Training does not depend on them."
            )

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        self._append(progress, {"epoch": progress.epoch, **metrics})

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        self._append(progress, metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"xxh3_64": self._digest.hexdigest()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._expected = state["xxh3_64"]

    def _append(self, progress: Progress, metrics: Metrics) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        text = json.dumps({"step": progress.step, **finite}) + "\n"
        try:
            with self.path.open("a") as file:
                file.write(text)
        except OSError as error:
            # Raising here, on one rank, would strand the others and lose the steps since a save.
            notice(f"cannot write {self.path}: {error.strerror}")
            progress.interruption = f"a failed write to {self.path}"
        else:
            self._digest.update(text.encode())
