"""A reward model: a classifier with one output, trained on pairs by the Bradley-Terry loss."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError
from dstrain.core.protocols import CollatingTask, Sums
from dstrain.core.tensors import to_device
from dstrain.data.classes import REGRESSION
from dstrain.data.corpus import Corpus
from dstrain.data.encoders.base import Encoder
from dstrain.data.encoders.ranked import RankedEncoder
from dstrain.data.examples import Example, Labelled, Ranked
from dstrain.models.model_spec import ModelSpec
from dstrain.models.paths import ForwardPath
from dstrain.models.plain import PlainModel
from dstrain.models.source import ModelSource
from dstrain.models.tasks.classification import (
    ClassificationSpec,
    LabelledBatch,
    Regression,
    logits_of,
)
from dstrain.models.tasks.preferences import with_count
from dstrain.models.tasks.task_spec import TaskContext, TaskSpec, TraceSample, register_task

METRICS = ("accuracy", "margin", "mean_reward")


@dataclass(frozen=True)
class BradleyTerry(CollatingTask):
    scorer: Regression
    centring: float

    def denominators(self, pairs: Sequence[Ranked]) -> dict[str, float]:
        return {"pairs": len(pairs)}

    def collate(self, pairs: Sequence[Ranked]) -> LabelledBatch:
        inputs = self.scorer.inputs(_texts(pairs))
        margins = to_device([pair.margin for pair in pairs], self.scorer.device, torch.float32)
        return LabelledBatch(inputs, margins)

    def sums(self, model: Any, batch: LabelledBatch) -> Sums:
        count = len(batch.targets)
        chosen, rejected = logits_of(model, batch.inputs)[: 2 * count].view(count, 2).T
        gaps, both = chosen - rejected, chosen + rejected
        losses = -F.logsigmoid(gaps - batch.targets) + self.centring * both.square()
        metrics = dict(zip(METRICS, map(with_count, (gaps > 0, gaps, both / 2)), strict=True))
        return Sums({"pairs": losses.sum()}, metrics)

    def predict(self, model: Any, examples: Sequence[Example], top_k: None = None) -> list[Any]:
        return self.scorer.predict(model, _texts(examples))


def _texts(items: Sequence[Any]) -> list[Labelled]:
    return [Labelled(one.input_ids, one.input_ids[:0]) for item in items for one in item.sequences]


@register_task
class RewardSpec(ClassificationSpec):
    name, tags, encoder = "reward", ("reward-trainer",), RankedEncoder
    implied_by = ("center_rewards_coefficient",)
    options = (*implied_by, "fused_kernels")
    # As in TRL, a long pair is dropped: a reply that is cut off may no longer be the better one.
    defaults: ClassVar[dict[str, Any]] = {
        "learning_rate": 1e-4,
        "disable_dropout": True,
        "truncation_mode": "drop",
    }

    def recognises_model(self, source: ModelSource) -> bool:
        return source.classes == REGRESSION

    def recognises_row(self, fields: Any, options: RunConfig, is_encoder: bool) -> bool:
        return False

    def is_default_for(self, is_encoder: bool) -> bool:
        return False

    def make_encoder(self, source: ModelSource, options: RunConfig, **own: Any) -> Encoder:
        return TaskSpec.make_encoder(self, source, options, classes=REGRESSION)

    def check_model(self, spec: ModelSpec, is_trained: bool) -> None:
        super().check_model(spec, is_trained)
        if is_trained and spec.source.classes != REGRESSION:
            raise UserError(f"{spec.source.name} has several classes\nName a reward model.")

    def metrics(self, spec: ModelSpec) -> Sequence[str]:
        return METRICS

    def describe(self, spec: ModelSpec) -> str:
        return self.name

    def build(self, context: TaskContext) -> CollatingTask:
        ids = np.array(context.spec.source.tokenizer("a")["input_ids"])
        dummy = Labelled(ids, ids[:0])
        scorer = Regression(REGRESSION, context.model, context.path, dummy, context.device)
        return BradleyTerry(scorer, context.spec.options.center_rewards_coefficient)

    def flop_counter(self, spec: ModelSpec, model: Any) -> Callable[[Sequence[Any]], float]:
        count = super().flop_counter(spec, model)
        return lambda pairs: count(_texts(pairs))

    def trace_sample(
        self, corpus: Corpus, path: ForwardPath | None, tokens: Callable[[int], Any]
    ) -> TraceSample:
        return super().trace_sample(corpus, path, lambda count: tokens(count // 2))

    def plain_losses(self, plain: PlainModel, example: Any) -> Tensor:
        """Return a text's score, which stands in for a loss where two models are compared."""
        score: Tensor = plain.forward(input_ids=plain.row(example.input_ids)).logits[0].float()
        return score

    def plain_share(self, plain: PlainModel, example: Any, step: Sequence[Any]) -> Tensor:
        chosen, rejected = (self.plain_losses(plain, one)[0] for one in example.sequences)
        penalty = plain.spec.options.center_rewards_coefficient * (chosen + rejected) ** 2
        return (F.softplus(example.margin + rejected - chosen) + penalty) / len(step)
