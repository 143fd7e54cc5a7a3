"""Describing a loaded model: its parameters, and what in it depends on the layout."""

from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm

from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.options import RunConfig
from dstrain.config.planning.breakdown import size
from dstrain.core.logs.messages import say_table
from dstrain.core.tensors import weight_shape
from dstrain.models.dropout import has_dropout
from dstrain.models.quantised.weight import quantised_weights


def _count_parameters(module: nn.Module) -> tuple[int, int]:
    sizes = {parameter: weight_shape(parameter).numel() for parameter in module.parameters()}
    return sum(sizes.values()), sum(sizes[one] for one in sizes if one.requires_grad)


def describe_weights(model: nn.Module) -> str:
    total, trained = _count_parameters(model)
    if trained == total:
        return f"all {total:,} parameters are trained"
    text = f"{trained:,} of {total:,} parameters are trained ({trained / total:.2%})"
    lora: Any = getattr(model, "peft_config", {}).get("default")
    if not hasattr(lora, "lora_alpha"):
        return text
    return f"{text}, by LoRA of rank {lora.r} and alpha {lora.lora_alpha}"


def describe_quantisation(model: nn.Module) -> Iterator[str]:
    packings = [weight.packing for _, weight in quantised_weights(model)]
    if packings:
        count, held = sum(one.numel for one in packings), sum(one.nbytes for one in packings)
        yield f"{count:,} are quantised to {packings[0].quantisation}, and take {size(held)}"


def layout_dependence(models: Sequence[nn.Module], options: RunConfig) -> Iterator[str]:
    """Yield each reason why these models would learn something else on another layout."""
    if any(map(has_dropout, models)):
        yield "dropout draws other masks on another layout, so the result would differ by chance"
    if any(isinstance(module, _BatchNorm) for model in models for module in model.modules()):
        over = "one micro-batch of every rank" if options.sync_batchnorm else "each micro-batch"
        yield f"BatchNorm takes its statistics over {over}, so the layout changes what is learnt"
    if OPTIMIZERS[options.optim].is_8bit:
        yield "8-bit optimizer state is rounded in blocks that follow the layout"


def show_summary(model: nn.Module) -> None:
    rows = [
        [name, type(module).__name__, *(f"{count:,}" for count in _count_parameters(module))]
        for name, module in (*model.named_children(), ("(all)", model))
    ]
    say_table(["child", "class", "parameters", "trained"], rows)
