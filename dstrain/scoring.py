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
from dstrain.distributed.ranks import join
from dstrain.evaluation import Evaluation
from dstrain.inputs import open_to_score, plan_to_score
from dstrain.messages import notice
from dstrain.models.blueprint import Blueprint
from dstrain.runs.folder import RunFolder
from dstrain.tasks.references import References


def evaluate(config: RunConfig | None = None, /, **options: Any) -> dict[str, float]:
    """Score `model_name_or_path` on `eval_dataset`, and return the `eval_*` metrics.

    Takes the options of `train`. Under a launcher, call it on every rank.
    """
    ranks = join()
    with ranks.together():
        asked = options_for("eval", (config or RunConfig()).with_options(options))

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
    return Evaluation(task, mounted.engine, feeds, ranks)()


def predict(
    config: RunConfig | None = None, /, *, output: str | os.PathLike[str], **options: Any
) -> Path:
    """Write each row of `dataset` to `output` as a JSON line, in order, with its `prediction`.

    A language model generates; a classifier gives a class and its `score`. Takes the options of
    `train`. Under a launcher, call it on every rank.
    """
    ranks, file = join(), Path(output)
    with ranks.together():
        asked = options_for("predict", (config or RunConfig()).with_options(options))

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


def _reference_of(blueprint: Blueprint) -> str | None:
    source = blueprint.source
    trained = RunFolder(Path(source.name)).record().get("options", {})
    if trained.get("task") == "dpo" and not trained["load_weights_from"]:
        usual = trained["ref_model"] or trained["model_name_or_path"]
    else:
        usual = source.base if source.adapter else None
    if not (name := blueprint.options.ref_model or usual):
        notice("the model is its own reference, so every reward is 0; name one with --ref_model")
    return name
