"""Odds ratio preference optimisation (Hong et al. 2024), which needs no reference model."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.core.protocols import CollatingTask
from dstrain.data.examples import IGNORED, Example, Preference
from dstrain.models.model_spec import ModelSpec
from dstrain.models.plain import PlainModel
from dstrain.models.router_loss import router_loss_weight
from dstrain.models.tasks.preferences import PAIR_METRICS, PreferenceSpec, ReferenceFree
from dstrain.models.tasks.task_spec import TaskContext, register_task

_SUREST = -1e-12  # A log-probability of 0 would have infinite odds.


class ORPO(ReferenceFree):
    @staticmethod
    def as_trained(pair: Preference) -> Preference:
        """As in the paper's code and in TRL, the cross-entropy covers the prompt too."""
        ids, labels = pair.chosen.to_arrays()
        labels = np.where(labels == IGNORED, pair.chosen.trained_throughout().labels, labels)
        return Preference(Example(ids, labels, images=pair.images), pair.rejected)

    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        won, lost = (one - torch.log(-one.clamp(max=_SUREST).expm1()) for one in (chosen, rejected))
        return -self.options.beta * F.logsigmoid(won - lost)


@register_task
class ORPOSpec(PreferenceSpec):
    name, tags = "orpo", ("orpo",)

    def metrics(self, spec: ModelSpec) -> Sequence[str]:
        return (*PAIR_METRICS, "nll_loss")

    def build(self, context: TaskContext) -> CollatingTask:
        assert context.path is not None
        weight = router_loss_weight(context.model, context.spec)
        return ORPO(context.path, context.device, context.spec.options, weight, nll_weight=1.0)

    def flop_counter(self, spec: ModelSpec, model: Any) -> Callable[[Sequence[Any]], float]:
        count = super().flop_counter(spec, model)
        return lambda pairs: count(list(map(ORPO.as_trained, pairs)))

    def plain_share(self, plain: PlainModel, example: Any, step: Sequence[Any]) -> Tensor:
        (won, won_routing), (lost, lost_routing) = map(plain.next_token_losses, example.sequences)
        odds = [torch.logit(torch.exp(-one.double().mean())) for one in (won, lost)]
        preference = -plain.spec.options.beta * F.logsigmoid(odds[0] - odds[1])
        everything = plain.next_token_losses(ORPO.as_trained(example).chosen)[0].sum()
        nll = everything / sum(ORPO.as_trained(one).chosen.num_targets for one in step)
        return nll + (preference + (won_routing + lost_routing) / 2) / len(step)
