"""Direct preference optimisation (Rafailov et al. 2023), and its IPO and hinge variants."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError
from dstrain.core.protocols import CollatingTask, Sums
from dstrain.core.tensors import to_device
from dstrain.data.encoders.preference import answer_columns
from dstrain.data.examples import Preference
from dstrain.models.model_spec import ModelSpec
from dstrain.models.paths import ForwardPath, TokenBatch
from dstrain.models.plain import PlainModel
from dstrain.models.router_loss import router_loss_weight
from dstrain.models.tasks.preferences import PreferenceSpec, by_answer, pair_metrics
from dstrain.models.tasks.references import References
from dstrain.models.tasks.task_spec import TaskContext, register_task


@dataclass(frozen=True)
class PairBatch:
    tokens: TokenBatch  # It has each pair's chosen answer, then its rejected one.
    references: Tensor  # [pairs, 2], the reference model's log-probabilities


@dataclass(frozen=True)
class DPO(CollatingTask):
    path: ForwardPath
    device: torch.device
    options: RunConfig
    references: References
    router_loss_weight: float = 0.0

    def denominators(self, pairs: Sequence[Preference]) -> dict[str, float]:
        return {"pairs": len(pairs), "chosen": sum(pair.chosen.num_targets for pair in pairs)}

    def collate(self, pairs: Sequence[Preference]) -> PairBatch:
        references = to_device(self.references.of(pairs), self.device)
        return PairBatch(self._tokens(pairs), references)

    def sums(self, model: torch.nn.Module, batch: PairBatch) -> Sums:
        count, has_aux = len(batch.references), bool(self.router_loss_weight) and model.training
        each, _, aux_losses = self.path.losses(model, batch.tokens, router_loss=has_aux)
        # A dummy batch has one answer and no pair, so the slice keeps only the autograd graph.
        log_probs = by_answer(-each, batch.tokens)[: 2 * count].view(count, 2)
        ratios = log_probs - batch.references  # [pairs, 2]
        lengths = batch.tokens.counts[: 2 * count].view(count, 2)

        weights = self.options.loss_weights or [1.0] * len(self.options.loss_type)
        terms = dict(zip(self.options.loss_type, weights, strict=True))
        losses = {"chosen": -terms.pop("sft", 0.0) * log_probs[:, 0].sum()}
        per_pair = [weight * self._loss(kind, ratios, lengths) for kind, weight in terms.items()]
        if aux_losses is not None:
            per_pair.append(self.router_loss_weight / 2 * aux_losses[: 2 * count])
        if per_pair:
            losses["pairs"] = torch.cat(per_pair).sum()

        metrics = pair_metrics(self.options.beta * ratios, log_probs)
        return Sums({name: loss.float() for name, loss in losses.items()}, metrics)

    def log_probabilities(self, model: Any, pairs: Sequence[Preference]) -> list[list[float]]:
        """Return both answers' log-probabilities. At the starting weights, they are references."""
        tokens = self._tokens(pairs)
        sums = by_answer(-self.path.losses(model, tokens).cross_entropy, tokens)
        return sums[: 2 * len(pairs)].view(len(pairs), 2).tolist()

    def _loss(self, kind: str, ratios: Tensor, lengths: Tensor) -> Tensor:
        beta, smoothing = self.options.beta, self.options.label_smoothing
        if kind == "ipo":  # It averages over tokens, as in TRL.
            chosen, rejected = (ratios / lengths).T
            return (chosen - rejected - 1 / (2 * beta)).square()
        margin = beta * (ratios[:, 0] - ratios[:, 1])
        if kind == "hinge":
            return F.relu(1 - margin)
        return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)

    def _tokens(self, pairs: Sequence[Preference]) -> TokenBatch:
        answers = [answer for pair in pairs for answer in (pair.chosen, pair.rejected)]
        return self.path.collate(answers, self.device)


@register_task
class DPOSpec(PreferenceSpec):
    name, tags = "dpo", ("dpo",)
    implied_by = (
        *("beta", "loss_type", "loss_weights", "label_smoothing", "ref_model"),
        *("chosen_column", "rejected_column"),
    )
    options = (*PreferenceSpec.options, *implied_by)
    uses_reference = True

    def recognises_row(self, fields: Any, options: RunConfig, is_encoder: bool) -> bool:
        return bool(answer_columns(fields, options))

    def check_trainable(self, spec: ModelSpec) -> None:
        super().check_trainable(spec)
        for kind in set(spec.options.loss_type) - {"sigmoid", "ipo", "hinge", "sft"}:
            raise UserError(
                f"--loss_type {kind} is for grpo\nPass --reward_funcs, or leave it out."
            )

    def build(self, context: TaskContext) -> CollatingTask:
        assert context.path is not None
        weight = router_loss_weight(context.model, context.spec)
        return DPO(context.path, context.device, context.spec.options, context.references, weight)

    def plain_share(self, plain: PlainModel, example: Any, step: Sequence[Any]) -> Tensor:
        options, references = plain.spec.options, plain.references[id(example)]
        chosen, chosen_router_loss = plain.next_token_losses(example.chosen)
        rejected, rejected_router_loss = plain.next_token_losses(example.rejected)
        gain = -chosen.double().sum() - references[0]
        loss = -rejected.double().sum() - references[1]
        margin = options.beta * (gain - loss)
        belief = margin.new_tensor(1 - options.label_smoothing)
        gap_by_token = gain / len(chosen) - loss / len(rejected)
        terms = {
            "sigmoid": F.binary_cross_entropy_with_logits(margin, belief) / len(step),
            "hinge": (1 - margin).clamp(min=0) / len(step),
            "ipo": (gap_by_token - 0.5 / options.beta) ** 2 / len(step),
            "sft": chosen.sum() / sum(one.chosen.num_targets for one in step),
        }
        weights = dict(zip(options.loss_type, options.loss_weights, strict=False))
        total = torch.stack([weights.get(kind, 1.0) * terms[kind] for kind in options.loss_type])
        return total.sum() + (chosen_router_loss + rejected_router_loss) / (2 * len(step))
