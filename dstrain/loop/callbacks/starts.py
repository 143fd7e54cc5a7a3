"""starts.jsonl: the step, the time and the layout of a run's start and of each resume."""

from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

from dstrain.core.files import append_if_possible
from dstrain.core.protocols import Callback, Progress
from dstrain.core.run_logs import forget_steps_after


@dataclass
class Starts(Callback):
    path: Path
    layout: str

    def on_start(self, progress: Progress) -> None:
        forget_steps_after(progress.step, self.path)
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        line = {"step": progress.step, "time": now, "layout": self.layout}
        append_if_possible(self.path, line)
