"""Initialising the weights that no file holds, identically on every layout and device.

transformers' initial values depend on the device, the dtype and the sharding. Here the model's own
initialiser runs on a meta model that is materialised one layer at a time, in fp32 on the CPU.
"""

import zlib
from collections.abc import Collection, Iterator
from typing import Any

import torch
import transformers
from torch import nn

from dstrain.core.tensors import Gather

# A module, the model whose initialiser knows it, and the name of the layer that it is in.
_Entry = tuple[nn.Module, Any, str]


@torch.no_grad()
def draw_weights(
    model: Any, meta_model: Any, names: Collection[str], seed: int, gather: Gather
) -> None:
    real = {meta_model.get_parameter(name): model.get_parameter(name) for name in names}
    layers: dict[str, list[tuple[nn.Module, Any]]] = {}
    for module, owner, layer in _children_first(meta_model, meta_model, "", layer=""):
        layers.setdefault(layer, []).append((module, owner))
    for layer, modules in layers.items():
        held = (p for module, _ in modules for p in module.parameters(recurse=False))
        wanted = {meta: real.pop(meta) for meta in held if meta in real}
        if not wanted:
            continue
        for meta, parameter in wanted.items():
            with gather(parameter):  # An initialiser may keep what the constructor set.
                _refill(meta, parameter.to("cpu", torch.float32, copy=True))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{seed} {layer}".encode()))
            for module, owner in modules:
                owner._init_weights(module)
        for meta, parameter in wanted.items():
            with gather(parameter):
                parameter.copy_(meta)
            _refill(meta, meta.to("meta"))


def _children_first(module: nn.Module, owner: Any, name: str, layer: str) -> Iterator[_Entry]:
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    for key, child in module.named_children():
        path, starts_layer = f"{name}.{key}", not layer and isinstance(module, nn.ModuleList)
        yield from _children_first(child, owner, path, path if starts_layer else layer)
    yield module, owner, layer


def _refill(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """Swap the values in place, so that tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values))
