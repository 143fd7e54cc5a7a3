"""Next-token prediction."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from dstrain.data.rows import Example
from dstrain.models.paths import ForwardPath, TokenBatch


@dataclass(frozen=True)
class CausalLM:
    path: ForwardPath
    device: torch.device

    def denominators(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"cross_entropy": sum(example.num_targets for example in examples)}

    def collate(self, examples: Sequence[Example]) -> TokenBatch:
        return self.path.collate(examples, self.device)

    def loss_sums(self, model: torch.nn.Module, batch: TokenBatch) -> dict[str, torch.Tensor]:
        total, _ = self.path.losses(model, batch)
        return {"cross_entropy": total}
