"""The progress of `eval` and `predict`: a bar on a terminal, and plain lines anywhere else."""

import sys
import time
from datetime import timedelta
from typing import Self

import rich.console
import rich.progress

from dstrain.core.logs.messages import is_speaking, say

_SECONDS_BETWEEN_LINES = 5


class ExampleCounter:
    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done = title, total, 0
        self._started = self._last_line = time.monotonic()
        console = rich.console.Console(stderr=True)
        self._has_bar = is_speaking() and sys.stderr.isatty() and not console.is_dumb_terminal
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn(f"{title:10}"),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def advance(self, count: int) -> None:
        self.reach(self._done + count)

    def reach(self, done: int) -> None:
        self._done, now = min(done, self._total), time.monotonic()
        self._bar.update(self._task, completed=self._done)
        is_due = now - self._last_line >= _SECONDS_BETWEEN_LINES and 0 < self._done < self._total
        if is_due and not self._has_bar:
            self._last_line = now
            self._say((now - self._started) * (self._total / self._done - 1), "left")

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()
        if kind is None:
            self._say(time.monotonic() - self._started, "taken")

    def _say(self, seconds: float, word: str) -> None:
        duration = timedelta(seconds=round(seconds))
        say(f"{self._title:11}{self._done:,}/{self._total:,} examples  {duration} {word}")
