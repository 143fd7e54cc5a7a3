"""These helpers for tensors and parameters work the same on every layout."""

from typing import Any

import torch
from torch import Tensor

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
LEAF_MODULE = "is_zero3_leaf"  # ZeRO-3 gathers a module with this attribute as one unit.


def full_shape(parameter: Tensor) -> torch.Size:
    """Return a parameter's unsharded shape, even where ZeRO-3 has left an empty placeholder."""
    return torch.Size(getattr(parameter, "ds_shape", parameter.shape))


def to_device(array: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Copy an array to a device through pinned memory, so that the host does not wait."""
    tensor = torch.as_tensor(array, dtype=dtype, device="cpu")
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):  # A prefetch thread would otherwise pin through GPU 0.
        return tensor.pin_memory().to(device, non_blocking=True)
