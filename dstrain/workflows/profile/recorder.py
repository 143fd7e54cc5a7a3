"""Times a loop's steps, and traces the last ones with each part of a step marked."""

import contextlib
import json
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, record_function

from dstrain.core.distributed.hardware import peak_memory
from dstrain.core.protocols import Callback, Metrics, Progress
from dstrain.workflows.profile.timeline import MARK, Event

WARM_UP_STEPS = 1  # It allocates optimizer state, compiles, and records ZeRO-3's module order.
_PROFILER_NOISE = re.compile(rb"profiler_st(art|op)$|allocated before the profiling started")
_STDERR = 2


@dataclass
class Recorder(Callback):
    """Times `steps` steps and then traces as many, because tracing slows a step down."""

    steps: int
    device: torch.device
    lines: list[Metrics] = field(default_factory=list)  # of the warm-up and the timed steps
    peak_bytes: int = 0
    _profiler: Any = None
    _tracing: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)

    @property
    def total_steps(self) -> int:
        return WARM_UP_STEPS + 2 * self.steps

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        if self._profiler is not None:
            return
        self.lines.append(metrics)
        if progress.step == WARM_UP_STEPS + self.steps:
            self._start_tracing()

    def on_step(self, progress: Progress) -> None:
        if progress.step == progress.total_steps:
            self._tracing.close()

    def on_end(self, progress: Progress) -> None:
        self._tracing.close()

    def events(self) -> list[Event]:
        """Return the trace in Chrome's format, as torch's own events take minutes to build."""
        with tempfile.TemporaryDirectory() as folder:
            file = Path(folder, "trace.json")
            self._profiler.export_chrome_trace(str(file))
            return list(json.loads(file.read_text(errors="replace"), strict=False)["traceEvents"])

    def _start_tracing(self) -> None:
        self.peak_bytes, _ = peak_memory()
        activities = [ProfilerActivity.CPU] + [ProfilerActivity.CUDA] * (self.device.type == "cuda")
        profiler = torch.profiler.profile(activities=activities, profile_memory=True)
        self._tracing.enter_context(_filtered_stderr())
        self._profiler = self._tracing.enter_context(profiler)
        if torch.distributed.get_world_size() > 1:
            torch.distributed.barrier()  # Else a late profiler start would count as idle time.
        self._tracing.enter_context(self.span("steps"))

    @contextlib.contextmanager
    def span(self, part: str) -> Iterator[None]:
        with record_function(MARK + part):
            yield
            # A GPU runs behind the host. Only the computing stream is awaited, so that
            # communication overlaps the next part as it does in training.
            if self._profiler is not None and self.device.type == "cuda":
                torch.cuda.current_stream().synchronize()


@contextlib.contextmanager
def _filtered_stderr() -> Iterator[None]:
    """Hold back stderr, then write it out without the lines from the profiler's C++ side."""
    with tempfile.TemporaryFile() as held, os.fdopen(os.dup(_STDERR), "wb") as stderr:
        os.dup2(held.fileno(), _STDERR)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), _STDERR)
            held.seek(0)
            stderr.writelines(line for line in held if not _PROFILER_NOISE.search(line))
