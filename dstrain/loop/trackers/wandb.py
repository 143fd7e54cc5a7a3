"""Logs to Weights & Biases. Options override WANDB_* variables, which override the defaults."""

import contextlib
import netrc
import os
import shlex
import subprocess
import sys
import threading
import uuid
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlparse

import numpy as np
import psutil

from dstrain.config.options import RunConfig
from dstrain.core.errors import first_line
from dstrain.core.logs.messages import notice, say
from dstrain.core.logs.redaction import redact, redacted
from dstrain.core.protocols import Metrics
from dstrain.loop.trackers.relay import SAMPLE_COLUMNS

_ONLINE = ("online", "shared", "run")
_TIMEOUT = 30  # seconds for the server to answer, before the run goes offline
_SERVICE = "wandb-core"
_TEARDOWN_SECONDS = 2
_MOST_SAMPLE_ROWS = 1000


class Wandb:
    name = "wandb"

    def __init__(
        self, folder: Path, options: RunConfig, config: Callable[[], dict[str, Any]]
    ) -> None:
        self._folder, self._options, self._config = folder, options, config
        self.identity = {"id": uuid.uuid4().hex[:12]}
        self._run: Any = None
        self._is_the_users = False
        self._sample_rows: list[list[Any]] = []

    def open(self, step: int) -> None:
        import wandb

        self._is_the_users = wandb.run is not None
        self._run = wandb.run or self._start(step)
        self._run.config.update(self._config(), allow_val_change=True)
        # wandb drops a `step=` below its own count, as replayed steps would be after a resume.
        self._run.define_metric("*", step_metric="step")

    def scalars(self, step: int, values: Metrics) -> None:
        self._run.log({"step": step, **values})

    def histograms(self, step: int, by_name: Mapping[str, Mapping[str, Any]]) -> None:
        import wandb

        def binned(one: Mapping[str, Any]) -> wandb.Histogram:
            edges = np.linspace(one["min"], one["max"], len(one["counts"]) + 1)
            return wandb.Histogram(np_histogram=(one["counts"], edges))

        self._run.log({"step": step, **{name: binned(one) for name, one in by_name.items()}})

    def samples(self, step: int, rows: Sequence[Sequence[str]]) -> None:
        import wandb

        # A panel shows the last table only, so each holds the earlier rows too.
        every = [*self._sample_rows, *([step, *row] for row in rows)]
        self._sample_rows = every[-_MOST_SAMPLE_ROWS:]
        table = wandb.Table(["step", *SAMPLE_COLUMNS], self._sample_rows)
        self._run.log({"step": step, "samples": table})

    def close(self, has_failed: bool) -> None:
        if self._run and not self._is_the_users:
            self._run.finish(exit_code=int(has_failed))

    def abandon(self) -> None:
        """Kill wandb's service process, which wandb would wait for forever at exit."""
        if self._is_the_users:
            return
        for child in psutil.Process().children():
            with contextlib.suppress(psutil.Error):
                if child.name() == _SERVICE:
                    child.kill()
                    teardown = threading.Thread(target=_teardown, daemon=True)
                    teardown.start()
                    teardown.join(_TEARDOWN_SECONDS)

    def _start(self, step: int) -> Any:
        from wandb.sdk.wandb_setup import singleton

        # Read wandb's variables and settings files. `wandb.setup` would also start the service.
        given = singleton().settings
        self.identity["id"] = given.run_id or self.identity["id"]
        why = "logs"
        if given.mode not in _ONLINE:
            run = self._init(step, given, given.mode)
        elif not _has_credentials(given):  # wandb would prompt while the other ranks wait.
            run, why = self._init(step, given, "offline"), "has no credentials and logs"
        else:
            try:
                run = self._init(step, given, given.mode)
            except Exception as error:  # The cluster's nodes may have no internet access.
                why = f"cannot start online ({first_line(error)}) and logs"
                run = self._init(step, given, "offline")
        if run.offline:  # Each resume adds a folder.
            folders = f"{shlex.quote(str(Path(run.dir).parents[1]))}/offline-run-*-{run.id}"
            notice(f"wandb {why} offline; upload with `wandb sync {folders}`")
        elif not run.disabled:
            say(f"wandb      {run.url}")
        return run

    def _init(self, step: int, given: Any, mode: Any) -> Any:
        import wandb

        options, command_line = self._options, " ".join(sys.argv)
        names = {
            "project": options.wandb_project or given.project or "dstrain",
            "entity": options.wandb_entity or given.entity,
            "name": options.run_name or given.run_name or self._folder.resolve().name,
            "tags": options.wandb_tags or given.run_tags,
            "notes": given.run_notes,
        }
        settings = wandb.Settings(
            console="off",
            quiet=True,
            init_timeout=given.init_timeout if "WANDB_INIT_TIMEOUT" in os.environ else _TIMEOUT,
            git_remote_url=redact(given.git_remote_url or _git_remote()) or None,
            # wandb's metadata quotes the command line, which may hold a secret.
            x_disable_meta=given.x_disable_meta or redact(command_line) != command_line,
        )
        return wandb.init(
            **redacted(names),
            dir=Path(os.environ.get("WANDB_DIR") or self._folder).absolute(),
            id=self.identity["id"],
            resume="allow" if step else None,
            config=self._config(),
            mode=mode,
            settings=settings,
        )


def _teardown() -> None:
    """Reset wandb, or the next run and the exit would fail on the broken connection."""
    import wandb

    with contextlib.suppress(Exception):
        wandb.teardown()


def _has_credentials(given: Any) -> bool:
    if given.api_key or given.identity_token_file:
        return True
    try:  # Pass the path, as wandb does, or Python refuses a file that others may read.
        file = os.environ.get("NETRC") or Path.home() / ".netrc"
        return urlparse(given.base_url).netloc in netrc.netrc(file).hosts
    except (OSError, netrc.NetrcParseError):
        return False


def _git_remote() -> str:
    """Return the remote's URL for redaction, as wandb keeps a token given as the user name."""
    command = ["git", "config", "--get", "remote.origin.url"]
    try:
        return subprocess.run(command, capture_output=True, text=True).stdout.strip()
    except OSError:
        return ""
