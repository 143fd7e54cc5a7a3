"""Weights that may go unused on some ranks, as experts do, which would leave the others waiting."""

from typing import Any

import torch
from torch import Tensor, nn


def expert_blocks(model: nn.Module) -> list[nn.Module]:
    """The blocks that call a module for each expert, and so differ from rank to rank."""
    containers = (nn.ModuleList, nn.ModuleDict)
    return [
        block
        for block in model.modules()
        if any(
            "experts" in name and isinstance(child, containers)
            for name, child in block.named_children()
        )
    ]


def give_every_expert_a_gradient(block: nn.Module) -> None:
    """Gradients are reduced in the order they arrive, so all must arrive, and in one order."""
    forward = block.forward

    def touching(hidden: Tensor, *arguments: Any, **keywords: Any) -> Any:
        trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
        return forward(_ZeroGradients.apply(hidden, *trained), *arguments, **keywords)

    block.forward = touching


def zero_that_depends_on(model: nn.Module) -> Tensor:
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    zero: Tensor = _ZeroGradients.apply(trained[0].new_zeros(()), *trained)
    return zero


class _ZeroGradients(torch.autograd.Function):
    """Sits at the block's input, so each parameter's gradient waits for the whole block's."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *parameters: Tensor) -> Tensor:
        ctx.shapes = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return hidden.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return upstream, *(upstream.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.shapes)
