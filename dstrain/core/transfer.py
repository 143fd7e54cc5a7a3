"""Putting arrays on a device without making the host wait for it."""

from typing import Any

import torch
from torch import Tensor


def to_device(array: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    tensor = torch.as_tensor(array, dtype=dtype, device="cpu")
    if device.type != "cuda":
        return tensor.to(device)
    with torch.cuda.device(device):  # a feed's thread would otherwise pin through the first GPU
        return tensor.pin_memory().to(device, non_blocking=True)
