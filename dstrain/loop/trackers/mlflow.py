"""Logs to MLflow through its client, which leaves a user's own active run alone."""

import json
import os
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from dstrain.config.options import RunConfig
from dstrain.core.logs.messages import say
from dstrain.core.protocols import Metrics
from dstrain.loop.trackers.relay import SAMPLE_COLUMNS

_LONGEST_PARAMETER = 6000  # characters, MLflow's limit


class MLflow:
    name = "mlflow"

    def __init__(
        self, folder: Path, options: RunConfig, config: Callable[[], dict[str, Any]]
    ) -> None:
        self._folder, self._options, self._config = folder, options, config
        self.identity: dict[str, str] = {}
        self._client: Any = None

    def open(self, step: int) -> None:
        from mlflow import MlflowClient
        from mlflow.entities import Param

        client = MlflowClient(self._options.mlflow_tracking_uri)
        config = self._config()
        if run := self.identity.get("id") or os.environ.get("MLFLOW_RUN_ID"):
            client.update_run(run, status="RUNNING")
        else:
            name = self._options.run_name or self._folder.resolve().name
            run = client.create_run(self._experiment(client), run_name=name).info.run_id
        self._client, self.identity["id"] = client, run
        # MLflow refuses to change a parameter, so a resume on another layout adds only a file.
        known = client.get_run(run).data.params
        texts = {k: v if isinstance(v, str) else json.dumps(v) for k, v in config.items()}
        new = [Param(k, text[:_LONGEST_PARAMETER]) for k, text in texts.items() if k not in known]
        client.log_batch(run, params=new)
        client.log_dict(run, config, f"config/step-{step}.json")
        say(f"mlflow     run {run}")

    def scalars(self, step: int, values: Metrics) -> None:
        from mlflow.entities import Metric

        now = int(1000 * time.time())
        metrics = [Metric(name, value, now, step) for name, value in values.items()]
        self._client.log_batch(self.identity["id"], metrics=metrics)

    def histograms(self, step: int, by_name: Mapping[str, Mapping[str, Any]]) -> None:
        self._client.log_dict(self.identity["id"], dict(by_name), f"histograms/step-{step}.json")

    def samples(self, step: int, rows: Sequence[Sequence[str]]) -> None:
        table = {"columns": SAMPLE_COLUMNS, "data": rows}
        self._client.log_dict(self.identity["id"], table, f"samples/step-{step}.json")

    def close(self, has_failed: bool) -> None:
        if self._client:
            self._client.set_terminated(self.identity["id"], "FAILED" if has_failed else "FINISHED")

    def abandon(self) -> None:
        """Do nothing, since the client has no thread or process that could block the exit."""

    def _experiment(self, client: Any) -> str:
        name = self._options.mlflow_experiment_name or os.environ.get("MLFLOW_EXPERIMENT_NAME")
        found = client.get_experiment_by_name(name := name or "dstrain")
        return str(found.experiment_id if found else client.create_experiment(name))
