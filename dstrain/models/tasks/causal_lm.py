"""Next-token prediction."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dstrain.core.protocols import CollatingTask, Sums
from dstrain.data.examples import Example
from dstrain.models.paths import ForwardPath, TokenBatch

TOKEN_ACCURACY = "mean_token_accuracy"  # as TRL names it


@dataclass(frozen=True)
class CausalLM(CollatingTask):
    path: ForwardPath
    device: torch.device
    router_loss_weight: float = 0.0  # of a mixture of experts

    def denominators(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"tokens": sum(example.num_targets for example in examples)}

    def collate(self, examples: Sequence[Example]) -> TokenBatch:
        return self.path.collate(examples, self.device)

    def sums(self, model: torch.nn.Module, batch: TokenBatch) -> Sums:
        is_balanced = bool(self.router_loss_weight) and model.training
        total, hits, balances = self.path.losses(model, batch, summed=True, balance=is_balanced)
        metrics = (
            {TOKEN_ACCURACY: torch.stack([hits, batch.counts.sum()])} if model.training else {}
        )
        if balances is None:
            return Sums({"tokens": total}, metrics)
        balance = (balances * batch.counts).sum()
        return Sums(
            {"tokens": total + self.router_loss_weight * balance},
            metrics | {"aux_loss": torch.stack([balance, batch.counts.sum()])},
        )
