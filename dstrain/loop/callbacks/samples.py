"""A few generations at each evaluation, to show what a falling loss sounds like."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from dstrain.core.files import append_if_possible
from dstrain.core.logs.messages import one_line, say
from dstrain.core.protocols import Callback, Metrics, Progress
from dstrain.core.run_logs import forget_steps_after

_CHARACTERS_SHOWN = 200


@dataclass
class Samples(Callback):
    """For every rank, since generating is a collective."""

    prompts: Sequence[str]
    references: Sequence[str]  # the answers that the rows give
    generate: Callable[[], Sequence[str]]
    path: Path | None  # on the rank that writes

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
