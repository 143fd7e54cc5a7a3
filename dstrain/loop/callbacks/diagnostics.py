"""Provides optional diagnostics: timers, peak memory, and weight and gradient histograms."""

import math
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from dstrain.core.distributed.hardware import peak_memory
from dstrain.core.distributed.malloc import release_cached_memory
from dstrain.core.files import append_if_possible
from dstrain.core.protocols import Callback, Metrics, Progress
from dstrain.core.run_files import forget_steps_after

_BINS = 64
_SECONDS_BETWEEN_READINGS = 0.1
_PARTS = ("data", "forward_backward", "optimizer", "evaluation", "saving")


@dataclass
class PhaseTimers(Callback):
    """Adds the seconds spent on each part of a step to each log line. It must come first."""

    device: torch.device
    _seconds: Counter[str] = field(default_factory=Counter)
    _part: str = "data"
    _since: float = field(default_factory=time.perf_counter)

    def on_backward_start(self, progress: Progress) -> None:
        self._begin("forward_backward")

    def on_backward(self, progress: Progress) -> None:
        self._begin("optimizer")

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        self._begin("data")
        metrics |= {f"seconds/{part}": float(self._seconds.pop(part, 0)) for part in _PARTS}

    def on_evaluate_start(self, progress: Progress) -> None:
        self._begin("evaluation")

    def on_step(self, progress: Progress) -> None:
        self._begin("data")

    def on_save_start(self, progress: Progress) -> None:
        self._begin("saving")

    def on_save(self, progress: Progress) -> None:
        self._begin("data")

    def _begin(self, part: str) -> None:
        if self.device.type == "cuda":
            torch.cuda.synchronize()
        now = time.perf_counter()
        self._seconds.update({self._part: now - self._since})
        self._part, self._since = part, now


@dataclass
class PeakMemory(Callback):
    """Adds this rank's peak memory so far to each log line, without asking other ranks."""

    _bytes: int = 0
    _read_at: float = -math.inf

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        # Limit the rate, because a reading costs nearly as much as a small module's step.
        if (now := time.monotonic()) - self._read_at >= _SECONDS_BETWEEN_READINGS:
            self._bytes, self._read_at = peak_memory()[0], now
        metrics["peak_memory_bytes"] = self._bytes


@dataclass
class Histograms(Callback):
    """Logs histograms. It must run on every rank, since gathering a tensor is a collective."""

    every: int
    names: Mapping[str, Sequence[str]]  # of each phase's trained parameters
    path: Path | None  # None except on the rank that writes
    check_folder: Callable[[], None]

    def on_start(self, progress: Progress) -> None:
        if self.path:
            forget_steps_after(progress.step, self.path)

    def on_backward(self, progress: Progress) -> None:
        if (step := progress.step + 1) % self.every:
            return
        readers = {"weights": progress.parameter, "gradients": progress.gradient}
        line = {
            kind: {name: _histogram(read(name)) for name in self.names[progress.phase]}
            for kind, read in readers.items()
        }
        if self.path:
            self.check_folder()
            append_if_possible(self.path, {"step": step, **line})


@dataclass
class EmptyCache(Callback):
    every: int

    def on_step(self, progress: Progress) -> None:
        if progress.step % self.every == 0:
            release_cached_memory()


def _histogram(tensor: torch.Tensor) -> dict[str, Any]:
    """Count the finite values in equal bins from `min` to `max`."""
    counts, edges = torch.histogram(tensor[tensor.isfinite()], _BINS)
    return {"min": edges[0].item(), "max": edges[-1].item(), "counts": counts.long().tolist()}
