"""This shards a model under ZeRO-3 as it is built: a layer at a time, or a weight at a time."""

import copy
from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from torch.overrides import TorchFunctionMode

from dstrain.core.errors import UserError

_INITIALISERS = {
    *("normal_", "uniform_", "kaiming_uniform_", "constant_", "zero_", "fill_", "copy_"),
    *("mul_", "div_", "add_", "sub_", "clamp_", "erfinv_", "__setitem__", "__imul__"),
}


def build_sharded(build: Callable[[], Any], config: dict[str, Any]) -> Any:
    """Build on the CPU, as every other layout does; DeepSpeed moves each finished layer."""
    sharding = deepspeed.zero.Init(
        config_dict_or_path=copy.deepcopy(config),
        tensor_overrides=[deepspeed.zero.DeepSpeedTensorOverride.dtype],
    )
    try:
        with sharding, _GatherToInitialise():
            return build()
    except ValueError as error:
        if "dimensions" not in str(error):  # what torch.nn.init says of a sharded matrix
            raise
        raise _already_sharded() from error


class Sharder:
    """Shard each parameter that it is called with. Every rank gets its share of rank 0's values."""

    def __init__(self, config: dict[str, Any]) -> None:
        self._config, self._first = config, None

    def __call__(self, parameter: Any) -> None:
        if self._first is not None:  # This saves patching every subclass of nn.Module again.
            self._first.convert_to_zero_parameters([parameter])
            return
        with deepspeed.zero.Init(config_dict_or_path=copy.deepcopy(self._config)):
            torch.nn.ParameterList([parameter])
        self._first = parameter


def move_buffers(model: torch.nn.Module, device: torch.device) -> None:
    for module in model.modules():
        for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
            setattr(module, name, buffer.to(device))


class _GatherToInitialise(TorchFunctionMode):
    """Gather a sharded weight for an in-place write, as when a parent initialises a child."""

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensor = args[0] if args else kwargs.get("tensor")
        is_write = getattr(func, "__name__", "") in _INITIALISERS
        if not (is_write and isinstance(tensor, torch.Tensor) and tensor.shape == (0,)):
            return func(*args, **kwargs)
        if hasattr(tensor, "ds_id"):
            with deepspeed.zero.GatheredParameters(tensor, modifier_rank=0):
                return func(*args, **kwargs)
        if func.__name__ == "copy_" and not args[1].numel():  # a rank's empty shard
            return func(*args, **kwargs)
        raise _already_sharded()


def _already_sharded() -> UserError:
    return UserError(
        "the model initialises a child's weight in a way that ZeRO-3 cannot follow, because the "
        "weight is sharded by then\nDo it in a function that you pass to self.apply()."
    )
