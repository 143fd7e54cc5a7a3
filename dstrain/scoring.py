"""`dstrain.evaluate` and `dstrain.predict`: a model run over a data set, without training."""

import gc
import os
from functools import partial
from pathlib import Path
from typing import Any

from dstrain.build.engines import build_backend
from dstrain.build.tasks import Mounted, announce_task, score_by_another
from dstrain.config.commands import options_for
from dstrain.config.options import RunConfig
from dstrain.data.cache import CachedExamples
from dstrain.data.corpus import check_options_apply, evaluation_sources, tokenised, training_sources
from dstrain.data.feed import EvaluationFeed, StepMaker, in_groups
from dstrain.data.order import Joined
from dstrain.data.predictions import PredictionFile
from dstrain.data.sources import Source
from dstrain.distributed.failure import failing_as_one
from dstrain.distributed.ranks import Ranks, join_as_asked
from dstrain.evaluation import Evaluation
from dstrain.inputs import open_to_score, plan_to_score
from dstrain.messages import notice
from dstrain.models.blueprint import Blueprint
from dstrain.protocols import Progress
from dstrain.runs.folder import RunFolder
from dstrain.tasks.references import References


def evaluate(config: RunConfig | None = None, /, **options: Any) -> dict[str, float]:
    """Score `model_name_or_path` on `eval_dataset`, and return the `eval_*` metrics.

    Takes the options of `train`. Under a launcher, call it on every rank.
    """
    given = (config or RunConfig()).with_options(options)
    ranks = join_as_asked(given)
    with failing_as_one(ranks):
        return _evaluate(options_for("eval", given), ranks)


def _evaluate(asked: RunConfig, ranks: Ranks) -> dict[str, float]:
    def open_all() -> tuple[Blueprint, dict[str, CachedExamples]]:
        blueprint, encoder = open_to_score(asked, is_predicting=False)
        sources = evaluation_sources(encoder)
        check_options_apply(asked, [], list(sources.values()))
        return blueprint, {name: tokenised(source, encoder) for name, source in sources.items()}

    blueprint, tests = ranks.one_first(open_all)
    longest = max(rows.summary.longest for rows in tests.values())
    plan = plan_to_score(blueprint, longest, ranks)
    mount = partial(Mounted.to_infer, backend=build_backend(plan, ranks), plan=plan, ranks=ranks)
    references, pairs = (
        References(),
        in_groups(Joined(list(tests.values())), plan.batch.global_size),
    )
    is_dpo = blueprint.options.task == "dpo"
    if is_dpo and (other := _reference_of(blueprint)):
        references.complete(pairs, score_by_another(other, blueprint, mount, ranks, longest))
        gc.collect()

    mounted = mount(blueprint)
    task = mounted.task(references)
    announce_task(task, blueprint)
    dealer = mounted.dealer(task, longest)
    if is_dpo:
        references.complete(pairs, mounted.scorer(task, dealer))
    make_step = StepMaker(task, dealer, ranks.rank)
    feeds = {name: EvaluationFeed(rows, make_step) for name, rows in tests.items()}
    return Evaluation(task, mounted.engine, feeds, ranks)(Progress(total_steps=0))


def predict(
    config: RunConfig | None = None, /, *, output: str | os.PathLike[str], **options: Any
) -> Path:
    """Write each row of `dataset` to `output` as a JSON line, in order, with its `prediction`.

    A language model generates; a classifier gives a class and its `score`. Takes the options of
    `train`. Under a launcher, call it on every rank.
    """
    given, file = (config or RunConfig()).with_options(options), Path(output)
    ranks = join_as_asked(given)
    with failing_as_one(ranks):
        return _predict(options_for("predict", given), file, ranks)


def _predict(asked: RunConfig, file: Path, ranks: Ranks) -> Path:
    def open_all() -> tuple[Blueprint, list[Source], list[CachedExamples]]:
        blueprint, encoder = open_to_score(asked, is_predicting=True)
        sources = training_sources(encoder)
        check_options_apply(asked, sources, [])
        return blueprint, sources, [tokenised(source, encoder) for source in sources]

    blueprint, sources, parts = ranks.one_first(open_all)
    longest = max(part.summary.longest for part in parts)
    plan = plan_to_score(blueprint, longest, ranks)
    with PredictionFile(file, sources, ranks) as lines:
        mounted = Mounted.to_infer(blueprint, build_backend(plan, ranks), plan, ranks)
        dealer, work = mounted.dealer(None, longest), mounted.predictor()
        for group in in_groups(Joined(parts), dealer.group_size):
            lines.add(dealer.map(work, group, ranks))
    return file


def _reference_of(blueprint: Blueprint) -> dict[str, Any] | None:
    """The options that name it: by default, those of the run that made this model."""
    source, asked = blueprint.source, blueprint.options.ref_model
    trained = RunFolder(Path(source.name)).record().get("options", {})
    kept = ("added_tokens", "chat_template_path", "tokenizer_name_or_path", "seed")
    changes = {name: trained[name] for name in kept if trained.get("task") == "dpo"}
    if name := asked or trained.get("ref_model"):
        return changes | {"model_name_or_path": name}
    if changes and not trained["load_weights_from"]:
        return changes | {name: trained[name] for name in ("model_name_or_path", "model_revision")}
    if source.adapter:
        return {"model_name_or_path": source.base, "model_revision": source.commit}
    notice("the model is its own reference, so every reward is 0; name one with --ref_model")
    return None
