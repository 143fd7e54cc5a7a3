"""Tails a run's log files on a background thread, and passes new lines to a tracker."""

import contextlib
import json
import math
import sys
import threading
import time
import traceback
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import Any, Protocol

from dstrain.core.errors import first_line
from dstrain.core.logs import log_file
from dstrain.core.logs.messages import notice
from dstrain.core.logs.redaction import redacted
from dstrain.core.protocols import Callback, Metrics, Progress

SECONDS_TO_CLOSE = 60
_SECONDS_TO_CLOSE_IN_A_HURRY = 10  # A launcher kills the ranks 30 s after its signal.
_SECONDS_BETWEEN_READS = 1
SAMPLE_COLUMNS = ("prompt", "prediction", "reference")


class Tracker(Protocol):
    """A tracker's methods may fail or hang. All but `abandon` run on the relay's thread."""

    name: str
    identity: dict[str, str]  # It is checkpointed, so that a resume continues the same run.

    def open(self, step: int) -> None:
        """Start the tracker's run, or resume it from this step."""

    def scalars(self, step: int, values: Metrics) -> None: ...

    def histograms(self, step: int, by_name: Mapping[str, Mapping[str, Any]]) -> None:
        """Log histograms, each with `min`, `max` and the `counts` of equal bins."""

    def samples(self, step: int, rows: Sequence[Sequence[str]]) -> None:
        """Log generated samples, each a row of the texts that SAMPLE_COLUMNS names."""

    def close(self, has_failed: bool) -> None: ...

    def abandon(self) -> None:
        """Give up after `close` timed out, so that the process can still exit."""


@dataclass
class Tail:
    """Reads the new lines of a JSON Lines file that is being appended to."""

    path: Path
    _position: int = 0

    def new_lines(self, after_step: int) -> Iterator[dict[str, Any]]:
        with contextlib.suppress(FileNotFoundError), self.path.open("rb") as file:
            file.seek(self._position)
            while (text := file.readline()).endswith(b"\n"):
                self._position += len(text)
                if (line := json.loads(text))["step"] > after_step:
                    yield line


class Relay(Callback):
    def __init__(self, tracker: Tracker, files: Sequence[Path], seconds_to_open: float) -> None:
        """Take the paths of the metrics, histograms and samples files, in that order."""
        self._tracker, self._seconds_to_open = tracker, seconds_to_open
        self._metrics, self._histograms, self._samples = map(Tail, files)
        self._thread = threading.Thread(target=self._run, name=tracker.name, daemon=True)
        self._opened, self._under_way, self._ended = (threading.Event() for _ in range(3))
        self._has_failed = self._is_abandoned = False
        self._known_step = -1  # A tracker that joins late also gets the earlier steps.
        self._passed_step, self._last_worked = -1, -math.inf

    def on_start(self, progress: Progress) -> None:
        self._known_step = self._passed_step = min(progress.step, self._known_step)
        self._thread.start()
        self._opened.wait(self._seconds_to_open)  # The user's callbacks expect an open run.

    def on_step(self, progress: Progress) -> None:
        if not self._under_way.is_set():  # By now a resume has dropped the steps that it repeats.
            self._under_way.set()

    def on_end(self, progress: Progress) -> None:
        self._has_failed = not (progress.stop_requested or progress.interruption)
        self._ended.set()
        seconds = SECONDS_TO_CLOSE if progress.stop_requested else _SECONDS_TO_CLOSE_IN_A_HURRY
        if self._thread.is_alive():
            self._thread.join(seconds)
        if self._thread.is_alive():
            self._is_abandoned = True
            notice(
                f"{self._tracker.name} has not finished after {seconds} s and is left behind; "
                f"{self._metrics.path} has every line"
            )
            self._tracker.abandon()

    def state_dict(self) -> dict[str, Any]:
        is_working = time.monotonic() - self._last_worked < SECONDS_TO_CLOSE
        missed = {} if is_working else {"last_step_passed": self._passed_step}
        return self._tracker.identity | missed

    def load_state_dict(self, state: dict[str, Any]) -> None:
        identity = dict(state)
        self._known_step = identity.pop("last_step_passed", sys.maxsize)
        self._tracker.identity.update(identity)

    def _run(self) -> None:
        with self._reporting_errors():
            self._tracker.open(max(0, self._known_step))
            self._last_worked = time.monotonic()
            self._opened.set()
            has_ended = False
            while not (has_ended or self._is_abandoned):
                has_ended = self._ended.wait(_SECONDS_BETWEEN_READS)
                if self._under_way.is_set():
                    self._pass_on()
                self._last_worked = time.monotonic()
        self._opened.set()
        with self._reporting_errors():
            self._tracker.close(self._has_failed)

    def _pass_on(self) -> None:
        tracker, known = self._tracker, self._known_step
        for line in self._metrics.new_lines(known):
            step = line.pop("step")
            tracker.scalars(step, {name: math.nan if x is None else x for name, x in line.items()})
            self._passed_step = step
        for line in self._histograms.new_lines(known):
            kinds = ("weights", "gradients")
            named = {f"{kind}/{name}": one for kind in kinds for name, one in line[kind].items()}
            tracker.histograms(line["step"], named)
        for step, lines in groupby(self._samples.new_lines(known), itemgetter("step")):
            # The lines of an older run have no reference.
            rows = [[line.get(column, "") for column in SAMPLE_COLUMNS] for line in lines]
            tracker.samples(step, redacted(rows))

    @contextlib.contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._last_worked = -math.inf
            if not self._is_abandoned:
                log_file.write(traceback.format_exc())
                name = self._tracker.name
                notice(f"{name} failed, and training goes on without it: {first_line(error)}")
