"""Ending a run whose output folder is no longer its own, before it writes there again."""

from collections.abc import Callable
from dataclasses import dataclass

from dstrain.core.protocols import Callback, Metrics, Progress


@dataclass
class FolderGuard(Callback):
    """It must come before every callback that writes."""

    check: Callable[[], None]

    def on_start(self, progress: Progress) -> None:
        self.check()

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        self.check()

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        self.check()

    def on_step(self, progress: Progress) -> None:
        self.check()
