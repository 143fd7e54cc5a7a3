"""Knowledge distillation on the rows' own tokens, by a divergence from a teacher's distribution."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Tensor

from dstrain.config.options import RunConfig, options_in
from dstrain.core.errors import UserError
from dstrain.core.protocols import CollatingTask, ModelMap
from dstrain.data.examples import IGNORED, Example
from dstrain.models.model_spec import ModelSpec
from dstrain.models.paths import TokenBatch
from dstrain.models.plain import PlainModel
from dstrain.models.router_loss import router_loss_weight
from dstrain.models.tasks.causal_lm import CausalLM, DecoderSpec
from dstrain.models.tasks.task_spec import TaskContext, register_task
from dstrain.models.teacher import Lesson, Teacher


@dataclass(frozen=True, kw_only=True)
class Distillation(CausalLM):
    teacher: Teacher
    options: RunConfig

    def stage(self, run: ModelMap, examples: list[Example]) -> list[Example]:
        """The teacher runs only as each micro-batch is collated, so that no more is held."""
        return examples

    def collate(self, examples: Sequence[Example]) -> TokenBatch:
        batch, states = super().collate(examples), self.teacher.last_states(examples)
        return replace(
            batch, soft_targets=Lesson(self.teacher, states, batch.targets, self.options)
        )


@register_task
class DistillationSpec(DecoderSpec):
    name, tags, implied_by = "distillation", ("distillation",), tuple(options_in("Distillation"))
    options = (*DecoderSpec.options, *implied_by, "beta")
    defaults: ClassVar[dict[str, Any]] = {"beta": 0.5, "disable_dropout": True}

    def check_model(self, spec: ModelSpec, is_trained: bool) -> None:
        if spec.options.beta > 1:
            raise UserError(
                f"--beta is {spec.options.beta:g}\nGive 0 for the forward KL divergence, 1 for the "
                "reverse one, or a number between them for Jensen-Shannon."
            )

    def teacher_options(self, spec: ModelSpec) -> Mapping[str, Any] | None:
        if not (name := spec.options.teacher_model_name_or_path):
            raise UserError("distillation needs a teacher\nPass --teacher_model_name_or_path.")
        quantised = {"load_in_4bit": True} if spec.options.teacher_load_in_4bit else {}
        return {"model_name_or_path": name, **quantised}

    def build(self, context: TaskContext) -> CollatingTask:
        assert context.path is not None and context.teacher is not None
        options, weight = context.spec.options, router_loss_weight(context.model, context.spec)
        return Distillation(
            context.path, context.device, weight, teacher=context.teacher, options=options
        )

    def plain_share(self, plain: PlainModel, example: Any, step: Sequence[Any]) -> Tensor:
        options, inputs = plain.spec.options, plain.inputs(example)
        is_target = plain.row(example.labels)[0, 1:] != IGNORED
        logits = [run(**inputs).logits[0, :-1][is_target] for run in (plain.forward, plain.teacher)]
        size = min(one.shape[1] for one in logits)
        p, q = (torch.softmax(one[:, :size].double() / options.kd_temperature, 1) for one in logits)
        middle = options.beta * q + (1 - options.beta) * p
        forward, reverse = ((one * (one / middle).log()).sum(1) for one in (q, p))
        ends = {0.0: forward, 1.0: reverse}
        soft = ends.get(options.beta, options.beta * forward + (1 - options.beta) * reverse)
        hard, router_loss = plain.next_token_losses(example)
        losses = (1 - options.kd_ce_alpha) * soft + options.kd_ce_alpha * hard + router_loss
        return losses.sum() / sum(one.num_targets for one in step)
