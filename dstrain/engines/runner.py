"""Runners wrap any function of a model as one forward pass, which DDP and ZeRO can hook."""

from collections.abc import Callable
from itertools import starmap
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
    """This runner makes the computation one module that outputs the losses, for backward hooks."""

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


def uneven_blocks(runner: nn.Module) -> list[nn.Module]:
    """Return the blocks whose used weights may differ by rank: MoE with a module per expert."""
    if isinstance(runner, RunnerInOneBlock):
        return [runner.block]

    def is_experts(name: str, child: nn.Module) -> bool:
        return "experts" in name and isinstance(child, nn.ModuleList | nn.ModuleDict)

    return [one for one in runner.modules() if any(starmap(is_experts, one.named_children()))]


def give_every_weight_a_gradient(block: nn.Module) -> Callable[[], None]:
    """Give a block's unused weights zero gradients, and return a function that undoes this.

    Gradients are reduced as they arrive, so every rank must produce all of them in the same order.
    """
    forward = block.forward

    def add_anchor(_: nn.Module, arguments: tuple[Any, ...]) -> tuple[Any, ...]:
        # ZeRO-3 takes a block's backward pass to be over when its inputs have their gradients.
        device = next(block.parameters()).device
        return torch.zeros((), device=device, requires_grad=torch.is_grad_enabled()), *arguments

    def anchored(anchor: Tensor, *arguments: Any, **keywords: Any) -> Any:
        trained = [parameter for parameter in block.parameters() if parameter.requires_grad]
        zero = _ZeroGradients.apply(anchor, *trained)  # Made first, so its backward runs last.
        output = forward(*arguments, **keywords)
        if isinstance(output, tuple) and output:
            return output[0] + zero, *output[1:]
        return output + zero if isinstance(output, Tensor) else output

    def undo() -> None:
        hook.remove()
        vars(block).pop("forward", None)

    hook, block.forward = block.register_forward_pre_hook(add_anchor), anchored
    return undo


class _ZeroGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, anchor: Tensor, *parameters: Tensor) -> Tensor:
        ctx.shapes = [(parameter.shape, parameter.dtype) for parameter in parameters]
        return anchor.clone()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, ...]:
        return upstream, *(upstream.new_zeros(shape, dtype=dtype) for shape, dtype in ctx.shapes)
