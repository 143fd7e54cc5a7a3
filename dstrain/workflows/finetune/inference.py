"""`dstrain.evaluate` and `dstrain.predict`: a model run over a data set, without training."""

import contextlib
import gc
import os
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from dstrain.checkpoint.runs.trained import loadable, trained_with
from dstrain.config.options import options_in
from dstrain.config.run_file import Described
from dstrain.core.distributed.failure import propagate_errors
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.logs.messages import notice, one_line, say
from dstrain.core.process import library_call
from dstrain.core.protocols import Progress, Step
from dstrain.data.corpus import check_options_apply, evaluation_sources, tokenised, training_sources
from dstrain.data.encoders.base import Encoder
from dstrain.data.loader import EvaluationLoader, StepCollator, in_groups
from dstrain.data.order import Examples, Joined
from dstrain.data.predictions import PredictionFile
from dstrain.data.sources import Source
from dstrain.loop.callbacks.console import ExampleCounter
from dstrain.loop.evaluation import Evaluation
from dstrain.models.model_spec import ModelSpec
from dstrain.models.tasks.references import References
from dstrain.workflows.build import build_backend
from dstrain.workflows.finetune import reference_pass
from dstrain.workflows.finetune.held_out import HeldOut
from dstrain.workflows.finetune.inputs import open_to_score, plan_to_score
from dstrain.workflows.finetune.predicting import Predictor
from dstrain.workflows.finetune.prepared import PreparedModel
from dstrain.workflows.finetune.scoring_text import RolloutEnvironment
from dstrain.workflows.finetune.selection import Asked, Selection, selected
from dstrain.workflows.finetune.teaching import load_teacher


def evaluate(config: Described = None, /, **options: Any) -> dict[str, float]:
    """Score a Hugging Face model, and return its `eval_*` metrics.

    Given a run, it scores the run's trained model on the run's evaluation rows. Under a launcher,
    call it on every rank.

    Args:
        config: A run, as a RunConfig or the path of its run file or folder; or a model's folder.
        **options: Options of RunConfig, which win over `config`. `model_name_or_path` and
            `eval_dataset` name another model and other rows.

    Example:
        >>> dstrain.evaluate("run.yaml", eval_dataset="test.jsonl")["eval_loss"]
    """
    with _selecting("eval", Asked.of(config, options)) as (selection, ranks):
        return _evaluate(selection, ranks)


def predict(config: Described = None, /, *, output: str | os.PathLike[str], **options: Any) -> Path:
    """Write each row as a JSON line, in order, with the model's `prediction`. Return the path.

    A language model generates; a classifier gives a class and its `score`. Given a run, it takes
    the run's trained model and evaluation rows. Under a launcher, call it on every rank.

    Args:
        config: A run, as a RunConfig or the path of its run file or folder; or a model's folder.
        output: The JSON Lines file to write.
        **options: Options of RunConfig, which win over `config`. `model_name_or_path` and
            `dataset` name another model and other rows.

    Example:
        >>> dstrain.predict("run.yaml", dataset="prompts.jsonl", output="predictions.jsonl")
    """
    with _selecting("predict", Asked.of(config, options)) as (selection, ranks):
        return _predict(selection, Path(output), ranks)


@contextlib.contextmanager
def _selecting(command: str, asked: Asked) -> Iterator[tuple[Selection, Ranks]]:
    with (
        library_call(asked.options) as ranks,
        propagate_errors(ranks),
        selected(command, asked, ranks) as selection,
    ):
        yield selection, ranks


class _Tokenised(NamedTuple):
    examples: Examples
    longest: int
    has_images: bool


def _evaluate(selection: Selection, ranks: Ranks) -> dict[str, float]:
    spec, sets = ranks.one_first(lambda: _open_to_evaluate(selection))
    longest = max(one.longest for one in sets.values())
    plan = plan_to_score(spec, longest, ranks)
    ranks = ranks.on(plan.mesh)
    backend, references = build_backend(plan, ranks), References()
    everything = Joined([one.examples for one in sets.values()])

    def score_references(score: reference_pass.Scorer) -> None:
        with ExampleCounter("Reference", len(everything)) as counter:
            references.complete(_counted(everything, plan.batch.global_size, counter), score)

    where = _reference_of(selection, spec) if spec.task.uses_reference else None
    if where:
        with loadable(where["model_name_or_path"], ranks) as name:
            local = where | {"model_name_or_path": name}
            other = ranks.one_first(lambda: reference_pass.open_reference(local, spec))
            score_references(reference_pass.lazy_scorer(other, backend, plan, ranks, longest))
        gc.collect()

    teacher = None if spec.task.samples else load_teacher(spec, backend, plan, ranks)
    prepared = PreparedModel.for_inference(spec, backend, plan, ranks)
    environment = RolloutEnvironment(prepared, backend) if spec.task.samples else None
    task = prepared.build_task(references, teacher, environment)
    stage = prepared.evaluation_stage(task)
    prepared.announce()
    if spec.task.uses_reference and not where:
        score_references(reference_pass.scorer_of(prepared, task, longest))
    collate_step = StepCollator(task, prepared.scheduler(longest), ranks.mesh.data.rank)
    with ExampleCounter("Evaluating", len(everything)) as counter:
        loaders = {
            name: _counted_steps(EvaluationLoader(one.examples, collate_step, stage), counter)
            for name, one in sets.items()
        }
        return Evaluation(task, prepared.engine, loaders, ranks)(Progress(total_steps=0))


def _open_to_evaluate(selection: Selection) -> tuple[ModelSpec, dict[str, _Tokenised]]:
    """Return the model, and each set of examples by the prefix that training gives its metrics."""
    spec, encoder, held = _open(selection, is_predicting=False)
    options, split, sources = selection.options, selection.split, evaluation_sources(encoder)
    _announce_rows(selection, [], list(sources.values()), held)
    sets = {prefix: _tokenised(source, encoder) for prefix, source in sources.items()}
    if split and held:
        own = held.examples_for(options) if split.has_runs_tokenizer else None
        sets["eval_held_out" if sets else "eval"] = (
            _Tokenised(own, held.longest, any(own[at].images for at in range(len(own))))
            if own
            else _tokenised(held.source_for(options), encoder)
        )
    return replace(spec, reads_images=any(one.has_images for one in sets.values())), sets


def _predict(selection: Selection, file: Path, ranks: Ranks) -> Path:
    def open_all() -> tuple[ModelSpec, list[Source], list[Source], list[_Tokenised]]:
        spec, encoder, held = _open(selection, is_predicting=True)
        named, tests = training_sources(encoder), list(evaluation_sources(encoder).values())
        _announce_rows(selection, named, tests, held)
        sources = [*named, *tests, *([held.source_for(selection.options)] if held else [])]
        data = [*named, *tests, *(held.sources if held else [])]
        parts = [_tokenised(source, encoder) for source in sources]
        spec = replace(spec, reads_images=any(part.has_images for part in parts))
        return spec, sources, data, parts

    spec, sources, data, parts = ranks.one_first(open_all)
    examples, longest = Joined([one.examples for one in parts]), max(one.longest for one in parts)
    plan = plan_to_score(spec, longest, ranks)
    with PredictionFile(file, sources, data, ranks) as lines:
        prepared = PreparedModel.for_inference(spec, build_backend(plan, ranks), plan, ranks)
        scheduler, predictor, done = prepared.scheduler(longest), Predictor(prepared), 0
        if predictor.generator:
            say(f"Decoding   {predictor.generator.describe()}")
        with ExampleCounter("Predicting", len(examples)) as counter:
            size = ranks.mesh.data.size  # In a group, assume that all ranks are as far as this one.
            for group in in_groups(examples, scheduler.group_size):
                lines.add(predictor(group, scheduler, done, lambda n: counter.advance(n * size)))
                counter.reach(done := done + len(group))
    return file


def _open(selection: Selection, is_predicting: bool) -> tuple[ModelSpec, Encoder, HeldOut | None]:
    options, held = selection.options, selection.split.open() if selection.split else None
    if held and not options.task:  # There may be no other rows to infer the task from.
        options = options.with_options({"task": held.encoder.options.task})
    return *open_to_score(options, is_predicting), held


def _announce_rows(
    selection: Selection, named: list[Source], tests: list[Source], held: HeldOut | None
) -> None:
    if not held:
        check_options_apply(selection.for_these_rows, named, tests)
    for name in [source.name for source in named + tests] + ([held.name] if held else []):
        say(f"Rows       {one_line(name)}")


def _tokenised(source: Source, encoder: Encoder) -> _Tokenised:
    examples = tokenised(source, encoder)
    return _Tokenised(examples, examples.summary.longest, bool(examples.summary.counts["images"]))


def _counted(examples: Examples, size: int, counter: ExampleCounter) -> Iterator[list[Any]]:
    for group in in_groups(examples, size):
        yield group
        counter.advance(len(group))


def _counted_steps(loader: EvaluationLoader, counter: ExampleCounter) -> Iterator[Step]:
    counted = 0
    for step in loader:
        yield step
        done = round(step.epoch * len(loader.examples))
        counter.advance(done - counted)
        counted = done


def _reference_of(selection: Selection, spec: ModelSpec) -> dict[str, Any] | None:
    """Return the options that name the reference: by default, the one that training had."""
    source = spec.source
    runs = (trained_with(selection.model), selection.run.options if selection.run else {})
    trained = next((options for options in runs if options.get("task") == spec.task.name), {})
    where = {name: trained.get(name) for name in reference_pass.AS_THE_POLICY} if trained else {}
    where |= {
        name: trained[name]
        for name in (*options_in("Quantisation"), "rope_scaling")
        if trained.get(name)
    }
    names = (spec.options.ref_model, *map(trained.get, ("ref_model", "load_weights_from")))
    if name := next(filter(None, names), None):
        where |= {"model_name_or_path": name}
    elif trained:
        starts = ("model_name_or_path", "model_revision", "from_scratch")
        where |= {name: trained.get(name) for name in starts}
    elif source.adapter:
        where = {"model_name_or_path": source.base, "model_revision": source.commit}
    if where.get("model_name_or_path") in (None, selection.model):
        notice("the model is its own reference, so every reward is 0; name one with --ref_model")
        return None
    say(f"Reference  {one_line(str(where['model_name_or_path']))}")
    return where
