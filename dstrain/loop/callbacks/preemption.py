"""Detects reasons to leave a run early. Any rank may notice one, and the loop tells the others."""

import signal
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from dstrain.core.distributed.environment import Launcher
from dstrain.core.distributed.supervisor import handling_preemption
from dstrain.core.logs.messages import notice
from dstrain.core.protocols import Callback, Metrics, Progress

STOP_FILE = "STOP"


@dataclass
class Preemption(Callback):
    stop_file: Path | None  # Only one rank polls it, to spare the file system.
    deadline: float | None  # on time.monotonic()
    launcher: Launcher
    is_announced: Callable[[], bool] = lambda: False  # by a launcher that restarts the run itself
    check_folder: Callable[[], None] = lambda: None
    _is_warned: bool = False
    _signal: str | None = None
    _handlers: ExitStack = field(default_factory=ExitStack)

    def on_start(self, progress: Progress) -> None:
        # A handler only sets a flag: saving is a collective, and must wait for the step's end.
        # A second signal forces nothing, because launchers follow Ctrl-C's with one of their own.
        def note(number: int, _frame: object) -> None:
            self._signal = signal.Signals(number).name

        self._handlers.enter_context(handling_preemption(note))

    def on_step(self, progress: Progress) -> None:
        if not self._is_warned and self.is_announced():
            notice("a machine is about to be preempted, so the run saves now, and goes on")
            self._is_warned = progress.save_requested = True
        progress.interruption = progress.interruption or self._reason()

    def on_end(self, progress: Progress) -> None:
        self._handlers.close()

    def _reason(self) -> str | None:
        if self._signal:
            return self._signal
        if self.stop_file and self.stop_file.exists():
            self.check_folder()  # The file may be meant for another run.
            self.stop_file.unlink(missing_ok=True)  # This lets the same command resume.
            return f"the file {self.stop_file}"
        if self.deadline is not None and time.monotonic() >= self.deadline:
            return "--max_time"
        return "the death of its launcher" if self.launcher.has_died() else None


@dataclass
class FolderGuard(Callback):
    """Checks that the run still owns its folder. It must precede every callback that writes."""

    check: Callable[[], None]

    def on_start(self, progress: Progress) -> None:
        self.check()

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        self.check()

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        self.check()

    def on_step(self, progress: Progress) -> None:
        self.check()
