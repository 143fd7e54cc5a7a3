"""Direct preference optimisation (Rafailov et al. 2023), and its IPO and hinge variants."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.config.options import RunConfig
from dstrain.core.protocols import CollatingTask, Sums
from dstrain.core.transfer import to_device
from dstrain.data.examples import Preference
from dstrain.models.paths import ForwardPath, TokenBatch
from dstrain.models.tasks.references import References

METRICS = (
    *("rewards/chosen", "rewards/rejected", "rewards/margins", "rewards/accuracies"),
    *("logps/chosen", "logps/rejected"),
)


@dataclass(frozen=True)
class PairBatch:
    tokens: TokenBatch  # each pair's chosen answer, then its rejected one
    references: Tensor  # [pairs, 2]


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
        count, is_balanced = len(batch.references), bool(self.router_loss_weight) and model.training
        each, _, balances = self.path.losses(model, batch.tokens, balance=is_balanced)
        # A filler has one answer and no pair: the cut leaves nothing of it but the graph.
        log_probs = _by_answer(-each, batch.tokens)[: 2 * count].view(count, 2)
        ratios = log_probs - batch.references
        lengths = batch.tokens.counts[: 2 * count].view(count, 2)

        weights = self.options.loss_weights or [1.0] * len(self.options.loss_type)
        terms = dict(zip(self.options.loss_type, weights, strict=True))
        losses = {"chosen": -terms.pop("sft", 0.0) * log_probs[:, 0].sum()}
        per_pair = [weight * self._loss(kind, ratios, lengths) for kind, weight in terms.items()]
        if balances is not None:
            per_pair.append(self.router_loss_weight / 2 * balances[: 2 * count])
        if per_pair:
            losses["pairs"] = torch.cat(per_pair).sum()

        chosen, rejected = (self.options.beta * ratios.detach()).T
        figures = (chosen, rejected, chosen - rejected, chosen > rejected, *log_probs.detach().T)
        metrics = {
            name: torch.stack([values.sum(), ratios.new_full((), count)])
            for name, values in zip(METRICS, figures, strict=True)
        }
        return Sums({name: loss.float() for name, loss in losses.items()}, metrics)

    def log_probabilities(self, model: Any, pairs: Sequence[Preference]) -> list[list[float]]:
        """Of each pair's two answers. Given the starting weights, these are the references."""
        tokens = self._tokens(pairs)
        sums = _by_answer(-self.path.losses(model, tokens).cross_entropy, tokens)
        return sums[: 2 * len(pairs)].view(len(pairs), 2).tolist()

    def _loss(self, kind: str, ratios: Tensor, lengths: Tensor) -> Tensor:
        beta, smoothing = self.options.beta, self.options.label_smoothing
        if kind == "ipo":  # by the token, as in TRL
            chosen, rejected = (ratios / lengths).T
            return (chosen - rejected - 1 / (2 * beta)).square()
        margin = beta * (ratios[:, 0] - ratios[:, 1])
        if kind == "hinge":
            return F.relu(1 - margin)
        return -(1 - smoothing) * F.logsigmoid(margin) - smoothing * F.logsigmoid(-margin)

    def _tokens(self, pairs: Sequence[Preference]) -> TokenBatch:
        answers = [answer for pair in pairs for answer in (pair.chosen, pair.rejected)]
        return self.path.collate(answers, self.device)


def _by_answer(values: Tensor, batch: TokenBatch) -> Tensor:
    """Summed in fp64, because the loss is a small difference of large sums."""
    running = F.pad(values.double().cumsum(0), (1, 0))
    return running[F.pad(batch.counts.cumsum(0), (1, 0))].diff()
