"""Every run follows this course in its output folder: resume, loop and export."""

import contextlib
import secrets
import time
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

from dstrain.checkpoint.exporter import open_verified, write_model
from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.checkpoint.runs.trained import model_is_lost
from dstrain.checkpoint.runs.upload import prepare_upload, upload
from dstrain.config.options import RunConfig
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.files import remove
from dstrain.core.logs import capture, log_file
from dstrain.core.logs.messages import notice, say
from dstrain.core.protocols import Progress
from dstrain.core.run_files import EPOCHS, METRICS, read_log, warn_of_altered_logs
from dstrain.loop.callbacks.divergence import Divergence
from dstrain.loop.callbacks.epochs import read_epochs
from dstrain.workflows import memory_guard
from dstrain.workflows.build import build_best, build_cadences, build_loop, restore
from dstrain.workflows.job import Job, Workload
from dstrain.workflows.summary import announce, announce_models, log_path, sum_up


@dataclass(frozen=True)
class TrainResult:
    """How a run ended. It is the same on every rank.

    Attributes:
        output_dir: The folder with the model, the checkpoints and the logs.
        step: The number of steps that are complete.
        metrics: The last value that was logged of each metric.
        interruption: What made the run save and leave before its end, or None if it finished.
        epochs: From a Trainer, each epoch's mean training metrics and its last evaluation.
        best_history: Each step at which the monitored metric reached a new best, with its value.

    Example:
        >>> result = dstrain.train("run.yaml")
        >>> result.metrics["eval_loss"]
    """

    output_dir: Path
    step: int
    metrics: dict[str, float]
    interruption: str | None
    epochs: list[dict[str, float]] = field(default_factory=list)
    best_history: list[tuple[int, float]] = field(default_factory=list)


@contextlib.contextmanager
def claimed_folder(folder: RunFolder, options: RunConfig, ranks: Ranks) -> Iterator[RunFolder]:
    """Lock the output folder. --fast_dev_run gets one beside it, which is removed afterwards."""
    if options.fast_dev_run:
        name = f".fast-dev-run-{ranks.on_main(secrets.token_hex)[:8]}"
        folder = replace(folder, given=folder.path.resolve().with_name(name))
    try:
        with folder.claimed(ranks) as claimed:
            yield claimed
    finally:
        if options.fast_dev_run and ranks.is_main:
            remove(folder.path)


class Run:
    """One start of a job: inside `logged`, build the workload if steps are left, then `finish`."""

    def __init__(self, job: Job) -> None:
        folder, ranks, position = job.folder, job.ranks, job.start.position
        if job.plan.options.fast_dev_run:
            job = replace(job, plan=replace(job.plan, total_steps=position.step + 1))
        ranks.on_main(lambda: prepare_upload(job.plan.options))
        self.job, self._best = job, build_best(job)
        self.progress = Progress(job.plan.total_steps, position.step, float(position.epoch))
        has_stopped = bool(self._best and self._best.is_out_of_patience)
        self.has_steps_left = position.step < job.plan.total_steps and not has_stopped
        final_step = ranks.on_main(folder.final_step)
        self._damage = ranks.on_main(folder.damage_to_model)
        if final_step and not job.start.checkpoint:  # Its checkpoints have been deleted.
            self.progress.step, self.has_steps_left = final_step, False
            if self._damage:
                raise model_is_lost(folder.shown, self._damage)
        has_work = self.has_steps_left or job.start.displaced or self._damage
        self._is_done = final_step == self.progress.step and not has_work

    @contextlib.contextmanager
    def logged(self) -> Iterator[None]:
        """Print the banner, and keep each rank's messages and last error in a file of its own."""
        if self._is_done:
            yield
            return
        job, path = self.job, log_path(self.job)
        is_first_start = job.ranks.on_main(lambda: not path.parent.exists())
        try:
            with log_file.kept_in(path), capture.redirected():
                job.ranks.gather(None)  # Every file is there before any can be removed.
                try:
                    announce(job)
                    if self.has_steps_left:
                        memory_guard.announce(job)
                    yield
                except BaseException as error:
                    is_expected = isinstance(error, UserError)
                    log_file.write(f"error: {error}" if is_expected else traceback.format_exc())
                    raise
        except UserError:
            is_ours = job.ranks.is_main and job.folder.store.is_claimed
            if is_ours and is_first_start and not job.folder.record():
                remove(path.parent)  # A refused run leaves nothing.
            raise

    def finish(self, work: Workload | None) -> TrainResult:
        """Train to the end or to an interruption, export the model, and print the summary."""
        job, progress, best = self.job, self.progress, self._best
        folder, ranks, options = job.folder, job.ranks, job.plan.options
        if self._is_done:
            ranks.on_main(lambda: warn_of_altered_logs(folder.path, folder.record()))
            say(
                f"This run finished at step {progress.step}; there is nothing to do unless "
                f"max_steps or num_train_epochs is raised. Its model is in {folder.shown}."
            )
            ranks.on_main(lambda: upload(options, folder))
            return self._result()

        restore({"divergence": (divergence := Divergence())}, job.start.checkpoint)
        if work:
            announce_models(job, work)
            loop = build_loop(job, work, progress, build_cadences(job, work), best, divergence)
        ranks.on_main(lambda: folder.set_aside_model(self._damage))
        ranks.on_main(lambda: folder.prepare_to_start(job.start, best.step if best else None))
        ranks.on_main(lambda: folder.describe(job.plan, job.identity, job.subject.max_length))
        began = time.monotonic()
        if work:
            with capture.redirected():  # Building has imported more libraries, with more loggers.
                loop.run(progress)
        if progress.interruption:
            say(
                f"Stopped by {progress.interruption} at step {progress.step} of "
                f"{progress.total_steps}, and saved. Run the same command to go on."
            )
        else:
            ranks.on_main(self._export)
            ranks.on_main(lambda: upload(options, folder))
        result = self._result()
        sum_up(job, progress, result.metrics, best, divergence, time.monotonic() - began)
        if progress.step > job.start.position.step:
            memory_guard.record_peak(job)
        return result

    def _export(self) -> None:
        job, step, best = self.job, self.progress.step, self._best
        store, resumed, options = job.folder.store, job.start.checkpoint, job.plan.options
        source = resumed.folder if resumed and resumed.step == step else store.path(step)
        if options.load_best_model_at_end and best and best.step:
            if best.step in store.steps():
                source = store.path(best.step)
            else:
                notice(
                    f"the best checkpoint, of step {best.step}, is not in {store.folder}; "
                    "exporting the last"
                )
        store.check_claim()
        files = write_model(open_verified(source), store.folder, check_folder=store.check_claim)
        job.folder.mark_finished(step, files)
        kept = f"The model of {source.name} is in {job.folder.shown}"
        say(f"Finished at step {step}. {'Nothing is kept' if options.fast_dev_run else kept}.")

    def _result(self) -> TrainResult:
        folder, progress, on_main = self.job.folder, self.progress, self.job.ranks.on_main
        lines = partial(read_log, folder.path / METRICS)
        metrics = on_main(lambda: {name: x for line in lines() for name, x in line.items()})
        epochs = on_main(lambda: read_epochs(folder.path / EPOCHS))
        best = [(step, value) for step, value in self._best.history] if self._best else []
        return TrainResult(
            folder.shown, progress.step, metrics, progress.interruption, epochs, best
        )
