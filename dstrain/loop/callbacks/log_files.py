"""Writes a run's JSON Lines logs: its metrics, its starts and its samples."""

import json
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Any

import xxhash

from dstrain.core.files import append_if_possible
from dstrain.core.logs.messages import notice, one_line, say
from dstrain.core.protocols import Callback, Metrics, Progress
from dstrain.core.run_files import forget_steps_after

_CHARACTERS_SHOWN = 200
_STEPS_BETWEEN_COMPLETIONS = 10


@dataclass
class MetricsFile(Callback):
    path: Path
    _digest: xxhash.xxh3_64 = field(default_factory=xxhash.xxh3_64)
    _expected: str | None = None

    def on_start(self, progress: Progress) -> None:
        self._digest = xxhash.xxh3_64(forget_steps_after(progress.step, self.path).encode())
        if self._expected not in (None, self._digest.hexdigest()):
            notice(
                f"{self.path} is not as the run wrote it, so its numbers up to step "
                f"{progress.step} may be missing or wrong. Training does not depend on them."
            )

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        self._append(progress, {"epoch": progress.epoch, **metrics})

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        self._append(progress, metrics)

    def state_dict(self) -> dict[str, Any]:
        return {"xxh3_64": self._digest.hexdigest()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._expected = state["xxh3_64"]

    def _append(self, progress: Progress, metrics: Metrics) -> None:
        finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        text = json.dumps({"step": progress.step, **finite}, default=float) + "\n"
        try:
            with self.path.open("a") as file:
                file.write(text)
        except OSError as error:
            # Raising here, on one rank, would strand the others and lose the steps since a save.
            notice(f"cannot write {self.path}: {error.strerror}")
            progress.interruption = f"a failed write to {self.path}"
        else:
            self._digest.update(text.encode())


@dataclass
class Starts(Callback):
    path: Path
    layout: str

    def on_start(self, progress: Progress) -> None:
        forget_steps_after(progress.step, self.path)
        now = datetime.now().astimezone().isoformat(timespec="seconds")
        append_if_possible(self.path, {"step": progress.step, "time": now, "layout": self.layout})


@dataclass
class Samples(Callback):
    """Logs generated samples. It must run on every rank, since generating is a collective."""

    prompts: Sequence[str]
    references: Sequence[str]  # the answers that the rows give
    generate: Callable[[], Sequence[str]]
    path: Path | None  # None except on the rank that writes

    def on_start(self, progress: Progress) -> None:
        if self.path:
            forget_steps_after(progress.step, self.path)

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        samples = zip(self.prompts, self.generate(), self.references, strict=True)
        for prompt, reply, reference in samples:
            say(f"  prompt:    {one_line(prompt)[-_CHARACTERS_SHOWN:]}")
            say(f"  reply:     {one_line(reply)[:_CHARACTERS_SHOWN]}")
            say(f"  reference: {one_line(reference)[:_CHARACTERS_SHOWN]}")
            if self.path:
                texts = {"prompt": prompt, "prediction": reply, "reference": reference}
                append_if_possible(self.path, {"step": progress.step, **texts})


@dataclass
class Completions(Callback):
    """Logs some of a rollout's completions with their rewards, among the samples."""

    take: Callable[[], Sequence[tuple[str, str, float]]]  # It gives prompts, texts and rewards.
    path: Path

    def on_start(self, progress: Progress) -> None:
        forget_steps_after(progress.step, self.path)

    def on_step(self, progress: Progress) -> None:
        if progress.step % _STEPS_BETWEEN_COMPLETIONS and 1 < progress.step < progress.total_steps:
            return
        for prompt, text, reward in self.take():
            texts = {"prompt": prompt, "prediction": text, "reference": f"reward {reward:g}"}
            append_if_possible(self.path, {"step": progress.step, **texts})
