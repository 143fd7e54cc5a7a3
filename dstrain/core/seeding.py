"""Seeds and restores the global random generators of torch, NumPy and Python, on the CPU."""

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy as np
import torch


def seed_everything(*context: object) -> int:
    """Seed torch, NumPy and Python from values such as a seed and a step. Return the seed used."""
    seed = zlib.crc32(repr(context).encode())
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    return seed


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
