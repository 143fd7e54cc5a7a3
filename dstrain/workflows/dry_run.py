"""A dry run: a few steps of the real run, in a scratch folder that is removed afterwards."""

import contextlib
import os
import secrets
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.config.consistency import options_for_dry_run
from dstrain.config.options import RunConfig
from dstrain.core.distributed.failure import propagate_errors
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.files import remove
from dstrain.core.logs import capture
from dstrain.core.protocols import Callback, Checkpointer, Progress
from dstrain.loop.cadence import Cadence, Cadences
from dstrain.loop.loop import Span
from dstrain.workflows import memory_guard
from dstrain.workflows.build import build_loop
from dstrain.workflows.finetune import on_xla
from dstrain.workflows.finetune.inputs import Inputs
from dstrain.workflows.finetune.run import build_workload, open_job, open_run
from dstrain.workflows.job import Job, Workload
from dstrain.workflows.summary import announce


@dataclass(frozen=True)
class DryRun:
    inputs: Inputs
    job: Job

    def shortened(self, steps: int, **changes: Any) -> Self:
        """Return a run of `steps` steps with no warm-up, which would keep the weights still."""
        plan = replace(self.job.plan, total_steps=steps, warmup_steps=0, **changes)
        return replace(self, job=replace(self.job, plan=plan))

    def with_options(self, **changes: Any) -> Self:
        inputs = self.inputs.with_options(changes)
        plan = replace(self.job.plan, options=inputs.options)
        return replace(self, inputs=inputs, job=replace(self.job, plan=plan))

    def workload(self, unpacked_step: int | None = None) -> Workload:
        inputs = replace(self.inputs, corpus=replace(self.inputs.corpus, evaluation={}))
        return build_workload(self.job, inputs, unpacked_step=unpacked_step)

    def run(
        self,
        work: Workload,
        callbacks: Sequence[Callback],
        save_steps: int | None = None,
        span: Span = contextlib.nullcontext,
    ) -> Checkpointer:
        """Run the loop that `train` would, but log every step and save only every `save_steps`."""
        job, position = self.job, self.job.start.position
        progress = Progress(job.plan.total_steps, position.step, float(position.epoch))
        extras = {f"dry_run/{number}": one for number, one in enumerate(callbacks)}
        cadences = Cadences(Cadence(1), Cadence(), Cadence(save_steps), saves_on_exit=False)
        work = replace(work, extras={**work.extras, **extras})
        loop = build_loop(job, work, progress, cadences, span=span)
        job.ranks.on_main(
            lambda: job.folder.describe(job.plan, job.identity, job.subject.max_length)
        )
        with capture.redirected():  # Building has imported more libraries, with more loggers.
            loop.run(progress)
        if progress.interruption:
            raise KeyboardInterrupt
        return loop.saver


@contextlib.contextmanager
def open_dry_run(
    command: str, given: RunConfig, ranks: Ranks, must_fit: bool = True
) -> Iterator[DryRun]:
    if ranks.device.type == "xla":
        raise on_xla.refusal(f"`dstrain {command}`")
    asked = options_for_dry_run(command, given)
    with capture.redirected(), _scratch(command, Path(given.output_dir or "runs"), ranks) as path:
        inputs = open_run(asked.with_options({"output_dir": path, "run_name": command}), ranks)
        with propagate_errors(ranks):
            inputs, job = open_job(inputs, RunFolder(path), ranks, time.monotonic(), must_fit)
            announce(job)
            memory_guard.announce(job)
            with memory_guard.explaining_oom(job), propagate_errors(ranks):
                yield DryRun(inputs, job)


@contextlib.contextmanager
def _scratch(command: str, output_dir: Path, ranks: Ranks) -> Iterator[Path]:
    """Make a folder on the run's disk: beside `output_dir`, or in it if that is a mount point."""

    def choose() -> str:
        folder = output_dir.resolve()
        beside = folder if folder.is_mount() else next(filter(os.path.isdir, folder.parents))
        writable = (one for one in (beside, folder) if os.access(one, os.W_OK))
        home = next(writable, Path(tempfile.gettempdir()))
        path = home / f".dstrain-{command}-{secrets.token_hex(4)}"
        path.mkdir()
        return str(path)

    path = Path(ranks.on_main(choose))
    try:
        yield path
    finally:
        if ranks.local.local_rank == 0:
            remove(path)
