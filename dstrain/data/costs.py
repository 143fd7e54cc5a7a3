"""What a step's examples cost a packed decoder, in time and in room. The unit is one token."""

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dstrain.config.planning.facts import ModelShape
from dstrain.data.examples import Item, Tokens

SHORTEST_SHARED_PREFIX = 4  # a shorter one saves less than its copies cost
_LONG_PREFIX = 32  # tokens beyond the step's common prompt, which make examples worth grouping
_TOKEN_BYTES = 4
_MATRICES = 12  # a layer's weights, in squares of the hidden size
_VECTORS_KEPT = 16  # by a layer for a token, in hidden sizes


class Link(NamedTuple):
    """What an example saves in the micro-batch of another, with which it shares a long prefix."""

    other: int
    example: int
    time: int
    room: int


class Costs(NamedTuple):
    times: list[int]
    sizes: list[int]
    shared_size: int  # that a micro-batch needs once, beside its examples' own
    links: Sequence[Link] = ()  # chains of them, each in order

    def grouped(self, most_room: int, most_time: float) -> tuple[list[list[int]], "Costs"]:
        """Join linked examples into groups within these limits. Return those, and their bill."""
        groups = {position: [position] for position in range(len(self.times))}
        times, sizes = list(self.times), list(self.sizes)
        for other, example, saved_time, saved_room in self.links:  # a group goes by its last
            time = times[other] + times[example] - saved_time
            room = sizes[other] + sizes[example] - saved_room
            if time <= most_time and room <= most_room:
                groups[example], times[example], sizes[example] = groups.pop(other), time, room
                groups[example].append(example)
        times, sizes = ([each[last] for last in groups] for each in (times, sizes))
        return list(groups.values()), Costs(times, sizes, self.shared_size)


@dataclass(frozen=True)
class CostModel:
    hidden_size: int
    target: float = 0.0  # the time that the output head takes for one
    prefix_share: float = 1.0  # the room for a shared token: each example keeps its key and value
    # For a model with mixers, which run each example from its start, in chunks of this many tokens.
    mixer_chunk: int | None = None

    @classmethod
    def of(cls, config: Any, shape: ModelShape, mixer_chunk: int | None = None) -> "CostModel":
        width, vocabulary = shape.hidden_size, getattr(config, "vocab_size", 0)
        # Not by getattr, which raises where the layers differ.
        heads, key_heads = map(vars(config).get, ("num_attention_heads", "num_key_value_heads"))
        share = key_heads / heads if isinstance(heads, int) and isinstance(key_heads, int) else 1
        target = vocabulary / (_MATRICES * width * shape.num_layers)
        return cls(width, target, 2 * share / _VECTORS_KEPT, mixer_chunk)

    def costs(self, examples: Sequence[Item], longest: int = sys.maxsize) -> Costs:
        """A prompt that all the examples start with is paid for once, unless mixers run it."""
        lengths = np.array(list(map(len, examples)), np.int64)
        targets = np.array([one.num_targets for one in examples], np.int64)
        prompts = (lengths - targets).tolist()
        order, prefixes = ([], []) if self.mixer_chunk else _shared_prefixes(examples, prompts)
        shared = min(prefixes, default=0)
        head = np.round(self.target * targets).astype(np.int64)
        times = (self._time(lengths) - self._time(shared) + head).tolist()
        if self.mixer_chunk:
            # Memory is measured on the longest example, so its own rounding is already counted.
            sizes = [min(_in_chunks(one, self.mixer_chunk), longest) for one in examples]
            return Costs(times, sizes, 0)
        saved = self._room_saved(shared)
        links = [
            Link(*pair, self._time(length) - self._time(shared), self._room_saved(length) - saved)
            for pair, length in zip(itertools.pairwise(order), prefixes[1:], strict=True)
            if length >= shared + _LONG_PREFIX
        ]
        return Costs(times, (lengths - saved).tolist(), saved, links)

    def _room_saved(self, prefix: int) -> int:
        return prefix - math.ceil(prefix * self.prefix_share)

    def _time(self, length: Any) -> Any:
        """Causal attention adds H L multiplications a token to the 12 H² in the matrices."""
        return length + length**2 // (_MATRICES * self.hidden_size)


def shared_length(one: Tokens, other: Tokens) -> int:
    """Of the prefix that two rows would compute once."""
    return _shared_tokens(*(np.asarray(row, np.int32).tobytes() for row in (one, other)))


def _shared_tokens(one: bytes, other: bytes) -> int:
    """The highest bit in which two numbers differ is found much faster than by a call to NumPy."""
    size = min(len(one), len(other))
    difference = int.from_bytes(one[:size]) ^ int.from_bytes(other[:size])
    shared = (8 * size - difference.bit_length()) // (8 * _TOKEN_BYTES)
    return shared if shared >= SHORTEST_SHARED_PREFIX else 0


def _in_chunks(example: Item, chunk: int) -> int:
    """Round an example's length up, or that of each answer of a pair."""
    return sum(math.ceil(len(ids) / chunk) * chunk for ids in example.to_arrays()[::2])


def _shared_prefixes(
    examples: Sequence[Item], prompts: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Sort the examples by their tokens, and say how many each shares with the one before it.

    Targets take room in every example, shared or not, and each keeps a token of its own. The first
    example has no neighbour, so its figure is the most that it could share.
    """
    rows = [np.asarray(one.to_arrays()[0], np.int32).tobytes()[:-_TOKEN_BYTES] for one in examples]
    order = sorted(range(len(rows)), key=rows.__getitem__)
    untrained = (rows[i][: prompts[i] * _TOKEN_BYTES] for i in order)
    before = (rows[i] for i in order[:1] + order[:-1])
    return order, list(map(_shared_tokens, before, untrained))
