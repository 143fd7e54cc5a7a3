"""Simple preference optimisation (Meng et al. 2024): a reward is a mean log-probability."""

from collections.abc import Sequence
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from dstrain.core.protocols import CollatingTask
from dstrain.models.model_spec import ModelSpec
from dstrain.models.plain import PlainModel
from dstrain.models.router_loss import router_loss_weight
from dstrain.models.tasks.preferences import PAIR_METRICS, PreferenceSpec, ReferenceFree
from dstrain.models.tasks.task_spec import TaskContext, register_task


class SimPO(ReferenceFree):
    def pair_losses(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        options, smoothing = self.options, self.options.label_smoothing
        margin = options.beta * (chosen - rejected) - options.simpo_gamma
        return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)


@register_task
class SimPOSpec(PreferenceSpec):
    name, tags, implied_by = "simpo", ("simpo",), ("simpo_gamma", "cpo_alpha")
    options = (*PreferenceSpec.options, *implied_by, "label_smoothing")

    def metrics(self, spec: ModelSpec) -> Sequence[str]:
        return (*PAIR_METRICS, "nll_loss")

    def build(self, context: TaskContext) -> CollatingTask:
        assert context.path is not None
        options, weight = context.spec.options, router_loss_weight(context.model, context.spec)
        return SimPO(context.path, context.device, options, weight, nll_weight=options.cpo_alpha)

    def plain_share(self, plain: PlainModel, example: Any, step: Sequence[Any]) -> Tensor:
        options = plain.spec.options
        (won, won_routing), (lost, lost_routing) = map(plain.next_token_losses, example.sequences)
        margin = options.beta * (lost.mean() - won.mean()) - options.simpo_gamma
        belief = margin.new_tensor(1 - options.label_smoothing)
        loss = F.binary_cross_entropy_with_logits(margin, belief) + (won_routing + lost_routing) / 2
        nll = won.sum() / sum(one.chosen.num_targets for one in step)
        return loss / len(step) + options.cpo_alpha * nll
