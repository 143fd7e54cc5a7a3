"""A model without storage, readied as training readies the real one."""

import warnings
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from dstrain.config.planning.footprint import Weights
from dstrain.core.logs.messages import muted
from dstrain.core.tensors import whole_shape
from dstrain.models import loading
from dstrain.models.dropout import disable_dropout
from dstrain.models.model_spec import Blueprint


def trainable_twin(blueprint: Blueprint) -> Any:
    source, options = blueprint.source, blueprint.options
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        twin = blueprint.twin()
        grown = loading.fit_vocabulary(twin, blueprint)
        loading.freeze_all_but_the_text_model(twin)
        if options.use_peft or source.adapter:
            from dstrain.models import lora  # peft is slow to import

            with muted():  # the real model's adapter gives the same notices
                lora.add_adapter(twin, blueprint, grown, nullcontext)
            loading.freeze_all_but_the_text_model(twin)
    if options.disable_dropout:
        disable_dropout(twin)
    loading.freeze(twin, options.freeze)
    return twin.train()


def count_weights(model: nn.Module) -> Weights:
    sizes = {
        parameter: torch.Size(whole_shape(parameter)).numel() for parameter in model.parameters()
    }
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
    """The outermost lists of modules: a decoder's layers, an encoder's, a vision tower's."""
    for child in module.children():
        yield from [child] if isinstance(child, nn.ModuleList) else layer_stacks(child)
