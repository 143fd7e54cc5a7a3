"""A model that runs beside the trained one: a distillation's teacher, or GRPO's reference."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError
from dstrain.core.protocols import Inference
from dstrain.core.tensors import take_rows
from dstrain.data.examples import Example
from dstrain.models.head import LogitRule
from dstrain.models.layers import body_of
from dstrain.models.model_spec import ModelSpec
from dstrain.models.paths import ForwardPath
from dstrain.models.source import ModelSource

_AS_THE_STUDENT = ("packing", "trust_remote_code", "fused_kernels")
# A divergence makes many passes over its logits, so a CPU takes only what fits its cache.
_BLOCK_ELEMENTS = {"cpu": 2**18, "cuda": 2**23}
_TINY = torch.finfo(torch.float32).tiny


def teacher_of(student: ModelSpec) -> ModelSpec | None:
    """Open the teacher's config and tokenizer, if the task has a teacher."""
    if not (own := student.task.teacher_options(student)):
        return None
    shared = {key: getattr(student.options, key) for key in _AS_THE_STUDENT}
    options, ours = RunConfig(**shared, **own, task="causal_lm"), student.source.tokenizer
    name = options.model_name_or_path
    try:
        spec = ModelSpec(ModelSource.open(options, ours is None), options)
        spec.check()
    except UserError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(
            f"{name} cannot be the teacher or the reference: {cause}\nName another model."
        ) from None
    if ours is not None and spec.source.tokenizer.get_vocab() != ours.get_vocab():
        raise UserError(
            f"{name} has another vocabulary than {student.source.name}\n"
            "Name a model with the same tokenizer, and add no tokens to it."
        )
    return spec.beside(student)


@dataclass(frozen=True)
class Teacher:
    model: Any
    engine: Inference
    path: ForwardPath
    weight: Tensor  # [vocabulary, hidden], the head's, which every rank has whole
    bias: Tensor | None
    rule: LogitRule

    def log_probs(self, examples: Sequence[Example]) -> Tensor:
        """Return [targets]. Every rank must call this equally often."""
        batch = self.path.collate(examples, self.weight.device)
        return -self.engine.infer(lambda model: self.path.losses(model, batch)).cross_entropy

    def last_states(self, examples: Sequence[Example]) -> Tensor:
        """Return [targets, hidden]. Every rank must call this equally often."""
        batch = self.path.collate(examples, self.weight.device)

        def run(model: Any) -> Tensor:
            return take_rows(body_of(model)(**batch.inputs)[0].flatten(0, 1), batch.predictors)

        return self.engine.infer(run)


@dataclass(frozen=True)
class Lesson:
    """These are soft targets: what the teacher expects at each of a micro-batch's targets."""

    teacher: Teacher
    states: Tensor  # [targets, hidden]
    targets: Tensor  # [targets]
    options: RunConfig

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, states=self.states[rows], targets=self.targets[rows])

    def losses(self, logits: Tensor, rule: LogitRule) -> tuple[Tensor, Tensor]:
        teacher, alpha = self.teacher, self.options.kd_ce_alpha
        theirs = F.linear(self.states.to(teacher.weight.dtype), teacher.weight, teacher.bias)
        size = min(logits.shape[1], theirs.shape[1])  # A family may pad its vocabularies unequally.
        rows = max(1, _BLOCK_ELEMENTS[logits.device.type] // size)
        is_hit, parts = logits.gather(1, self.targets[:, None])[:, 0] >= logits.amax(1), []
        for block, taught, targets in zip(
            logits.split(rows), theirs.split(rows), self.targets[:, None].split(rows), strict=True
        ):
            own, taught = rule(block.float()), teacher.rule(taught.float())
            losses, gradient = _divergence(own[:, :size], taught[:, :size], self.options)
            if size < own.shape[1]:
                gradient = F.pad(gradient, (0, own.shape[1] - size))
            if alpha:
                log_probs = own.log_softmax(1)
                losses = losses.lerp(-log_probs.gather(1, targets)[:, 0], alpha)
                hard = log_probs.exp_().scatter_add_(1, targets, -torch.ones_like(own[:, :1]))
                gradient.lerp_(hard, alpha)
            block.copy_(gradient if rule == LogitRule() else gradient * rule.slope(own))
            parts.append(losses)
        return torch.cat(parts), is_hit


def _divergence(student: Tensor, teacher: Tensor, options: RunConfig) -> tuple[Tensor, Tensor]:
    """Return each row's generalised Jensen-Shannon divergence, and the student's gradient."""
    beta, temperature = options.beta, options.kd_temperature
    if temperature != 1:
        student, teacher = student / temperature, teacher / temperature
    log_p, log_q = student.log_softmax(1), teacher.log_softmax(1)
    p, q = log_p.exp(), log_q.exp()
    if beta == 0:
        return log_q.sub_(log_p).mul_(q).sum(1), p.sub_(q).div_(temperature)
    # Each side is compared with the mixture, whose own gradient cancels out.
    mixture = log_q if beta == 1 else p.lerp(q, beta).clamp_(min=_TINY).log_()
    terms, weight = log_p.sub_(mixture).mul_(p), 1 - beta or 1
    reverse = terms.sum(1)
    gradient = terms.addcmul_(p, -reverse[:, None]).mul_(weight / temperature)
    return weight * reverse + beta * log_q.sub(mixture).mul_(q).sum(1), gradient
