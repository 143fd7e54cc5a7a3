"""NEFTune: uniform noise on an example's embeddings in training (Jain et al. 2023).

The noise belongs to the example and the step, not to the rank or the micro-batch, and is scaled by
the example's own length. Every layout and every device therefore adds the same noise.
"""

import contextlib
import math
import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dstrain.config.planning.facts import Position
from dstrain.core.tensors import to_device
from dstrain.data.examples import Example
from dstrain.data.order import WHOLE, Draw, Sampler

KEYS, BOUNDS = "noise_keys", "noise_bounds"
# The shifts and multipliers of MurmurHash3's finaliser, with the latter as signed 32-bit numbers.
_ROUNDS = ((16, -2048144789), (13, -1028477387), (16, 1))
_COLUMN_STRIDE = -1640531527  # It is odd, so every column of a token gets a number of its own.


@dataclass(frozen=True)
class Noised(Example):
    alpha: float
    seed: tuple[int, ...]
    shares_prefix = False


@dataclass(frozen=True)
class WithNoise:
    """This sampler gives each example of a step the seed of its noise."""

    sampler: Sampler
    alpha: float
    seed: int

    def draws(self, start: Position, batch_size: int, part: slice = WHOLE) -> Iterator[Draw]:
        for draw in self.sampler.draws(start, batch_size, part):
            step = draw.position.step
            yield replace(draw, examples=[self._noised(one, step) for one in draw.examples])

    def _noised(self, one: Example, step: int) -> Noised:
        seed = self.seed, step, zlib.crc32(one.input_ids.tobytes())
        return Noised(one.input_ids, one.labels, self.alpha, seed, images=one.images)


def noise_arrays(
    examples: Sequence[Example], places: Sequence[Any], shape: tuple[int, ...]
) -> dict[str, Any]:
    """Return a random key and a bound for each token of the rows, if the examples have noise."""
    noised = [(one, at) for one, at in zip(examples, places, strict=True) if type(one) is Noised]
    if not noised:
        return {}
    keys, bounds = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    for one, at in noised:
        keys.flat[at] = np.random.RandomState(one.seed).randint(2**31, size=len(one))
        bounds.flat[at] = one.alpha / math.sqrt(len(one))
    return {KEYS: keys, BOUNDS: bounds}


class Noise(NamedTuple):
    keys: Tensor  # [rows, width]
    bounds: Tensor  # [rows, width], still to be divided by the root of the hidden size

    @classmethod
    def taken_from(cls, arrays: dict[str, Any], device: torch.device) -> "Noise | None":
        if KEYS not in arrays:
            return None
        return cls(to_device(arrays.pop(KEYS), device), to_device(arrays.pop(BOUNDS), device))

    def values(self, hidden_size: int) -> Tensor:
        """Return [rows, width, hidden]. It is a hash, since devices' generators differ."""
        columns = torch.arange(hidden_size, dtype=torch.int32, device=self.keys.device)
        bits = self.keys[..., None] + columns * _COLUMN_STRIDE
        for shift, multiplier in _ROUNDS:
            bits ^= (bits >> shift) & (2 ** (32 - shift) - 1)
            bits *= multiplier
        return bits * (self.bounds[..., None] / (2**31 * math.sqrt(hidden_size)))


@contextlib.contextmanager
def added(noise: Noise | None, model: Any) -> Iterator[None]:
    """Add the noise to the output of the model's input embedding."""
    if noise is None:
        yield
        return

    def add(_module: Any, _inputs: Any, embeddings: Tensor) -> Tensor:
        if embeddings.shape[:-1] != noise.keys.shape:  # A model may embed a lone marker too.
            return embeddings
        return embeddings + noise.values(embeddings.shape[-1]).to(embeddings.dtype)

    with model.get_input_embeddings().register_forward_hook(add):
        yield
