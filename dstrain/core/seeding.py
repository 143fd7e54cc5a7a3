"""Seeds and restores the global random generators of torch, NumPy and Python."""

import contextlib
import random
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from dstrain.core.distributed import xla


def seed_everything(*context: object, device: torch.device | None = None) -> None:
    """Seed torch, NumPy, Python and the given device from values such as a seed and a step."""
    seed = zlib.crc32(repr(context).encode())
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    if device and device.type == "cuda":
        torch.cuda.manual_seed(seed)
    elif device and device.type == "xla":
        xla.seed(seed)


@contextlib.contextmanager
def preserving_rng_state() -> Iterator[None]:
    """Restore the random state on exit, so that seeding inside leaves the caller's draws alone."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)


class DrawingOnTheCPU(TorchDispatchMode):
    """Draws every random number from the CPU's generator, whichever device it is meant for.

    A GPU's generator gives other numbers for the same seed, and ZeRO-3 moves a layer's weights to
    the GPU before its parent module can initialise them again.
    """

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.Tag.nondeterministic_seeded not in func.tags or kwargs.get("generator"):
            return func(*args, **kwargs)
        first = args[0] if args and torch.is_tensor(args[0]) else None
        device = kwargs.get("device") or getattr(first, "device", None)
        if device is None or device.type != "cuda" or "out" in kwargs:
            return func(*args, **kwargs)
        on_cpu = {"device": torch.device("cpu")} if kwargs.get("device") else {}
        drawn = func(*tree_map_only(torch.Tensor, torch.Tensor.cpu, args), **kwargs | on_cpu)
        if first is not None and func._schema.is_mutable:
            return first.copy_(drawn)
        return tree_map_only(torch.Tensor, lambda one: one.to(device), drawn)
