"""A few steps of the real run, in a scratch folder that is removed afterwards."""

import contextlib
import os
import secrets
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.checkpoint.saver import Saver
from dstrain.config.commands import options_for_dry_run
from dstrain.config.options import RunConfig
from dstrain.core.distributed.environment import find_launcher
from dstrain.core.distributed.failure import propagate_errors
from dstrain.core.distributed.ranks import Ranks, join_as_asked
from dstrain.core.logs import capture
from dstrain.core.protocols import Callback, Progress
from dstrain.loop.loop import Loop
from dstrain.workflows import memory_guard
from dstrain.workflows.banner import announce
from dstrain.workflows.build import build_loop
from dstrain.workflows.finetune.inputs import Inputs
from dstrain.workflows.finetune.run import open_run, prepare
from dstrain.workflows.finetune.workload import build_finetuning
from dstrain.workflows.job import Job, Workload


@dataclass(frozen=True)
class Take:
    """The loop that `train` would run, but that it neither evaluates nor saves unasked."""

    loop: Loop
    progress: Progress
    saver: Saver

    def run(self) -> None:
        with capture.redirected():  # again, for the libraries that building has imported
            self.loop.run(self.progress)
        if self.progress.interruption:
            raise KeyboardInterrupt


@dataclass(frozen=True)
class DryRun:
    inputs: Inputs
    job: Job

    def shortened(self, steps: int) -> Self:
        """Without a warm-up, in which so few steps would hardly move a weight."""
        return self.with_plan(total_steps=steps, warmup_steps=0)

    def with_plan(self, **changes: Any) -> Self:
        return replace(self, job=replace(self.job, plan=replace(self.job.plan, **changes)))

    def workload(self) -> Workload:
        corpus = replace(self.inputs.corpus, evaluation={})
        return build_finetuning(self.job, replace(self.inputs, corpus=corpus))

    def take(self, work: Workload, callbacks: Sequence[Callback]) -> Take:
        job, position = self.job, self.job.start.position
        progress = Progress(job.plan.total_steps, position.step, float(position.epoch))
        extras = {f"rehearsal/{number}": one for number, one in enumerate(callbacks)}
        loop = build_loop(job, replace(work, extras={**work.extras, **extras}), None, progress)
        saver = loop.save
        assert isinstance(saver, Saver)

        def save_unless_leaving(progress: Progress) -> None:
            if not (progress.stop_requested or progress.interruption):
                saver(progress)

        loop.log_due, loop.eval_due, loop.save_due = (lambda _: True), _never, _never
        loop.eval_on_start, loop.save = False, save_unless_leaving
        job.ranks.on_main(lambda: job.folder.describe(job.plan, job.identity, job.max_length))
        return Take(loop, progress, saver)


@contextlib.contextmanager
def open_dry_run(command: str, given: RunConfig, must_fit: bool = True) -> Iterator[DryRun]:
    find_launcher()
    ranks = join_as_asked(given)
    asked = options_for_dry_run(command, given)
    with capture.redirected(), _scratch(command, Path(given.output_dir or "runs"), ranks) as path:
        inputs = open_run(asked.with_options({"output_dir": path, "run_name": command}), ranks)
        with propagate_errors(ranks):
            inputs, job = prepare(inputs, RunFolder(path), ranks, time.monotonic(), must_fit)
            announce(job)
            memory_guard.announce(job.plan, job.folder, ranks)
            plan_inputs = inputs.plan_inputs(job.start.position, None)
            with memory_guard.within_memory(job.plan, plan_inputs, ranks), propagate_errors(ranks):
                yield DryRun(inputs, job)


@contextlib.contextmanager
def _scratch(command: str, output_dir: Path, ranks: Ranks) -> Iterator[Path]:
    """On the disk that the run will use: beside the output folder, unless that is a mount."""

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
            shutil.rmtree(path, ignore_errors=True)


def _never(_: object) -> bool:
    return False
