"""metrics.jsonl, in which each step appears once however often the run was resumed."""

import json
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrain.files import write_atomically
from dstrain.messages import notice
from dstrain.protocols import Callback, Metrics, Progress


@dataclass
class MetricsFile(Callback):
    path: Path

    def on_start(self, progress: Progress) -> None:
        forget_steps_after(progress.step, self.path)

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        self._append(progress, {"epoch": progress.epoch, **metrics})

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        self._append(progress, metrics)

    def _append(self, progress: Progress, metrics: Metrics) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        try:
            with self.path.open("a") as file:
                file.write(json.dumps({"step": progress.step, **finite}) + "\n")
        except OSError as error:
            # Raising here, on one rank, would strand the others and lose the steps since a save.
            notice(f"cannot write {self.path}: {error.strerror}")
            progress.interruption = f"a failed write to {self.path}"


def forget_steps_after(step: int, path: Path) -> None:
    """They lie beyond the checkpoint, and are about to be taken again."""
    kept = [line for line in read_metrics(path) if step and line["step"] <= step]
    write_atomically(path, "".join(json.dumps(line) + "\n" for line in kept))


def read_metrics(path: Path) -> Iterator[dict[str, Any]]:
    for text in path.read_bytes().splitlines() if path.exists() else ():
        try:
            yield json.loads(text)
        except ValueError:
            continue  # torn by a kill
