"""Kahneman-Tversky optimisation (Ethayarajh et al. 2024), from replies labelled good or bad."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dstrain.config.options import RunConfig
from dstrain.core.protocols import CollatingTask, Metrics, ModelMap, Sums
from dstrain.core.tensors import to_device
from dstrain.data.encoders.judged import JudgedEncoder
from dstrain.data.examples import IGNORED, Example, Judged
from dstrain.models.model_spec import ModelSpec
from dstrain.models.paths import ForwardPath, TokenBatch
from dstrain.models.plain import PlainModel
from dstrain.models.router_loss import router_loss_weight
from dstrain.models.tasks.preferences import PAIR_METRICS, PreferenceSpec, by_answer
from dstrain.models.tasks.references import References
from dstrain.models.tasks.task_spec import TaskContext, register_task


def mismatched(step: Sequence[Example], max_length: int) -> list[Example]:
    """Give each prompt the reply of the nearest earlier example that has another prompt."""
    starts = [int(np.argmax(one.labels != IGNORED)) for one in step]
    prompts = [one.input_ids[:start].tobytes() for one, start in zip(step, starts, strict=True)]
    donor = next((at for at in reversed(range(len(step))) if prompts[at] != prompts[0]), -1)
    examples = []
    for index, own in enumerate(step):
        donor = index - 1 if index and prompts[index - 1] != prompts[index] else donor
        parts = own[: starts[index]].to_arrays(), step[donor][starts[donor] :].to_arrays()
        arrays = map(np.concatenate, zip(*parts, strict=True))
        examples.append(Example(*arrays, images=own.images)[:max_length])
    return examples


@dataclass(frozen=True)
class JudgedBatch:
    tokens: TokenBatch
    facts: Tensor  # [3, examples]: the reference's log-probability, the baseline, and the label


@dataclass(frozen=True)
class KTO(CollatingTask):
    path: ForwardPath
    device: torch.device
    options: RunConfig
    references: References
    max_length: int
    router_loss_weight: float

    def stage(self, run: ModelMap, examples: list[Judged]) -> list[Judged]:
        """Estimate the KL divergence from the reference over the whole step."""
        others = mismatched(examples, self.max_length)
        ratios = np.array(run(self.log_probabilities, others)) - self.references.of(others)
        baseline = max(0.0, float(ratios.mean()))
        return [replace(one, baseline=baseline) for one in examples]

    def denominators(self, examples: Sequence[Judged]) -> dict[str, float]:
        return {"examples": len(examples)}

    def collate(self, examples: Sequence[Judged]) -> JudgedBatch:
        own = np.reshape([(one.baseline, one.is_desirable) for one in examples], (-1, 2))
        facts = [self.references.of(examples).ravel(), *own.T]
        tokens = self.path.collate(examples, self.device)
        return JudgedBatch(tokens, to_device(np.stack(facts), self.device))

    def sums(self, model: torch.nn.Module, batch: JudgedBatch) -> Sums:
        options, (references, baselines, is_good) = self.options, batch.facts
        has_aux = bool(self.router_loss_weight) and model.training
        each, _, aux_losses = self.path.losses(model, batch.tokens, router_loss=has_aux)
        log_probs = by_answer(-each, batch.tokens)[: len(references)]
        rewards = options.beta * (log_probs - references)
        gains = (rewards - options.beta * baselines) * (2 * is_good - 1)
        weights = is_good * options.desirable_weight + (1 - is_good) * options.undesirable_weight
        losses = weights * torch.sigmoid(-gains)
        if aux_losses is not None:
            losses = losses + self.router_loss_weight * aux_losses[: len(references)]
        metrics = {
            f"{name}/{side}": torch.stack([(values.detach() * mask).sum(), mask.sum()])
            for name, values in (("rewards", rewards), ("logps", log_probs))
            for side, mask in (("chosen", is_good), ("rejected", 1 - is_good))
        }
        if model.training:
            metrics["kl"] = torch.stack([baselines.sum(), torch.ones_like(baselines).sum()])
        return Sums({"examples": losses.sum().float()}, metrics)

    def compute_metrics(self, metrics: Mapping[str, Sequence[float]]) -> Metrics:
        means = dict(super().compute_metrics(metrics))
        if means.keys() >= {"rewards/chosen", "rewards/rejected"}:
            means["rewards/margins"] = means["rewards/chosen"] - means["rewards/rejected"]
        return means

    def log_probabilities(self, model: Any, examples: Sequence[Example]) -> list[list[float]]:
        tokens = self.path.collate(examples, self.device)
        sums = by_answer(-self.path.losses(model, tokens).cross_entropy, tokens)
        return sums[: len(examples), None].tolist()


@register_task
class KTOSpec(PreferenceSpec):
    name, tags, encoder = "kto", ("kto",), JudgedEncoder
    implied_by = ("desirable_weight", "undesirable_weight")
    options = (*PreferenceSpec.options, *implied_by, "ref_model")
    uses_reference = True

    def needing_references(self, spec: ModelSpec, step: Sequence[Any]) -> Sequence[Any]:
        return [*step, *mismatched(step, _max_length(spec))]

    def metrics(self, spec: ModelSpec) -> Sequence[str]:
        return [name for name in PAIR_METRICS if name != "rewards/accuracies"]

    def build(self, context: TaskContext) -> CollatingTask:
        assert context.path is not None
        spec, weight = context.spec, router_loss_weight(context.model, context.spec)
        known, length = context.references, _max_length(spec)
        return KTO(context.path, context.device, spec.options, known, length, weight)

    def plain_share(self, plain: PlainModel, example: Any, step: Sequence[Any]) -> Tensor:
        options, others = plain.spec.options, mismatched(step, _max_length(plain.spec))
        with torch.no_grad():
            own = sum(-float(plain.next_token_losses(one)[0].double().sum()) for one in others)
        kl = max(0.0, (own - sum(plain.references[id(one)][1] for one in step)) / len(step))
        losses, router_loss = plain.next_token_losses(example)
        ratio = -losses.double().sum() - plain.references[id(example)][0]
        if example.is_desirable:
            loss = options.desirable_weight * (1 - torch.sigmoid(options.beta * (ratio - kl)))
        else:
            loss = options.undesirable_weight * (1 - torch.sigmoid(options.beta * (kl - ratio)))
        return (loss + router_loss) / len(step)


def _max_length(spec: ModelSpec) -> int:
    return spec.source.max_length(spec.options.max_length)
