"""Next-token prediction with shapes that depend only on a bucket's size, for an XLA device."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.core.protocols import CollatingTask, Sums
from dstrain.data.examples import IGNORED, Example
from dstrain.models.tasks.padding import Padding
from dstrain.models.tasks.task_spec import TOKEN_ACCURACY


@dataclass(frozen=True)
class BucketedLM(CollatingTask):
    padded: Padding
    label_smoothing: float

    def denominators(self, examples: Sequence[Example]) -> dict[str, float]:
        return {"tokens": sum(example.num_targets for example in examples)}

    def collate(self, examples: Sequence[Example]) -> tuple[Tensor, Tensor]:
        """Return the inputs and their targets, each [rows, width]. Right padding needs no mask."""
        inputs = self.padded([example.input_ids[:-1] for example in examples], 0)
        return inputs, self.padded([example.labels[1:] for example in examples], IGNORED)

    def sums(self, model: Any, batch: tuple[Tensor, Tensor]) -> Sums:
        inputs, targets = batch[0], batch[1].flatten()
        logits = model(input_ids=inputs, use_cache=False).logits.flatten(0, 1).float()
        smoothing = self.label_smoothing * model.training
        loss = F.cross_entropy(logits, targets, reduction="sum", label_smoothing=smoothing)
        counts = [(logits.argmax(1) == targets).sum(), (targets != IGNORED).sum()]
        return Sums(
            {"tokens": loss}, {TOKEN_ACCURACY: torch.stack(counts)} if model.training else {}
        )
