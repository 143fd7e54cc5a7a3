"""A few generations at each evaluation, to show what a falling loss sounds like."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dstrain.callbacks.metrics_file import forget_steps_after
from dstrain.files import append_if_possible
from dstrain.messages import one_line, say
from dstrain.protocols import Callback, Metrics, Progress

_CHARACTERS_SHOWN = 200


@dataclass
class Samples(Callback):
    """For every rank, since generating is a collective."""

    prompts: Sequence[str]
    generate: Callable[[], Sequence[str]]
    path: Path | None  # on the rank that writes

    def on_start(self, progress: Progress) -> None:
        if self.path:
            forget_steps_after(progress.step, self.path)

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        for prompt, reply in zip(self.prompts, self.generate(), strict=True):
            say(f"  prompt: {one_line(prompt)[-_CHARACTERS_SHOWN:]}")
            say(f"  reply:  {one_line(reply)[:_CHARACTERS_SHOWN]}")
            line = {"step": progress.step, "prompt": prompt, "prediction": reply}
            if self.path:
                append_if_possible(self.path, line)
