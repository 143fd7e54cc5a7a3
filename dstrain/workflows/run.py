"""The course of a run in its output folder, whatever it trains: resume, loop, export."""

import contextlib
import secrets
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from dstrain.checkpoint.exporter import open_verified, write_model
from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.checkpoint.runs.identity import check_resumable
from dstrain.checkpoint.runs.trained import model_is_lost
from dstrain.checkpoint.runs.upload import prepare_upload, upload
from dstrain.config.options import RunConfig
from dstrain.config.planning.settings import Settings
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.files import remove
from dstrain.core.logs import capture, log_file
from dstrain.core.logs.messages import notice, say
from dstrain.core.protocols import Progress
from dstrain.core.run_files import EPOCHS, METRICS
from dstrain.core.run_logs import read_log
from dstrain.core.run_record import tell_of_altered_logs
from dstrain.loop.callbacks.best import Best
from dstrain.loop.callbacks.epochs import read_epochs
from dstrain.workflows.banner import announce, announce_models, log_path
from dstrain.workflows.build import build_best, build_divergence, build_loop
from dstrain.workflows.job import Job, Workload
from dstrain.workflows.observers import check_trackers
from dstrain.workflows.summary import sum_up


@dataclass(frozen=True)
class TrainResult:
    """How a run ended. It is the same on every rank."""

    output_dir: Path
    step: int
    metrics: dict[str, float]
    """The last value logged of each metric."""
    interruption: str | None
    """What made the run save and leave before its end; None if it finished."""
    epochs: list[dict[str, float]] = field(default_factory=list)
    """From a Trainer, each epoch's mean training figures and its last evaluation."""
    best_history: list[tuple[int, float]] = field(default_factory=list)
    """Each step at which the watched metric reached a new best, and its value."""


def with_seed(settings: Settings, ranks: Ranks) -> Settings:
    """Draw the seed that --random_seed asks for, unless the run in --output_dir has one."""
    options = settings.options
    if not options.random_seed:
        return settings

    def draw() -> int:
        earlier = RunFolder(Path(options.output_dir)).identity() if options.output_dir else {}
        return int(earlier.get("options", {}).get("seed", secrets.randbits(32)))

    settings = settings.with_defaults({"seed": ranks.on_main(draw)}, "--random_seed")
    say(f"Seed       {settings.options.seed}")
    return settings


@contextlib.contextmanager
def claimed_folder(folder: RunFolder, options: RunConfig, ranks: Ranks) -> Iterator[RunFolder]:
    """For --fast_dev_run, a folder beside the real one that is removed afterwards."""
    if options.fast_dev_run:
        name = f".fast-dev-run-{ranks.on_main(secrets.token_hex)[:8]}"
        folder = replace(folder, given=folder.path.resolve().with_name(name))
    try:
        with folder.claimed(ranks) as claimed:
            yield claimed
    finally:
        if options.fast_dev_run and ranks.is_main:
            remove(folder.path)


def check_may_run(job: Job) -> None:
    job.ranks.on_main(lambda: check_trackers(job.plan.options))
    if checkpoint := job.start.checkpoint:
        options = job.plan.options
        for change in check_resumable(checkpoint.run, job.identity, options, checkpoint.folder):
            notice(change)
    job.ranks.on_main(lambda: job.folder.check_not_anothers(job.identity, job.start))


def run(job: Job, build_workload: Callable[[Progress], Workload]) -> TrainResult:
    folder, ranks, position = job.folder, job.ranks, job.start.position
    if job.plan.options.fast_dev_run:
        job = replace(job, plan=replace(job.plan, total_steps=position.step + 1))
    ranks.on_main(lambda: prepare_upload(job.plan.options))
    final_step = ranks.on_main(folder.final_step)
    progress = Progress(job.plan.total_steps, position.step, float(position.epoch))
    best = build_best(job)
    has_steps_left = progress.step < progress.total_steps and not (best and best.is_out_of_patience)
    damaged = ranks.on_main(folder.damage_to_model)
    if final_step and not job.start.checkpoint:  # its checkpoints have been deleted
        progress.step, has_steps_left = final_step, False
        if damaged:
            raise model_is_lost(folder.shown, damaged)
    if final_step == progress.step and not (has_steps_left or job.start.displaced or damaged):
        ranks.on_main(lambda: tell_of_altered_logs(folder.path, folder.record()))
        say(
            f"This run finished at step {progress.step}; there is nothing to do unless max_steps "
            f"or num_train_epochs is raised. Its model is in {folder.shown}."
        )
        ranks.on_main(lambda: upload(job.plan.options, folder))
        return _result(job, progress, best)

    with _logged(job):
        announce(job)
        divergence, loop = build_divergence(job), None
        if has_steps_left:
            work = build_workload(progress)
            announce_models(job, work)
            loop = build_loop(job, work, best, progress, divergence)
        ranks.on_main(lambda: folder.set_aside_model(damaged))
        ranks.on_main(lambda: folder.clear_the_way(job.start, best.step if best else None))
        ranks.on_main(lambda: folder.describe(job.plan, job.identity, job.max_length))
        began = time.monotonic()
        if loop:
            with capture.redirected():  # again, for the libraries that building has imported
                loop.run(progress)
        if progress.interruption:
            say(
                f"Stopped by {progress.interruption} at step {progress.step} of "
                f"{progress.total_steps}, and saved. Run the same command to go on."
            )
        else:
            ranks.on_main(lambda: _finish(job, progress.step, best))
            ranks.on_main(lambda: upload(job.plan.options, folder))
        result = _result(job, progress, best)
        sum_up(job, progress, result.metrics, best, divergence, time.monotonic() - began)
    return result


@contextlib.contextmanager
def _logged(job: Job) -> Iterator[None]:
    """Each rank's messages, library chatter and last error go to a file of its own."""
    path = log_path(job)
    is_first_start = job.ranks.on_main(lambda: not path.parent.exists())
    try:
        with log_file.kept_in(path), capture.redirected():
            job.ranks.gather(None)  # every file is there before any can be removed
            try:
                yield
            except UserError as error:
                log_file.write(f"error: {error}")
                raise
            except BaseException:
                log_file.write(traceback.format_exc())
                raise
    except UserError:
        is_ours = job.ranks.is_main and job.folder.store.is_claimed
        if is_ours and is_first_start and not job.folder.record():
            remove(path.parent)  # a refused run leaves nothing
        raise


def _finish(job: Job, step: int, best: Best | None) -> None:
    store, resumed = job.folder.store, job.start.checkpoint
    source = resumed.folder if resumed and resumed.step == step else store.path(step)
    if job.plan.options.load_best_model_at_end and best and best.step:
        if best.step in store.steps():
            source = store.path(best.step)
        else:
            notice(
                f"the best checkpoint, of step {best.step}, is not in {store.folder}; exporting "
                "the last"
            )
    store.check_claim()
    files = write_model(open_verified(source), store.folder, check_folder=store.check_claim)
    job.folder.mark_finished(step, files)
    kept = (
        "Nothing is kept"
        if job.plan.options.fast_dev_run
        else f"The model of {source.name} is in {job.folder.shown}"
    )
    say(f"Finished at step {step}. {kept}.")


def _result(job: Job, progress: Progress, best: Best | None) -> TrainResult:
    def last_values() -> dict[str, float]:
        return {
            name: value
            for line in read_log(job.folder.path / METRICS)
            for name, value in line.items()
        }

    metrics, epochs = job.ranks.on_main(
        lambda: (last_values(), read_epochs(job.folder.path / EPOCHS))
    )
    history = [(step, value) for step, value in best.history] if best else []
    return TrainResult(
        job.folder.shown, progress.step, metrics, progress.interruption, epochs, history
    )
