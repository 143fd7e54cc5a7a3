"""A model on the meta device, prepared in the same way as the real one."""

import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from dstrain.config.planning.footprint import Weights
from dstrain.core.logs.messages import muted
from dstrain.core.tensors import full_shape
from dstrain.models.converters import Conversion, convert
from dstrain.models.model_spec import ModelSpec


def trainable_meta_model(spec: ModelSpec) -> Any:
    """Return the model on the meta device, after the converters that the real one will get."""
    # It is muted because the real model gives the same notices.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), muted():
        return convert(spec.meta_model(), Conversion(spec, is_meta=True)).train()


def count_weights(model: nn.Module) -> Weights:
    sizes = {parameter: full_shape(parameter).numel() for parameter in model.parameters()}
    trained = [size for parameter, size in sizes.items() if parameter.requires_grad]
    stacks = [
        stack
        for stack in layer_stacks(model)
        if any(isinstance(one, GradientCheckpointingLayer) for one in stack)
    ]
    return Weights(
        total=max(1, sum(sizes.values())),
        trained=sum(trained),
        largest=max(sizes.values(), default=0),
        largest_trained=max(trained, default=0),
        stored_frozen=sum(sizes.values()) - sum(trained),
        layers=max(map(len, stacks), default=0),
    )


def layer_stacks(module: nn.Module) -> Iterator[nn.ModuleList]:
    """Yield the outermost module lists: the layers of a decoder, an encoder or a vision tower."""
    for child in module.children():
        yield from [child] if isinstance(child, nn.ModuleList) else layer_stacks(child)
