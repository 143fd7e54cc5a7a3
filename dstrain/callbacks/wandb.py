"""Logging to Weights & Biases. A tracker that fails never stops training."""

import contextlib
import netrc
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

from dstrain.errors import first_line
from dstrain.messages import notice
from dstrain.protocols import Callback, Metrics, Progress


class Wandb(Callback):
    def __init__(self, folder: Path, name: str, config: dict[str, Any]) -> None:
        self._folder, self._name, self._config = folder, name, config
        self._id = os.environ.get("WANDB_RUN_ID") or uuid.uuid4().hex[:12]
        self._run: Any = None

    def on_start(self, progress: Progress) -> None:
        with self._forgiven():
            import wandb

            # Without credentials it would prompt, while the other ranks wait.
            goes_offline = "WANDB_MODE" not in os.environ and not _has_credentials()
            if goes_offline:
                notice(
                    "wandb has no credentials and logs offline; upload with `wandb sync "
                    f"{self._folder}/wandb/offline-*`"
                )
            self._run = wandb.init(
                project=os.environ.get("WANDB_PROJECT", "dstrain"),
                dir=os.environ.get("WANDB_DIR", self._folder),
                name=self._name,
                id=self._id,
                resume="allow" if progress.step else None,
                config=self._config,
                mode="offline" if goes_offline else None,
                settings=wandb.Settings(console="off", quiet=True),
            )
            # wandb drops a `step=` below its own count, as replayed steps would be after a resume.
            self._run.define_metric("*", step_metric="step")

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        if self._run:
            with self._forgiven():
                self._run.log({"step": progress.step, "epoch": progress.epoch, **metrics})

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        self.on_log(progress, metrics)

    def on_end(self, progress: Progress) -> None:
        if self._run:
            with self._forgiven():
                self._run.finish()

    def state_dict(self) -> dict[str, Any]:
        return {"id": self._id}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._id = state["id"]

    @contextlib.contextmanager
    def _forgiven(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            notice(f"wandb failed, and training goes on without it: {first_line(error)}")
            self._run = None


def _has_credentials() -> bool:
    if os.environ.get("WANDB_API_KEY") or os.environ.get("WANDB_IDENTITY_TOKEN_FILE"):
        return True
    host = urlparse(os.environ.get("WANDB_BASE_URL", "https://api.wandb.ai")).netloc
    try:
        return host in netrc.netrc(os.environ.get("NETRC")).hosts
    except (OSError, netrc.NetrcParseError):
        return False
