"""These helpers for tensors and parameters work the same on every layout."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LEAF_MODULE = "is_zero3_leaf"  # ZeRO-3 gathers a module with this attribute as one unit.
WEIGHT_SHAPE = "weight_shape"  # A parameter has this attribute if it is quantised or split.
Gather = Callable[[nn.Parameter], AbstractContextManager[Any]]


@dataclass(frozen=True)
class Placement:
    """This says where a model's weights go as it loads. The defaults suit one plain process."""

    device: torch.device = torch.device("cpu")  # noqa: RUF009 - it is immutable
    gather: Gather = nullcontext  # It unshards a parameter under ZeRO-3.
    shard: Callable[[nn.Parameter], None] = lambda _: None


def full_shape(parameter: Tensor) -> torch.Size:
    """Return a parameter's unsharded shape, even where ZeRO-3 has left an empty placeholder."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def weight_shape(parameter: Tensor) -> torch.Size:
    """Return the shape of the weight that a parameter holds, however it is split or stored."""
    return torch.Size(getattr(parameter, WEIGHT_SHAPE, None) or full_shape(parameter))


def to_device(array: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy an array to a device through pinned memory, so that the host does not wait."""
    tensor = torch.as_tensor(array, dtype=dtype, device="cpu")
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):  # A prefetch thread would otherwise pin through GPU 0.
        return tensor.pin_memory().to(device, non_blocking=True)


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """Return the dtype that autocast multiplies in on the tensor's device, or None if it is off."""
    device = tensor.device.type
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def take_rows(tensor: Tensor, rows: Tensor) -> Tensor:
    """Return `tensor[rows]`, with the gradients of a repeated row summed in fp32.

    `index_select` would round after each addition, which is off by 2% for 256 copies in bf16.
    """
    is_half = tensor.dtype in (torch.bfloat16, torch.float16)
    return _TakeRows.apply(tensor, rows) if is_half else tensor.index_select(0, rows)


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, rows: Tensor) -> Tensor:
        ctx.save_for_backward(rows)
        ctx.shape = tensor.shape
        return tensor.index_select(0, rows)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        total = upstream.new_zeros(ctx.shape, dtype=torch.float32)
        return total.index_add_(0, ctx.saved_tensors[0], upstream.float()).to(upstream.dtype), None
