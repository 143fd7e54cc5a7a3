"""Writes TensorBoard event files."""

import html
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dstrain.core.protocols import Metrics
from dstrain.loop.trackers.relay import SAMPLE_COLUMNS


class TensorBoard:
    name = "tensorboard"

    def __init__(self, folder: Path, config: Callable[[], dict[str, Any]]) -> None:
        self._folder, self._config = folder, config
        self.identity = {"folder": folder.name}
        self._writer: Any = None

    def open(self, step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # Purge what an earlier start logged beyond this step, so that each step shows once.
        self._writer = SummaryWriter(str(self._folder), purge_step=step and step + 1, flush_secs=10)
        self._writer.add_text("config", _verbatim(json.dumps(self._config(), indent=2)), step)

    def scalars(self, step: int, values: Metrics) -> None:
        for name, value in values.items():
            is_evaluation = name.startswith("eval_")
            tag = f"eval/{name.removeprefix('eval_')}" if is_evaluation else f"train/{name}"
            self._writer.add_scalar(tag, value, step)

    def histograms(self, step: int, by_name: Mapping[str, Mapping[str, Any]]) -> None:
        for name, one in by_name.items():
            counts = np.array(one["counts"])
            edges = np.linspace(one["min"], one["max"], len(counts) + 1)
            middles = (edges[:-1] + edges[1:]) / 2
            moments = (float(counts @ middles**power) for power in range(3))
            self._writer.add_histogram_raw(
                name, one["min"], one["max"], *moments, edges[1:].tolist(), one["counts"], step
            )

    def samples(self, step: int, rows: Sequence[Sequence[str]]) -> None:
        def labelled(column: str, text: str) -> str:
            return f"**{column}**\n\n{_verbatim(text)}"

        shown = ("\n\n".join(map(labelled, SAMPLE_COLUMNS, row)) for row in rows)
        self._writer.add_text("samples", "\n\n---\n\n".join(shown), step)

    def close(self, has_failed: bool) -> None:
        if self._writer:
            self._writer.close()

    def abandon(self) -> None:
        """Do nothing, since the writer is a daemon thread and cannot block the exit."""


def _verbatim(text: str) -> str:
    """Escape the text, which TensorBoard would otherwise render as Markdown."""
    return f"<pre>{html.escape(text, quote=False)}</pre>"
