"""Finds an XLA device, such as a TPU core. Its tensors are lazy, and each new shape is compiled."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import torch

from dstrain.core import ASKS_FOR_XLA
from dstrain.core.errors import UserError, first_line

_SHORTEST_BUCKET = 32


@functools.cache
def device() -> torch.device | None:
    """Return the XLA device if there is a TPU, or if PJRT_DEVICE names another backend."""
    is_off = os.environ.get("USE_TORCH_XLA", "1").lower() in ("0", "false", "off", "no")
    if is_off or torch.cuda.is_available() or not importlib.util.find_spec("torch_xla"):
        return None
    if not (ASKS_FOR_XLA or importlib.util.find_spec("libtpu")):
        return None
    try:
        import torch_xla
    except Exception as error:  # A build for another version of torch can fail in any way.
        raise UserError(
            f"torch_xla fails to import: {first_line(error)}\n"
            "Install the version of torch that it was built for, or set USE_TORCH_XLA=0."
        ) from None
    if not (ASKS_FOR_XLA or torch_xla.runtime.device_type() == "TPU"):
        return None
    found: torch.device = torch_xla.device()
    return found


def kind() -> str:
    """Return "TPU", or the name of whichever other backend runs the device."""
    import torch_xla

    return str(torch_xla.runtime.device_type())


def memory() -> int | None:
    """Return the device's bytes, or None if it uses the host's memory."""
    from torch_xla.core import xla_model

    return int(xla_model.get_memory_info(device())["bytes_limit"]) if kind() == "TPU" else None


def run_graph(wait: bool = False) -> None:
    """Compile and run all that has been traced. A graph that was seen before is not compiled."""
    import torch_xla

    torch_xla.sync(wait=wait)


def checkpoint(function: Callable[..., Any], *arguments: Any) -> Any:
    """Checkpoint activations behind a barrier, without which XLA would keep them after all."""
    from torch_xla.utils import checkpoint as checkpointing

    return checkpointing.checkpoint(function, *arguments)


def seed(value: int) -> None:
    import torch_xla

    torch_xla.manual_seed(value)


def bucket(length: int, limit: int | None = None) -> int:
    """Round a length up to a power of two, or to the model's limit, so that few shapes occur."""
    rounded = max(_SHORTEST_BUCKET, 1 << (length - 1).bit_length())
    return max(length, min(rounded, limit or rounded))
