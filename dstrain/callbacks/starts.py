"""starts.jsonl: the step, the time and the layout of a run's start and of each resume."""

import contextlib
import json
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from dstrain.callbacks.metrics_file import forget_steps_after
from dstrain.protocols import Callback, Progress

STARTS = "starts.jsonl"


@dataclass
class Starts(Callback):
    path: Path
    layout: str

    def on_start(self, progress: Progress) -> None:
        forget_steps_after(progress.step, self.path)
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        line = {"step": progress.step, "time": now, "layout": self.layout}
        # A full disk is reported by the metrics file.
        with contextlib.suppress(OSError), self.path.open("a") as file:
            file.write(json.dumps(line) + "\n")
