"""`dstrain.train`, from top to bottom: options, inputs, job, workload, and then the loop."""

import time
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from dstrain.checkpoint.adapter import plain_name
from dstrain.checkpoint.hf_trainer.reader import TrainerCheckpoint
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.checkpoint.runs.resume import find_start, open_named
from dstrain.checkpoint.runs.trained import check_weights
from dstrain.config.options import RunConfig
from dstrain.config.planning.facts import Position
from dstrain.config.run_file import Described, as_config
from dstrain.core.distributed.failure import propagate_errors
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.logs import capture
from dstrain.core.logs.messages import say
from dstrain.core.process import library_call
from dstrain.core.protocols import MODEL, Callback, TrainModule, callback_problems
from dstrain.core.run_files import SAMPLES
from dstrain.data.examples import unpacked
from dstrain.data.loader import EvaluationLoader, ReadingGroup, Stage, StepCollator, TrainingLoader
from dstrain.data.order import Sampler, Subset
from dstrain.engines.optim.schedules import make_schedule
from dstrain.loop.callbacks.log_files import Completions
from dstrain.loop.evaluation import Evaluation
from dstrain.models.adapters import LoraTargets
from dstrain.models.converters import Conversion
from dstrain.models.layers import checkpoint_activations
from dstrain.models.loading import ModelLoader
from dstrain.models.rewards import names_of
from dstrain.models.serving import ready_to_serve
from dstrain.models.source_files import describe_source, source_files
from dstrain.workflows import memory_guard
from dstrain.workflows.build import build_backend, build_engine, monitored_metric, start_weights
from dstrain.workflows.finetune import demo, hf_resume
from dstrain.workflows.finetune.frozen_state import frozen_state
from dstrain.workflows.finetune.inputs import Inputs, open_inputs, settle_options
from dstrain.workflows.finetune.predicting import Predictor, build_samples
from dstrain.workflows.finetune.prepared import PreparedModel, for_evaluation
from dstrain.workflows.finetune.reference_pass import TrainingReferences
from dstrain.workflows.finetune.scoring_text import RolloutEnvironment, text_metrics
from dstrain.workflows.finetune.teaching import load_teacher
from dstrain.workflows.job import Job, Subject, Workload
from dstrain.workflows.preflight import machine_of, with_seed
from dstrain.workflows.run import Run, TrainResult, claimed_folder

_LORA_TARGET_OPTIONS = ("lora_target_modules", "lora_target_parameters", "lora_modules_to_save")
_EXAMPLES_FOR_STOP_TOKENS = 64


def train(
    config: Described = None, /, *, callbacks: Sequence[Callback] = (), **options: Any
) -> TrainResult:
    """Fine-tune a Hugging Face model, or resume the run that `output_dir` holds.

    Under a launcher, call it on every rank. With neither a model nor data, it runs the demo.

    Args:
        config: The path of a run file, or a RunConfig.
        callbacks: Instances of `dstrain.Callback`, which observe and steer the run.
        **options: Options of RunConfig, which win over `config`.

    Raises:
        UserError: If the input is wrong. The message names the cause and the fix.

    Example:
        >>> result = dstrain.train("run.yaml", learning_rate=1e-4)
        >>> result.output_dir
    """
    began, asked = time.monotonic(), as_config(config, options)
    if problems := list(callback_problems(callbacks)):
        raise UserError.listing("the callbacks do not fit", problems)
    with library_call(asked) as ranks, capture.redirected():
        inputs = open_run(asked, ranks)
        unclaimed = RunFolder(Path(str(inputs.options.output_dir)))
        with claimed_folder(unclaimed, inputs.options, ranks) as folder, propagate_errors(ranks):
            inputs, job = open_job(inputs, folder, ranks, began, has_callbacks=bool(callbacks))
            with memory_guard.explaining_oom(job), propagate_errors(ranks):
                run = Run(job)
                with run.logged():
                    work = build_workload(job, inputs, callbacks) if run.has_steps_left else None
                    result = run.finish(work)
                del run, work  # The demo needs their memory.
            if asked.model_name_or_path is None and not result.interruption:
                ranks.on_main(lambda: demo.show_replies(inputs.spec.source.name, folder.path))
    return result


def open_run(asked: RunConfig, ranks: Ranks) -> Inputs:
    """Settle the options, and open the model and the data as far as they open without weights."""
    machine = machine_of(ranks)
    with ranks.sync_errors():
        settings = settle_options(asked, machine)
    settings = with_seed(settings, ranks)
    if settings.options.model_name_or_path is None:
        is_model_available = all(ranks.gather(ranks.one_first(demo.is_model_available)))
        settings = ranks.one_first(partial(demo.fill_in, settings, is_model_available))
    return ranks.one_first(partial(open_inputs, settings, machine))


def open_job(
    inputs: Inputs,
    folder: RunFolder,
    ranks: Ranks,
    began: float,
    must_fit: bool = True,
    has_callbacks: bool = False,
) -> tuple[Inputs, Job]:
    """Find where the run starts, and plan it. The inputs come back fitted to that start."""
    asked = inputs.options.resume_from_checkpoint
    start = find_start(folder.store, asked, ranks, folder.cwd, imports=True)
    if isinstance(start.checkpoint, TrainerCheckpoint):
        with ranks.sync_errors():
            inputs = hf_resume.fitted_to(start.checkpoint, inputs)
    else:
        inputs = _with_earlier_lora_targets(inputs, start.checkpoint, ranks)
    describe = partial(_describe, inputs, ranks, has_callbacks)
    job = Job.open(inputs.plan_inputs, describe, folder, start, ranks, began, must_fit)
    job.check_may_run()
    if isinstance(start.checkpoint, TrainerCheckpoint):
        hf_resume.check_goes_on(start.checkpoint, job.plan)
    return inputs, job


def build_workload(
    job: Job, inputs: Inputs, callbacks: Sequence[Callback] = (), unpacked_step: int | None = None
) -> Workload:
    """Load the model, put it on its engine, and give it its task and its data."""
    plan, options, ranks = job.plan, job.plan.options, job.ranks
    spec, corpus, checkpoint = inputs.spec, inputs.corpus, job.start.checkpoint
    backend = build_backend(plan, ranks)
    kernel = backend.optimizer_kernel  # It may have to be compiled, so it comes before the model.
    say(f"Optimizer  {kernel}, {options.lr_scheduler_type} schedule, lr {plan.describe_rate()}")
    weights = None if checkpoint else start_weights(job)
    limit = plan.evaluation_limit
    tests = {
        name: Subset(rows, range(len(rows))[:limit]) for name, rows in corpus.evaluation.items()
    }
    references = TrainingReferences(job, inputs, tests.values())
    references.score_with_ref_model(backend)  # First, so that two models never share the memory.

    teacher = load_teacher(spec, backend, plan, ranks)

    has_adapter = bool(options.use_peft or spec.source.adapter)
    model, conversion = backend.load(
        ModelLoader(spec, backend.placement()), trains_base=not has_adapter
    )
    backend.set_dtypes(model)
    engine = build_engine(backend, model, plan, backend.make_optimizer(backend.place(model)))
    if weights:
        engine.load_state(weights)
    prepared = PreparedModel(spec, model, engine, plan, ranks)
    predictor = Predictor(prepared) if options.eval_samples or options.eval_metrics else None
    environment = RolloutEnvironment(prepared, backend) if spec.task.samples else None
    task = prepared.build_task(references.known, teacher, environment)
    prepared.announce()
    checkpoint_activations(model, plan.tradeoffs)
    references.score_with_start_weights(prepared, task, engine)
    if checkpoint:
        state = _with_plain_names(checkpoint.engine_state())
        engine.load_state(hf_resume.with_buffers(state, model) if checkpoint.is_imported else state)

    scheduler = prepared.scheduler(corpus.shape.longest)
    longest = corpus.longest_in_evaluation or scheduler.longest
    eval_scheduler = for_evaluation(scheduler, longest, options.per_device_eval_batch_size)
    rank = ranks.mesh.data.rank
    collator = StepCollator(task, scheduler, rank, prepared.flop_counter(), unpacked_step)
    loader = _training_loader(job, corpus.training, collator, prepared.stage_of(task))
    eval_collator = StepCollator(task, eval_scheduler, rank)
    stage = prepared.evaluation_stage(task)
    loaders = {name: EvaluationLoader(rows, eval_collator, stage) for name, rows in tests.items()}
    evaluation = Evaluation(task, engine, loaders, ranks, engine.averaged)
    if predictor and options.eval_metrics:
        of_text = text_metrics(inputs, predictor, prepared, eval_scheduler)
        evaluation = replace(evaluation, of_text=of_text)
    extras: dict[str, Any] = {
        "references": references.known if spec.task.uses_reference else None,
        "samples": build_samples(predictor, eval_scheduler, job, corpus)
        if predictor and options.eval_samples
        else None,
        "rollout": task if spec.task.samples else None,
    }
    if environment and ranks.is_main:
        extras["completions"] = Completions(environment.best_and_worst, job.folder.path / SAMPLES)
    with ranks.sync_errors():  # Only rank 0 stores what the export needs of the source model.
        assets, source = _for_the_export(inputs, conversion) if ranks.is_main else ({}, {})
    frozen = partial(frozen_state, engine, conversion, source)
    module = TrainModule(task, engine, make_schedule(plan, *monitored_metric(job)), frozen)
    return Workload({MODEL: module}, loader, evaluation, assets, extras, callbacks)


def _training_loader(
    job: Job, sampler: Sampler, collator: StepCollator, stage: Stage | None
) -> TrainingLoader:
    batch, group = job.plan.batch, None
    if (size := batch.reading_group) < batch.data_size and not stage:  # A stage needs it all.
        group, scheduler = (
            ReadingGroup(job.ranks, size),
            replace(collator.scheduler, data_size=size),
        )
        collator = replace(collator, scheduler=scheduler, rank=collator.rank % size)
    steps, start = job.plan.total_steps, job.start.position
    return TrainingLoader(sampler, collator, batch.global_size, steps, start, group, stage)


def _with_earlier_lora_targets(inputs: Inputs, resumed: Checkpoint | None, ranks: Ranks) -> Inputs:
    """Keep a checkpoint's adapter as it is, whatever the defaults and the data are now."""
    options = inputs.options
    if not options.use_peft or inputs.spec.source.adapter:
        return inputs
    named = options.load_weights_from
    checkpoint = resumed or (open_named(named, ranks) if named else None)
    if not (checkpoint and checkpoint.has_adapter):
        return inputs
    before, now = checkpoint.run["options"], options.as_json()
    if any(before.get(name, []) != now[name] for name in _LORA_TARGET_OPTIONS):
        return inputs  # The run is refused later, with what differs.
    with ranks.sync_errors():
        targets = LoraTargets.of_checkpoint(checkpoint)
    return replace(inputs, spec=replace(inputs.spec, lora_targets=targets))


def _describe(inputs: Inputs, ranks: Ranks, has_callbacks: bool) -> Subject:
    spec, source, corpus = inputs.spec, inputs.spec.source, inputs.corpus
    ranks.on_main(lambda: check_weights(Path(source.name)))
    weight_files = ranks.one_first(source.fetch_weights)
    if len(set(ranks.gather(f"{corpus.fingerprint}{corpus.stream_fingerprint}"))) > 1:
        raise UserError(
            "the data differs from one machine to another\nGive them all the same files."
        )
    fingerprints = {
        "model_fingerprint": ranks.on_main(lambda: source.fingerprint(weight_files)),
        "data_fingerprint": corpus.fingerprint,
        "classes": list(spec.classes.names if spec.classes else ()),
    }
    optional = {"stream_fingerprint": corpus.stream_fingerprint, "tags": list(spec.task.tags)}
    of_text = names_of(inputs.options.eval_metrics)
    names = dict.fromkeys([spec.task.monitored, *spec.task.metrics(spec), *of_text])
    metrics = [f"{prefix}_{name}" for prefix in corpus.evaluation for name in names]
    return Subject(
        source.name,
        fingerprints | {key: value for key, value in optional.items() if value},
        corpus.evaluation_fingerprint,
        corpus.describe(),
        monitored_by_default=next(iter(metrics), "eval_loss"),
        metrics=() if has_callbacks else metrics,  # A callback may add its own.
        max_length=corpus.encoder.max_length,
    )


def _with_plain_names(state: dict[str, Any]) -> dict[str, Any]:
    """The first release left peft's wrapper in the name of an embedding with trainable tokens."""
    parameters = {plain_name(name): one for name, one in state["model"]["parameters"].items()}
    return state | {"model": state["model"] | {"parameters": parameters}}


def _for_the_export(inputs: Inputs, conversion: Conversion) -> tuple[dict[str, bytes], Any]:
    """Return the export's files besides its weights, and a description of the source's weights."""
    spec, draws = inputs.spec, inputs.corpus.training.draws(Position(), _EXAMPLES_FOR_STOP_TOKENS)
    sample = [one.sequences[0] for one in unpacked(next(draws).examples) if one.sequences]
    assets = ready_to_serve(conversion.assets, source_files(spec.source), spec, sample)
    return assets, describe_source(spec)
