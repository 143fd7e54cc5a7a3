"""What a step's examples cost a packed decoder, in time and in room. The unit is one token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dstrain.data.examples import Item, Tokens
from dstrain.planning.facts import ModelShape

SHORTEST_SHARED_PREFIX = 4  # a shorter one saves less than its copies cost
_MATRICES = 12  # a layer's weights, in squares of the hidden size
_VECTORS_KEPT = 16  # by a layer for a token, in hidden sizes


class Bill(NamedTuple):
    times: list[int]
    rooms: list[int]
    shared_room: int  # that a micro-batch needs once, beside its examples' own


@dataclass(frozen=True)
class Prices:
    hidden_size: int
    target: float = 0.0  # the time that the output head takes for one
    borrowed: float = 1.0  # the room for a shared token: each example keeps its key and value

    @classmethod
    def of(cls, config: Any, shape: ModelShape) -> "Prices":
        width, vocabulary = shape.hidden_size, getattr(config, "vocab_size", 0)
        # Not by getattr, which raises where the layers differ.
        heads, key_heads = map(vars(config).get, ("num_attention_heads", "num_key_value_heads"))
        share = key_heads / heads if isinstance(heads, int) and isinstance(key_heads, int) else 1
        target = vocabulary / (_MATRICES * width * shape.num_layers)
        return cls(width, target, 2 * share / _VECTORS_KEPT)

    def bill(self, examples: Sequence[Item]) -> Bill:
        """A prompt that all the examples start with is paid for once."""
        shared = _shared_prompt(examples)
        times = [
            self._time(len(one)) - self._time(shared) + round(self.target * one.num_targets)
            for one in examples
        ]
        saved = shared - math.ceil(shared * self.borrowed)
        return Bill(times, [len(one) - saved for one in examples], saved)

    def _time(self, length: int) -> int:
        """Causal attention adds H L multiplications a token to the 12 H² in the matrices."""
        return length + length**2 // (_MATRICES * self.hidden_size)


def shared_length(one: Tokens, other: Tokens) -> int:
    """Of the prefix that two rows would compute once."""
    shared = int(np.cumprod(one[: len(other)] == other[: len(one)]).sum())
    return shared if shared >= SHORTEST_SHARED_PREFIX else 0


def _shared_prompt(examples: Sequence[Item]) -> int:
    """Targets take room in every example, shared or not, and each keeps a token of its own."""
    rows = [one.to_arrays()[0][:-1][: len(one) - one.num_targets] for one in examples]
    return min((shared_length(rows[0], row) for row in rows), default=0)
