"""A frozen weight that is held quantised, and is dequantised for each operator that reads it.

The module holds the packed bytes as an ordinary parameter, which ZeRO-3 shards like any other. In
the weight's own place it has a `QuantisedWeight`, so the model's code and peft's run unchanged.
Autograd saves that object, which has no memory of its own, so neither the dequantised weight nor
the gathered bytes are kept until the backward pass.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dstrain.checkpoint.adapter import plain_name
from dstrain.checkpoint.base.packing import Packing
from dstrain.core.tensors import WEIGHT_SHAPE

_SUFFIX = "_quantised"


class QuantisedWeight(Tensor):
    """A strided view of a dequantised weight, which is computed anew whenever it is read."""

    packing: Packing
    packed: Callable[[], Tensor]
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(
        cls, packing: Packing, packed: Callable[[], Tensor], like: Tensor, device: torch.device
    ) -> "QuantisedWeight":
        view = (like.shape, like.stride(), like.storage_offset())
        weight = Tensor._make_wrapper_subclass(cls, *view, dtype=like.dtype, device=device)
        weight.packing, weight.packed = packing, packed
        return weight

    @classmethod
    def __torch_dispatch__(cls, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        weight, kwargs = args[0], kwargs or {}
        if func.is_view:  # `weight.T` or `weight[expert]` dequantises nothing yet.
            views = func(weight._on_meta(weight.dtype), *args[1:], **kwargs)
            return tree_map_only(Tensor, weight._viewed_as, views)
        is_cast = func is torch.ops.aten._to_copy.default and kwargs.keys() == {"dtype"}
        if is_cast and kwargs["dtype"].is_floating_point:  # Autocast's copy would be saved.
            return weight._viewed_as(weight._on_meta(kwargs["dtype"]))
        args, kwargs = tree_map_only(cls, cls.dequantised, (args, kwargs))
        return func(*args, **kwargs)

    def dequantised(self) -> Tensor:
        start, strides = int(self.storage_offset()), self.stride()
        span = 1 + sum((size - 1) * step for size, step in zip(self.shape, strides, strict=True))
        values = self.packing.dequantise(self.packed(), self.dtype, start, start + span)
        return values.as_strided(self.shape, strides)

    def _on_meta(self, dtype: torch.dtype) -> Tensor:
        whole = torch.empty(self.packing.numel, dtype=dtype, device="meta")
        return whole.as_strided(self.shape, self.stride(), self.storage_offset())

    def _viewed_as(self, like: Tensor) -> "QuantisedWeight":
        return QuantisedWeight(self.packing, self.packed, like, self.device)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantisedWeight({self.packing.quantisation}, shape={tuple(self.shape)})"


def install(
    module: nn.Module, name: str, packing: Packing, packed: nn.Parameter, like: Tensor
) -> None:
    """Give the module the packed bytes, and a weight shaped as `like` that reads them.

    The weight is a parameter until `unregister`, so that peft finds what it is used to.
    """
    setattr(packed, WEIGHT_SHAPE, like.shape)
    module.register_parameter(name + _SUFFIX, packed)
    # Going through the module lets ZeRO-3 notice when a parent reads the weight, as DoRA does.
    weight = QuantisedWeight(packing, partial(getattr, module, name + _SUFFIX), like, packed.device)
    module.register_parameter(name, nn.Parameter(weight))


def unregister(model: nn.Module) -> None:
    """Make each quantised weight a plain attribute, which no engine shards, moves or saves."""
    for module in model.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            if isinstance(weight, QuantisedWeight):
                delattr(module, name)
                vars(module)[name] = weight.detach()
    for wrapper in model.modules():
        if name := getattr(wrapper, "parameter_name", ""):  # peft's LoRA on fused experts
            experts = wrapper.get_base_layer()  # type: ignore[operator]
            if isinstance(weight := vars(experts).get(name), QuantisedWeight):
                wrapper.forward = partial(_with_buffer, wrapper.forward, experts, name, weight)


def _with_buffer(
    forward: Any, experts: nn.Module, name: str, weight: QuantisedWeight, *args: Any, **kwargs: Any
) -> Any:
    """peft adds its update as a parametrization, which torch allows only on a registered tensor."""
    del vars(experts)[name]
    try:
        experts.register_buffer(name, weight.dequantised())
        return forward(*args, **kwargs)
    finally:
        experts._buffers.pop(name, None)
        vars(experts)[name] = weight


def is_packed(parameter_name: str) -> bool:
    return parameter_name.endswith(_SUFFIX)


def quantised_weights(model: nn.Module) -> Iterator[tuple[str, QuantisedWeight]]:
    for path, module in model.named_modules():
        for name, weight in (*vars(module).items(), *module.named_parameters(recurse=False)):
            if isinstance(weight, QuantisedWeight):
                yield plain_name(f"{path}.{name}"), weight


def with_dequantised(model: nn.Module, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return a copy of the model's parameters with the packed ones as the weights they encode."""
    weights = dict(parameters)
    for name, weight in quantised_weights(model):
        values = weight.packing.dequantise(weights.pop(name + _SUFFIX), torch.float32)
        weights[name] = values.as_strided(weight.shape, weight.stride())
    return weights
