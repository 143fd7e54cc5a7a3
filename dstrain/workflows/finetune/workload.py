"""The workload of a Hugging Face model."""

import gc
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from dstrain.checkpoint.adapter import plain_name
from dstrain.checkpoint.hub_weights import pin
from dstrain.core.files import fingerprint
from dstrain.core.protocols import MODEL, Entry
from dstrain.core.run_files import REFERENCES
from dstrain.data.loader import EvaluationLoader, StepCollator, TrainingLoader, in_groups
from dstrain.data.order import Examples, Subset
from dstrain.engines.base import BaseEngine
from dstrain.engines.optim.schedules import make_schedule
from dstrain.loop.evaluation import Evaluation
from dstrain.models.layers import checkpoint_activations
from dstrain.models.loading import Loaded, ModelLoader
from dstrain.models.tasks.references import References
from dstrain.workflows.backends import (
    announce_optimizer,
    borrowed_weights,
    build_backend,
    build_engine,
)
from dstrain.workflows.build import watched_metric
from dstrain.workflows.finetune.export_files import ready_to_export
from dstrain.workflows.finetune.inputs import Inputs
from dstrain.workflows.finetune.predicting import Predictor, build_samples
from dstrain.workflows.finetune.prepared import (
    PreparedModel,
    announce_task,
    for_evaluation,
    score_by_another,
)
from dstrain.workflows.job import Job, Trainee, Workload


def build_finetuning(job: Job, inputs: Inputs) -> Workload:
    plan, options, ranks = job.plan, job.plan.options, job.ranks
    spec, corpus, checkpoint = inputs.spec, inputs.corpus, job.start.checkpoint
    backend = build_backend(plan, ranks)
    announce_optimizer(backend, plan)
    borrowed = None if checkpoint else borrowed_weights(job)
    references = References()
    if options.ref_model:  # first, so that the two models are never in memory together
        prepare = partial(PreparedModel.to_infer, backend=backend, plan=plan, ranks=ranks)
        longest = max(corpus.shape.longest, corpus.longest_in_evaluation)
        score = score_by_another(
            {"model_name_or_path": options.ref_model}, spec, prepare, ranks, longest
        )
        _complete(references, score, job, inputs)
        del score
        gc.collect()

    loaded = backend.load(ModelLoader(spec, backend.whole))
    engine = build_engine(
        backend, loaded.model, plan, backend.make_optimizer(backend.place(loaded.model))
    )
    if borrowed:
        engine.load_state(borrowed)
    prepared = PreparedModel(spec, loaded.model, engine, plan, ranks)
    predictor = Predictor(prepared) if options.eval_samples else None
    task = prepared.task(references)
    announce_task(task, spec)
    checkpoint_activations(loaded.model, plan.tradeoffs)
    scheduler = prepared.scheduler(task, corpus.shape.longest)
    longest = corpus.longest_in_evaluation or scheduler.longest
    eval_scheduler = for_evaluation(scheduler, longest, options.per_device_eval_batch_size)
    if options.task == "dpo" and not options.ref_model:
        # Before a checkpoint is loaded, the engine has the weights that the run began with.
        roomy = replace(scheduler, longest=max(scheduler.longest, longest))
        _complete(
            references, _from_the_start(prepared.scorer(task, roomy), engine, job), job, inputs
        )
    if checkpoint:
        engine.load_state(_with_plain_names(checkpoint.engine_state()))

    extras: dict[str, object] = {"references": references} if options.task == "dpo" else {}
    if predictor:
        extras["samples"] = build_samples(predictor, eval_scheduler, job, corpus)
    collate_step = StepCollator(task, scheduler, ranks.rank, prepared.flop_counter())
    collate_eval_step = StepCollator(task, eval_scheduler, ranks.rank)
    loader = TrainingLoader(
        corpus.training, collate_step, plan.batch.global_size, plan.total_steps, job.start.position
    )
    eval_loaders = {
        name: EvaluationLoader(rows, collate_eval_step)
        for name, rows in _tests(job, inputs).items()
    }
    frozen = partial(_frozen_weights, engine, loaded, inputs)
    trainee = Trainee(task, engine, frozen, make_schedule(plan, *watched_metric(job)))
    evaluation = Evaluation(task, engine, eval_loaders, ranks, engine.averaged)
    work = Workload({MODEL: trainee}, loader, evaluation, loaded.assets, extras)
    return ready_to_export(work, inputs, ranks)


def _with_plain_names(state: dict[str, Any]) -> dict[str, Any]:
    """Earlier versions left peft's wrapper in the name of an embedding with trainable tokens."""
    parameters = {plain_name(name): one for name, one in state["model"]["parameters"].items()}
    return state | {"model": state["model"] | {"parameters": parameters}}


def _tests(job: Job, inputs: Inputs) -> dict[str, Examples]:
    limit = job.plan.evaluation_limit
    return {
        name: Subset(rows, range(len(rows))[:limit])
        for name, rows in inputs.corpus.evaluation.items()
    }


def _from_the_start(score: Callable[..., Any], engine: BaseEngine, job: Job) -> Callable[..., Any]:
    """A resumed run has no need of --load_weights_from, unless it meets a new pair."""
    is_pending = bool(job.start.checkpoint)

    def loading_first(pairs: Sequence[Any]) -> Any:
        nonlocal is_pending
        if is_pending and (weights := borrowed_weights(job)):
            engine.load_state(weights)
        is_pending = False
        return score(pairs)

    return loading_first


def _complete(references: References, score: Callable[..., Any], job: Job, inputs: Inputs) -> None:
    """Take what is stored, and score the pairs that the rest of the run will meet."""
    plan, ranks, corpus, position = job.plan, job.ranks, inputs.corpus, job.start.position
    options, file = plan.options, job.folder.path / REFERENCES
    starts = (options.ref_model, options.load_weights_from, options.seed, plan.precision)
    origin = fingerprint([job.identity["model_fingerprint"], *starts])
    if job.start.checkpoint:
        references.load_state_dict(
            job.start.checkpoint.state("references") or references.state_dict()
        )
    stored = References()
    stored.read(file, origin)
    if len(set(ranks.gather(len(stored)))) == 1:  # else the ranks would score different pairs
        references.load_state_dict(stored.state_dict())

    draws = corpus.training.draws(position, plan.batch.global_size)
    steps = (draw.examples for draw in itertools.islice(draws, plan.total_steps - position.step))
    tests = (in_groups(rows, plan.batch.global_size) for rows in _tests(job, inputs).values())

    def keep() -> None:
        if ranks.is_main:
            job.folder.store.check_claim()
            references.write(file, origin)

    references.complete(itertools.chain(steps, *tests), score, keep)


def _frozen_weights(engine: BaseEngine, loaded: Loaded, inputs: Inputs) -> Iterator[Entry]:
    source, pinned = inputs.spec.source, {}
    if engine.frozen and source.commit and not inputs.settings.options.load_weights_from:
        names, prefix = engine.frozen.keys() - loaded.new, loaded.model.base_model_prefix
        pinned = pin(source.base, source.commit, source.fetch_weights(), sorted(names), prefix)
        yield ("model", "pinned"), pinned
    if loaded.adapter:
        yield ("model", "adapter"), loaded.adapter
    yield from engine.frozen_state(without=pinned.get("keys", ()))
