"""Logs to Trackio. Its own variables, such as TRACKIO_DIR, say where."""

import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from dstrain.config.options import RunConfig
from dstrain.core.protocols import Metrics
from dstrain.loop.trackers.relay import SAMPLE_COLUMNS


class Trackio:
    name = "trackio"

    def __init__(
        self, folder: Path, options: RunConfig, config: Callable[[], dict[str, Any]]
    ) -> None:
        self._project, self._config = options.trackio_project or "dstrain", config
        # Trackio resumes a run by its name, so two runs must not share one.
        name = f"{options.run_name or folder.resolve().name}-{uuid.uuid4().hex[:6]}"
        self.identity = {"name": name}
        self._run: Any = None

    def open(self, step: int) -> None:
        import trackio

        self._run = trackio.init(
            self._project,
            self.identity["name"],
            config=self._config(),
            resume="allow",
            embed=False,
            capture_console=False,
        )

    def scalars(self, step: int, values: Metrics) -> None:
        self._run.log(dict(values), step)

    def histograms(self, step: int, by_name: Mapping[str, Mapping[str, Any]]) -> None:
        import trackio

        def binned(one: Mapping[str, Any]) -> trackio.Histogram:
            edges = np.linspace(one["min"], one["max"], len(one["counts"]) + 1)
            return trackio.Histogram(np_histogram=(one["counts"], edges))

        self._run.log({name: binned(one) for name, one in by_name.items()}, step)

    def samples(self, step: int, rows: Sequence[Sequence[str]]) -> None:
        import trackio

        self._run.log({"samples": trackio.Table(list(SAMPLE_COLUMNS), list(map(list, rows)))}, step)

    def close(self, has_failed: bool) -> None:
        if self._run:
            self._run.finish()

    def abandon(self) -> None:
        """Do nothing, since Trackio sends from daemon threads."""
