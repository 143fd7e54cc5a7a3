"""The global random generators of torch, NumPy and Python, on the CPU."""

import contextlib
import random
import zlib
from collections.abc import Iterator

import numpy as np
import torch


def seed_everything(*context: object) -> int:
    """Seed them by plain values, such as the run's seed and a step. Return the seed used."""
    seed = zlib.crc32(repr(context).encode())
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed)
    random.seed(seed)
    return seed


@contextlib.contextmanager
def keeping_generators() -> Iterator[None]:
    """So that the seeding inside does not decide what the user's script draws next."""
    numpys, pythons = np.random.get_state(), random.getstate()
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    try:
        with torch.random.fork_rng(gpus):
            yield
    finally:
        np.random.set_state(numpys)
        random.setstate(pythons)
