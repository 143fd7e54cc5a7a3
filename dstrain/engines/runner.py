"""Running any function of the model as one forward pass, which is what DDP and ZeRO hook."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn


class Runner(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, compute: Callable[[nn.Module], Any]) -> Any:
        return compute(self.model)


class RunnerInOneBlock(nn.Module):
    """The whole computation is a block whose outputs are its losses, as backward hooks need."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.block = Runner(model)

    @property
    def model(self) -> nn.Module:
        return self.block.model

    def forward(self, compute: Callable[[nn.Module], Any]) -> Any:
        results = []

        def losses_of(model: nn.Module) -> tuple[Tensor, ...]:
            results.append(result := compute(model))
            return tuple(result.losses.values()) if torch.is_grad_enabled() else ()

        losses, (result,) = self.block(losses_of), results
        if not losses:
            return result
        return result._replace(losses=dict(zip(result.losses, losses, strict=True)))


def set_training(model: nn.Module, is_training: bool) -> None:
    if model.training != is_training:
        model.train(is_training)
