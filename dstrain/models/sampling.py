"""Sampling in which a completion's random numbers depend only on the seed and its row."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from dstrain.config.consistency import FILTERS
from dstrain.config.options import RunConfig


@dataclass(frozen=True)
class Sampling:
    seed: int
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0  # 0 keeps every token.

    @classmethod
    def of(cls, options: RunConfig, generation_config: Any) -> "Sampling":
        """Take each setting from the options, or else from the model's generation config."""
        own = {name: value for name in FILTERS if (value := getattr(generation_config, name))}
        asked = {name: getattr(options, name) for name in filter(options.is_changed, FILTERS)}
        return cls(options.seed, **own | asked)

    def __str__(self) -> str:
        settings = [f"temperature {self.temperature:g}"]
        settings += [f"top_k {self.top_k}"] if self.top_k else []
        settings += [f"top_p {self.top_p:g}"] if self.top_p < 1 else []
        return f"sampling with {', '.join(settings)}, seed {self.seed}"

    def processors(self, rows: Sequence[int]) -> list[Any]:
        """Return logits processors under which greedy search samples, for a batch of these rows."""
        return [*self.filters(), DrawToken(self.seed, rows)]

    def filters(self) -> list[Any]:
        processors: list[Any] = [transformers.TemperatureLogitsWarper(float(self.temperature))]
        if self.top_k:
            processors.append(transformers.TopKLogitsWarper(self.top_k))
        if self.top_p < 1:
            processors.append(transformers.TopPLogitsWarper(self.top_p))
        return processors


class DrawToken:
    """Samples a token for each row of the batch, and rules every other token out.

    It uses the Gumbel-max trick, whose result rounding in the logits very seldom changes. The noise
    is drawn on the CPU, to be the same on every device. So that V tokens need only 2 sqrt(V)
    random numbers, it first picks a block of tokens by their total probability, then a token in it.
    """

    def __init__(self, seed: int, rows: Sequence[int]) -> None:
        self._generators = [np.random.RandomState([seed, row]) for row in rows]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        token = self.tokens(scores, range(len(scores)))
        return torch.full_like(scores, -math.inf).scatter(1, token[:, None], 0.0)

    def tokens(self, scores: Tensor, places: Sequence[int]) -> Tensor:
        """Return a token for each of the rows at these places, whose scores are given."""
        count, vocabulary = scores.shape
        side = math.ceil(math.sqrt(vocabulary))
        blocks = F.pad(scores, (0, side**2 - vocabulary), value=-math.inf).view(count, side, side)
        drawn = np.stack([self._generators[at].gumbel(size=(2, side)) for at in places], 1)
        block_noise, token_noise = torch.from_numpy(drawn).to(scores)  # each [count, side]
        block = (blocks.logsumexp(2) + block_noise).argmax(1)  # [count]
        return block * side + (blocks[range(count), block] + token_noise).argmax(1)
