"""Decides when to log, evaluate and save."""

import time
from dataclasses import dataclass, field

from dstrain.core.protocols import Step


@dataclass
class Cadence:
    """Says whether a step is due. Ranks' clocks differ, so only saves may use `seconds`."""

    steps: int | None = None
    each_epoch: bool = False
    seconds: float | None = None
    _last: float = field(default_factory=time.monotonic)

    def __call__(self, step: Step) -> bool:
        is_time = self.seconds is not None and time.monotonic() - self._last >= self.seconds
        is_counted = self.steps is not None and step.number % self.steps == 0
        if is_due := is_time or is_counted or (self.each_epoch and step.ends_epoch):
            self._last = time.monotonic()
        return is_due


@dataclass(frozen=True)
class Cadences:
    log: Cadence
    evaluate: Cadence
    save: Cadence
    evaluates_on_start: bool = False
    saves_on_exit: bool = True
