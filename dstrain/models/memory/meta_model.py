"""A model on the meta device, prepared in the same way as the real one."""

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from dstrain.config.planning.footprint import Quantised, Weights
from dstrain.core.logs.messages import muted
from dstrain.core.tensors import full_shape
from dstrain.models.converters import Conversion, convert
from dstrain.models.model_spec import ModelSpec
from dstrain.models.packed_classifier import classifier_path
from dstrain.models.paths import ForwardPath
from dstrain.models.quantised.choosing import choose_packings

_PACKING = "packing"


def marked_meta_model(spec: ModelSpec) -> Any:
    """Return the model on the meta device, with a mark on each weight that will be quantised.

    Such a weight makes the same activations as any frozen one, so nothing else stands in for it.
    """
    model = spec.meta_model()
    for name, packing in choose_packings(model, spec).items():
        setattr(model.get_parameter(name), _PACKING, packing)
    return model


def trainable_meta_model(spec: ModelSpec) -> Any:
    """Return the model on the meta device, after the converters that the real one will get."""
    # It is muted because the real model gives the same notices.
    with torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"), muted():
        return convert(marked_meta_model(spec), Conversion(spec, is_meta=True)).train()


def fastest_path(
    spec: ModelSpec, model: Any, device: str, is_plain: bool = False
) -> ForwardPath | None:
    """Install the fastest path that installs. The probe, which needs weights, may reject it."""
    if spec.task.is_classifier and not is_plain and (packed := classifier_path(spec, model)):
        with contextlib.suppress(Exception):
            packed.install(model)
            return packed
    if not spec.task.is_decoder:
        return None
    tuned = replace(ForwardPath.tuned(model, spec.options, device), skips_rows=False)
    for path in [] if is_plain else [tuned, replace(tuned, packed=False)]:
        with contextlib.suppress(Exception):
            path.install(model)
            return path
    (plain := ForwardPath(False, False, tuned.own_attention)).install(model)
    return plain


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
        largest=max((size for one, size in sizes.items() if not hasattr(one, _PACKING)), default=0),
        largest_trained=max(trained, default=0),
        stored_frozen=sum(sizes.values()) - sum(trained),
        layers=max(map(len, stacks), default=0),
        quantised=_count_quantised(model),
    )


def _count_quantised(model: nn.Module) -> Quantised:
    by_module = [
        [getattr(one, _PACKING) for one in module.parameters(False) if hasattr(one, _PACKING)]
        for module in model.modules()
    ]
    packings = [packing for own in by_module for packing in own]
    return Quantised(
        total=sum(one.numel for one in packings),
        total_bytes=sum(one.nbytes for one in packings),
        smallest_bytes=min((one.nbytes for one in packings), default=0),
        largest=max((one.numel for one in packings), default=0),
        most_bytes_in_a_module=max(sum(one.nbytes for one in own) for own in by_module),
    )


def layer_stacks(module: nn.Module) -> Iterator[nn.ModuleList]:
    """Yield the outermost module lists: the layers of a decoder, an encoder or a vision tower."""
    for child in module.children():
        yield from [child] if isinstance(child, nn.ModuleList) else layer_stacks(child)
