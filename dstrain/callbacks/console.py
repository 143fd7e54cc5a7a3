"""Progress for a person: one bar on a terminal, plain lines anywhere else."""

import math
import sys
import time
from datetime import timedelta

import rich.progress

from dstrain.messages import one_line, say
from dstrain.protocols import Callback, Metrics, Progress


class Console(Callback):
    def __init__(self, unit: str, seconds_between_lines: float) -> None:
        self._unit, self._pause, self._last_line = unit, seconds_between_lines, -math.inf
        self._bar = rich.progress.Progress(
            rich.progress.MofNCompleteColumn(),
            rich.progress.BarColumn(bar_width=20),
            rich.progress.TextColumn("{task.description}", markup=False),
        )
        self._is_live = sys.stdout.isatty()
        self._task = self._bar.add_task("")
        self._figures = ""

    def on_start(self, progress: Progress) -> None:
        self._first_step, self._started = progress.step, time.monotonic()
        if self._is_live:
            self._bar.update(self._task, total=progress.total_steps, completed=progress.step)
            self._bar.start()

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        speed = metrics[f"{self._unit}_per_second"]
        self._figures = f"loss {metrics['loss']:.4f}  {speed:,.0f} {self._unit}/s"
        is_due = time.monotonic() - self._last_line >= self._pause
        if not self._is_live and (is_due or progress.step == progress.total_steps):
            self._last_line = time.monotonic()
            say(f"step {progress.step}/{progress.total_steps}  {self._status(progress)}")

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        figures = "  ".join(f"{one_line(name)} {value:.4f}" for name, value in metrics.items())
        say(f"step {progress.step}/{progress.total_steps}  {figures}")

    def on_step(self, progress: Progress) -> None:
        if self._is_live:
            self._bar.update(
                self._task, completed=progress.step, description=self._status(progress)
            )

    def on_end(self, progress: Progress) -> None:
        if self._is_live:
            self._bar.stop()

    def _status(self, progress: Progress) -> str:
        pace = (time.monotonic() - self._started) / (progress.step - self._first_step)
        left = timedelta(seconds=round(pace * (progress.total_steps - progress.step)))
        return f"{self._figures}  {left} left"
