"""A LoRA layer whose scaling and additions are done by its matrix products.

peft computes `base(x) + up(down(x)) * scale`, with a pass over the output for the multiplication
and another for the addition, and autograd adds the two gradients of `x` in a third. Here `addmm_`
does all three. Each of the three linear layers is still called, since ZeRO-3 gathers a weight only
while its module runs.
"""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dstrain.core.tensors import autocast_dtype


def is_plain_lora(module: Any) -> bool:
    """Return whether this is peft's LoRA on an nn.Linear, with one adapter and no variant."""
    kind = type(module)  # It is recognised by name, since peft is slow to import.
    if (kind.__module__, kind.__name__) != ("peft.tuners.lora.layer", "Linear"):
        return False
    has_bias = any(up.bias is not None for up in module.lora_B.values())
    is_plain = len(module.lora_A) == 1 and not (module.lora_variant or has_bias)
    return is_plain and type(module.base_layer) is nn.Linear


def fuse_lora(model: nn.Module, is_on: bool) -> None:
    """Patch the model's plain LoRA layers, or restore peft's own code."""
    layers: list[Any] = list(filter(is_plain_lora, model.modules()))
    for layer in layers:
        (down,), (up,) = layer.lora_A.values(), layer.lora_B.values()
        for module, forward in ((layer, _lora), (down, _down), (up, _up)):
            vars(module).pop("forward", None)
            if is_on:
                module.forward = partial(forward, module)


def _lora(layer: Any, states: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    ((name, down),) = layer.lora_A.items()
    dtype = autocast_dtype(states) or states.dtype
    is_other_dtype = not autocast_dtype(states) and down.weight.dtype != dtype
    if arguments or keywords or is_other_dtype or layer.disable_adapters or layer.merged:
        return type(layer).forward(layer, states, *arguments, **keywords)
    rows = states.reshape(-1, layer.in_features).to(dtype)  # [tokens, in]
    dropped = layer.lora_dropout[name](rows)
    if dropped is rows and rows.requires_grad:
        low_rank, rows = down(rows, passes_rows=True)
    else:
        low_rank = down(dropped)  # [tokens, rank]
    output = layer.lora_B[name](low_rank, layer.base_layer(rows), layer.scaling[name])
    return output.view(*states.shape[:-1], layer.out_features)


def _down(linear: nn.Linear, rows: Tensor, passes_rows: bool = False) -> Any:
    if passes_rows:
        return DownProjection.apply(rows, linear.weight.to(rows.dtype))
    return nn.Linear.forward(linear, rows)


def _up(
    linear: nn.Linear, low_rank: Tensor, output: Tensor | None = None, scale: float = 1.0
) -> Tensor:
    if output is None:
        return nn.Linear.forward(linear, low_rank)
    return output.addmm_(low_rank, linear.weight.to(output.dtype).T, alpha=scale)


class DownProjection(torch.autograd.Function):
    """Return `rows @ weight.T`, and the rows for the base layer, whose gradient it then adds to."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(rows, weight)  # [tokens, in], [rank, in]
        return rows @ weight.T, rows

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, from_base: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weight = ctx.saved_tensors
        weight_gradient = upstream.T @ rows if ctx.needs_input_grad[1] else None
        return from_base.addmm_(upstream, weight), weight_gradient
