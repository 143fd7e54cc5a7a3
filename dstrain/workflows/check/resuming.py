"""Check that a run resumed from a checkpoint goes on as the run that wrote it did."""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
import xxhash
from torch import Tensor

from dstrain.core.distributed.ranks import Ranks
from dstrain.core.protocols import Callback, Metrics, Progress, Slice
from dstrain.engines.base import BaseEngine
from dstrain.workflows.check.findings import Finding, within
from dstrain.workflows.check.updates import Sample, sample, update_error

# On a CPU the step repeats exactly. A GPU's kernels may add in another order each time.
_TOLERANCE, _ROUNDED_TOLERANCE = 0.01, 0.1
_SECTIONS = {"model": "model state", "optimizer": "optimizer state", "average": "the average"}


@dataclass
class LastStep(Callback):
    """Record the state before a dry run's last step, and what that step does."""

    engine: BaseEngine
    checksums: dict[tuple[str, ...], Any] = field(default_factory=dict)
    before: Sample = field(default_factory=dict)
    after: Sample = field(default_factory=dict)
    line: Metrics = field(default_factory=dict)

    def on_step_start(self, progress: Progress) -> None:
        if progress.step + 1 == progress.total_steps:
            self.checksums = {place: _checksum(value) for place, value in self.engine.state()}
            self.before = self._sample()

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        if progress.step == progress.total_steps:
            self.line, self.after = dict(metrics), self._sample()
            del self.engine  # The next dry run needs its memory.

    def _sample(self) -> Sample:
        weights = self.engine.weights()
        return {name: sample(weights[name]) for name in self.engine.trained}


def judge_resume(original: LastStep, resumed: LastStep, is_rounded: bool, ranks: Ranks) -> Finding:
    error = update_error(original.before, resumed.after, original.after)
    tolerance = _ROUNDED_TOLERANCE if is_rounded else _TOLERANCE
    fault = _lost_state(original, resumed) or _other_step(original.line, resumed.line)
    if not fault and not error <= tolerance:
        fault = (
            f"optimizer state is lost: from the same weights and gradient, the update after a "
            f"resume is {error:.0%} off"
        )
    fault = next(filter(None, ranks.gather(fault)), None)
    measured = f"the state comes back whole, and the next update is the same, {within(error)}"
    advice = "Check again with --backend ddp or --torch_optimizer."
    return Finding.of("resume", measured, fault and f"{fault}. {advice}")


def _lost_state(original: LastStep, resumed: LastStep) -> str | None:
    lost = [key for key, value in original.checksums.items() if resumed.checksums.get(key) != value]
    if not lost:
        return None
    section, *rest = lost[0]
    count = sum(place[0] == section for place in lost)
    return (
        f"{_SECTIONS[section]} is lost: {count} values, such as {'/'.join(rest[-2:])}, are not as "
        "they were saved"
    )


def _other_step(original: Metrics, resumed: Metrics) -> str | None:
    causes = {
        "num_tokens": "the place in the data is lost",
        "learning_rate": "the schedule's place is lost",
        "loss": "the same weights give another loss",
    }
    for name, cause in causes.items():
        if not math.isclose(original[name], resumed[name], rel_tol=1e-3 * (name == "loss")):
            return f"{cause}: {name} is {resumed[name]:g} after a resume, else {original[name]:g}"
    return None


def _checksum(value: Any) -> Any:
    if isinstance(value, Slice):
        return _checksum(value.values)
    if isinstance(value, Tensor):
        flat = value.detach().cpu().flatten().contiguous()
        return xxhash.xxh3_64_intdigest(flat.view(torch.uint8).numpy().data) if len(flat) else 0
    if isinstance(value, dict):
        return {key: _checksum(item) for key, item in value.items()}
    return list(map(_checksum, value)) if isinstance(value, list | tuple) else value
