"""Label smoothing, as soft targets for the chunked cross-entropy."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from dstrain.models.head import LogitRule

_BLOCK_ELEMENTS = 2**22  # These many logits at a time are copied to fp32.


@dataclass(frozen=True)
class SmoothedTargets:
    """Each target gives `factor` of its probability to the whole vocabulary, evenly."""

    targets: Tensor  # [targets]
    factor: float

    def __getitem__(self, rows: slice) -> Self:
        return replace(self, targets=self.targets[rows])

    def losses(self, logits: Tensor, rule: LogitRule) -> tuple[Tensor, Tensor]:
        targets, vocabulary = self.targets[:, None], logits.shape[1]
        is_hit = logits.gather(1, targets)[:, 0] >= logits.amax(1)
        rows, parts = max(1, _BLOCK_ELEMENTS // vocabulary), []
        for block, own in zip(logits.split(rows), targets.split(rows), strict=True):
            ruled = rule(block.float())
            log_probs = ruled.log_softmax(1)
            parts.append(-log_probs.gather(1, own)[:, 0].lerp(log_probs.mean(1), self.factor))
            gradient = log_probs.exp_().sub_(self.factor / vocabulary)
            gradient.scatter_add_(1, own, torch.full_like(gradient[:, :1], self.factor - 1))
            block.copy_(gradient if rule == LogitRule() else gradient * rule.slope(ruled))
        return torch.cat(parts), is_hit
