"""Drawing the weights that no file holds, the same on every layout and device.

What transformers draws depends on the device, the dtype and the sharding. Here the model's own
initialiser runs on a twin that has no storage, but for one layer at a time, in fp32 on the CPU.
"""

import zlib
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager
from typing import Any

import torch
import transformers
from torch import nn

Gather = Callable[[nn.Parameter], AbstractContextManager[Any]]
# A module, the model whose initialiser knows it, and the name of the layer that it is in.
_Place = tuple[nn.Module, Any, str]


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
        wanted = {stand_in: real.pop(stand_in) for stand_in in held if stand_in in real}
        for stand_in, parameter in wanted.items():
            with gather(parameter):  # an initialiser may leave what the constructor set
                _refill(stand_in, parameter.to("cpu", torch.float32, copy=True))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{seed} {layer}".encode()))
            for module, owner in modules if wanted else ():
                owner._init_weights(module)
        for stand_in, parameter in wanted.items():
            with gather(parameter):
                parameter.copy_(stand_in)
            _refill(stand_in, stand_in.to("meta"))


def _children_first(module: nn.Module, owner: Any, name: str, layer: str) -> Iterator[_Place]:
    owner = module if isinstance(module, transformers.PreTrainedModel) else owner
    for key, child in module.named_children():
        starts_layer = not layer and isinstance(module, nn.ModuleList)
        yield from _children_first(
            child, owner, f"{name}.{key}", f"{name}.{key}" if starts_layer else layer
        )
    yield module, owner, layer


def _refill(parameter: nn.Parameter, values: torch.Tensor) -> None:
    """In place, so that tied weights stay tied."""
    torch.utils.swap_tensors(parameter, nn.Parameter(values))
