"""The model behind `dstrain check`'s reference losses: one example, its own forward pass."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.data.examples import IGNORED, Example
from dstrain.data.images.references import located
from dstrain.models import neftune
from dstrain.models.model_spec import ModelSpec


@dataclass(frozen=True)
class PlainModel:
    forward: Callable[..., Any]
    spec: ModelSpec
    device: torch.device
    router_loss_weight: float
    references: Mapping[int, Sequence[float]]  # Reference log-probabilities, by `id(example)`.
    teacher: Any = None
    model: Any = None  # `forward` runs this module.

    def row(self, tokens: Any) -> Tensor:
        return torch.tensor([tokens.tolist()], device=self.device)  # [1, length]

    def inputs(self, example: Example) -> dict[str, Tensor]:
        """Return the model's arguments. It works out its positions and its masks by itself."""
        inputs, processor = {"input_ids": self.row(example.model_ids)}, self.spec.source.processor
        images = [image for _, image in located(example.input_ids, example.images)]
        if processor and images:
            is_image = (inputs["input_ids"] == processor.token_id).long()
            inputs |= dict.fromkeys(processor.token_types, is_image)
            inputs |= {k: one.to(self.device) for k, one in processor.pixel_inputs(images).items()}
        return inputs

    def next_token_losses(
        self, example: Example, smoothing: float = 0.0
    ) -> tuple[Tensor, Tensor | float]:
        """Return each target's cross-entropy, and the weighted router auxiliary loss."""
        routing = {"output_router_logits": True} if self.router_loss_weight else {}
        arrays = neftune.noise_arrays([example], [slice(None)], (1, len(example)))
        with neftune.added(neftune.Noise.taken_from(arrays, self.device), self.model):
            output = self.forward(**self.inputs(example), use_cache=False, **routing)
        labels = self.row(example.labels)[0, 1:]
        logits = output.logits[0, :-1][labels != IGNORED].float()  # [targets, vocabulary]
        targets = labels[labels != IGNORED]
        losses = F.cross_entropy(logits, targets, reduction="none", label_smoothing=smoothing)
        return losses, self.router_loss_weight * output.aux_loss if routing else 0.0
