"""`dstrain.train`: a run from its options to its exported model."""

import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.checkpoint.runs.identity import identify
from dstrain.checkpoint.runs.resume import find_start, open_named
from dstrain.checkpoint.runs.trained import check_weights
from dstrain.config.options import RunConfig
from dstrain.config.planning.advice import refusal
from dstrain.config.planning.settings import Settings
from dstrain.core.distributed.environment import find_launcher
from dstrain.core.distributed.failure import propagate_errors
from dstrain.core.distributed.ranks import Ranks, join_as_asked
from dstrain.core.errors import UserError
from dstrain.core.logs import capture
from dstrain.core.protocols import Progress
from dstrain.models.adapters import LoraTargets
from dstrain.workflows import memory_guard
from dstrain.workflows.finetune import demo
from dstrain.workflows.finetune.inputs import (
    Inputs,
    machine_of,
    open_inputs,
    plan_for,
    settle_options,
)
from dstrain.workflows.finetune.prepared import metric_names
from dstrain.workflows.finetune.workload import build_finetuning
from dstrain.workflows.job import Job, Workload
from dstrain.workflows.run import TrainResult, check_may_run, claimed_folder, run, with_seed

_LORA_TARGET_OPTIONS = ("lora_target_modules", "lora_target_parameters", "lora_modules_to_save")


@capture.redirected()
def train(config: RunConfig | None = None, /, **options: Any) -> TrainResult:
    """Fine-tune a Hugging Face model, or go on with the run that `output_dir` holds.

    Takes a RunConfig, options by name, or both. Under a launcher, call it on every rank. With
    neither a model nor data it runs the demo. A mistake in the input raises UserError.
    """
    began = time.monotonic()
    find_launcher()
    asked = (config or RunConfig()).with_options(options)
    ranks = join_as_asked(asked)
    inputs = open_run(asked, ranks)
    settled = inputs.settings.options
    unclaimed = RunFolder(Path(str(settled.output_dir)))
    with claimed_folder(unclaimed, settled, ranks) as folder, propagate_errors(ranks):
        inputs, job = prepare(inputs, folder, ranks, began)
        plan_inputs = inputs.plan_inputs(job.start.position, job.start.batch_size)
        with memory_guard.within_memory(job.plan, plan_inputs, ranks), propagate_errors(ranks):
            result = run(job, partial(_build, job, inputs))
        if result.step > job.start.position.step:
            memory_guard.record_peak(job.plan, folder, ranks)
        if asked.model_name_or_path is None and not result.interruption:
            ranks.on_main(lambda: demo.show_replies(inputs.spec.source.name, folder.path))
    return result


def open_run(asked: RunConfig, ranks: Ranks) -> Inputs:
    """The model and the data, or the demo's, as far as they open without weights."""
    machine = machine_of(ranks)
    with ranks.sync_errors():
        settings = settle_options(asked, machine)
    settings = with_seed(settings, ranks)
    if settings.options.model_name_or_path is None:
        settings = _with_demo(settings, ranks)
    return ranks.one_first(lambda: open_inputs(settings, machine))


def _build(job: Job, inputs: Inputs, _: Progress) -> Workload:
    memory_guard.announce(job.plan, job.folder, job.ranks)
    return build_finetuning(job, inputs)


def _with_demo(settings: Settings, ranks: Ranks) -> Settings:
    is_model_at_hand = all(ranks.gather(ranks.one_first(demo.is_model_at_hand)))
    return ranks.one_first(lambda: demo.fill_in(settings, is_model_at_hand))


def prepare(
    inputs: Inputs, folder: RunFolder, ranks: Ranks, began: float, must_fit: bool = True
) -> tuple[Inputs, Job]:
    """Find where the run starts, and plan it. The inputs come back fitted to that start."""
    options = inputs.settings.options
    start = find_start(folder.store, options.resume_from_checkpoint, ranks, folder.cwd)
    inputs = _with_earlier_lora_targets(inputs, start.checkpoint, ranks)
    with ranks.sync_errors():
        plan_inputs = inputs.plan_inputs(start.position, start.batch_size)
        plan = plan_for(plan_inputs)
        has_steps_left = start.position.step < plan.total_steps
        if must_fit and has_steps_left and (error := refusal(plan, plan_inputs)):
            raise error
    memory_guard.suit_allocator(plan, ranks)
    source, classes, corpus = inputs.spec.source, inputs.spec.classes, inputs.corpus
    ranks.on_main(lambda: check_weights(Path(source.name)))
    weight_files = ranks.one_first(source.fetch_weights)
    model_fingerprint = ranks.on_main(lambda: source.fingerprint(weight_files))
    identity = identify(
        plan, model_fingerprint, corpus.fingerprint, classes.names if classes else ()
    )
    if corpus.stream_fingerprint:
        identity["stream_fingerprint"] = corpus.stream_fingerprint
    if len(set(ranks.gather(f"{corpus.fingerprint}{corpus.stream_fingerprint}"))) > 1:
        raise UserError(
            "the data differs from one machine to another\nGive them all the same files."
        )
    deadline = began + options.max_time if options.max_time else None
    names = metric_names(inputs.spec)
    metrics = [f"{prefix}_{name}" for prefix in corpus.evaluation for name in names]
    job = Job(
        model_name=source.name,
        plan=plan,
        identity=identity,
        folder=folder,
        start=start,
        ranks=ranks,
        deadline=deadline,
        metrics=metrics,
        evaluation_fingerprint=corpus.evaluation_fingerprint,
        data_summary=corpus.describe(),
        max_length=corpus.encoder.max_length,
        watched_by_default=next(iter(metrics), "eval_loss"),
    )
    check_may_run(job)
    return inputs, job


def _with_earlier_lora_targets(inputs: Inputs, resumed: Checkpoint | None, ranks: Ranks) -> Inputs:
    """A checkpoint's adapter keeps its parameters, whatever the defaults and the data are now."""
    options = inputs.settings.options
    if not options.use_peft or inputs.spec.source.adapter:
        return inputs
    borrowed = options.load_weights_from
    checkpoint = resumed or (open_named(borrowed, ranks) if borrowed else None)
    if not (checkpoint and checkpoint.has_adapter):
        return inputs
    before, now = checkpoint.run["options"], options.as_json()
    if any(before.get(name, []) != now[name] for name in _LORA_TARGET_OPTIONS):
        return inputs  # and the run is refused later, by what differs
    with ranks.sync_errors():
        targets = LoraTargets.of_checkpoint(checkpoint)
    return replace(inputs, spec=replace(inputs.spec, lora_targets=targets))
