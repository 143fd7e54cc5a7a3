"""`dstrain.train`: a run from its options to its exported model."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrain import demo
from dstrain.build.finetuning import build_finetuning
from dstrain.build.job import Job
from dstrain.build.loop import build_best, build_loop
from dstrain.build.tasks import metric_names
from dstrain.callbacks.best import Best
from dstrain.callbacks.metrics_file import read_metrics
from dstrain.checkpoint.export import open_verified, write_model
from dstrain.config.options import RunConfig
from dstrain.distributed.environment import find_launcher
from dstrain.distributed.ranks import Ranks, join
from dstrain.errors import UserError
from dstrain.inputs import Inputs, open_inputs, settle_options, this_machine
from dstrain.messages import notice, say
from dstrain.planning.settings import Settings
from dstrain.protocols import Progress
from dstrain.runs.folder import METRICS, RunFolder
from dstrain.runs.identity import check_resumable, identify
from dstrain.runs.resume import find_start


@dataclass(frozen=True)
class TrainResult:
    """How a run ended. It is the same on every rank."""

    output_dir: Path
    step: int
    metrics: dict[str, float]
    """The last value logged of each metric."""
    interruption: str | None
    """What made the run save and leave before its end; None if it finished."""


def train(config: RunConfig | None = None, /, **options: Any) -> TrainResult:
    """Fine-tune a Hugging Face model, or go on with the run that `output_dir` holds.

    Takes a RunConfig, options by name, or both. Under a launcher, call it on every rank. With
    neither a model nor data it runs the demo. A mistake in the input raises UserError.
    """
    began = time.monotonic()
    find_launcher()
    ranks = join()
    machine = this_machine(ranks.size, ranks.seat.local_size)
    with ranks.together():
        settings = settle_options((config or RunConfig()).with_options(options), machine)
    is_demo = settings.options.model_name_or_path is None
    if is_demo:
        settings = _with_demo(settings, ranks)
    inputs = ranks.one_first(lambda: open_inputs(settings, machine))
    folder = RunFolder(Path(str(inputs.settings.options.output_dir)))
    with folder.claimed(ranks):
        result = _run(_prepare(inputs, folder, ranks, began), inputs)
    if is_demo and not result.interruption:
        ranks.on_main(lambda: demo.show_replies(inputs.blueprint.source.name, folder.path))
    return result


def _with_demo(settings: Settings, ranks: Ranks) -> Settings:
    is_model_at_hand = all(ranks.gather(ranks.one_first(demo.is_model_at_hand)))
    return ranks.one_first(lambda: demo.fill_in(settings, is_model_at_hand))


def _prepare(inputs: Inputs, folder: RunFolder, ranks: Ranks, began: float) -> Job:
    options = inputs.settings.options
    start = find_start(folder.shelf, options.resume_from_checkpoint, ranks)
    with ranks.together():
        plan = inputs.plan(start.position, start.batch_size)
    source, classes, corpus = inputs.blueprint.source, inputs.blueprint.classes, inputs.corpus
    weight_files = ranks.one_first(source.fetch_weights)
    model_fingerprint = ranks.on_main(lambda: source.fingerprint(weight_files))
    identity = identify(
        plan, model_fingerprint, corpus.fingerprint, classes.names if classes else ()
    )
    if len(set(ranks.gather(corpus.fingerprint))) > 1:
        raise UserError(
            "the data differs from one machine to another\nGive them all the same files."
        )
    if checkpoint := start.checkpoint:
        for change in check_resumable(checkpoint.run, identity, options, checkpoint.folder):
            notice(change)
    ranks.on_main(lambda: folder.check_not_anothers(identity, start))
    deadline = began + options.max_time if options.max_time else None
    names = metric_names(inputs.blueprint)
    metrics = [f"{prefix}_{name}" for prefix in corpus.evaluation for name in names]
    return Job(
        plan, identity, folder, start, ranks, deadline, metrics, corpus.evaluation_fingerprint
    )


def _run(job: Job, inputs: Inputs) -> TrainResult:
    folder, ranks = job.folder, job.ranks
    final_step = ranks.on_main(folder.final_step)
    progress = Progress(job.plan.total_steps, job.start.position.step)
    best = build_best(job)
    has_steps_left = progress.step < progress.total_steps and not (best and best.is_out_of_patience)
    if final_step and not job.start.checkpoint:  # its checkpoints have been deleted
        progress.step, has_steps_left = final_step, False
    if final_step == progress.step and not has_steps_left and not job.start.displaced:
        say(
            f"This run finished at step {progress.step}; there is nothing to do. Its model is in "
            f"{folder.path}."
        )
        return _result(job, progress)

    _announce(job, inputs.blueprint.source.name)
    loop = build_loop(job, build_finetuning(job, inputs), best) if has_steps_left else None
    ranks.on_main(lambda: folder.clear_the_way(job.start, best.step if best else None))
    ranks.on_main(lambda: folder.describe(job.plan, job.identity, inputs.corpus.encoder.max_length))
    if loop:
        loop.run(progress)
    if progress.interruption:
        say(
            f"Stopped by {progress.interruption} at step {progress.step} of "
            f"{progress.total_steps}, and saved. Run the same command to go on."
        )
    else:
        ranks.on_main(lambda: _finish(job, progress.step, best))
    return _result(job, progress)


def _announce(job: Job, model: str) -> None:
    plan = job.plan
    say(f"Run        {plan.options.run_name or job.folder.path}: {model}")
    say(
        f"Layout     {plan.layout}, {job.ranks.size} rank(s) on {job.ranks.device.type}, "
        f"{plan.precision}"
    )
    say(f"Batch      {plan.batch}; {plan.total_steps} steps")
    if checkpoint := job.start.checkpoint:
        say(f"Resuming   from {checkpoint.folder}, at step {checkpoint.step}")


def _finish(job: Job, step: int, best: Best | None) -> None:
    shelf, resumed = job.folder.shelf, job.start.checkpoint
    source = resumed.folder if resumed and resumed.step == step else shelf.path(step)
    if job.plan.options.load_best_model_at_end and best and best.step:
        if best.step in shelf.steps():
            source = shelf.path(best.step)
        else:
            notice(
                f"the best checkpoint, of step {best.step}, is not in {shelf.folder}; exporting "
                "the last"
            )
    write_model(open_verified(source), job.folder.path)
    job.folder.mark_finished(step)
    say(f"Finished at step {step}. The model of {source.name} is in {job.folder.path}.")


def _result(job: Job, progress: Progress) -> TrainResult:
    def last_values() -> dict[str, float]:
        return {
            name: value
            for line in read_metrics(job.folder.path / METRICS)
            for name, value in line.items()
        }

    return TrainResult(
        job.folder.path, progress.step, job.ranks.on_main(last_values), progress.interruption
    )
