"""Estimate the time and the memory that examples cost a packed decoder, both in tokens."""

import itertools
import math
import operator
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dstrain.config.planning.facts import ModelShape
from dstrain.data.examples import Item, Tokens

SHORTEST_SHARED_PREFIX = 4  # A shorter one saves less than its copies cost.
_LONG_PREFIX = 32  # tokens beyond the step's common prompt, which make examples worth grouping
_TOKEN_BYTES = 4
_MATRICES = 12  # a layer's weights, in units of hidden_size²
_VECTORS_KEPT = 16  # a layer's activations for one token, in units of hidden_size


class Link(NamedTuple):
    """A link is what an example saves in the micro-batch of another with the same long prefix."""

    other: int
    example: int
    time: int
    size: int  # in tokens of the budget


class Costs(NamedTuple):
    times: list[int]
    sizes: list[int]
    shared_size: int  # A micro-batch needs this once, on top of its examples' sizes.
    links: Sequence[Link] = ()  # They form chains, each in order.

    def grouped(self, budget: int, most_time: float) -> tuple[list[list[int]], "Costs"]:
        """Join linked examples into groups within the limits. Return the groups and their costs."""
        groups = {position: [position] for position in range(len(self.times))}
        times, sizes = list(self.times), list(self.sizes)
        for other, example, saved_time, saved_size in self.links:  # A group's key is its last one.
            time = times[other] + times[example] - saved_time
            size = sizes[other] + sizes[example] - saved_size
            if time <= most_time and size <= budget:
                groups[example], times[example], sizes[example] = groups.pop(other), time, size
                groups[example].append(example)
        times, sizes = ([each[last] for last in groups] for each in (times, sizes))
        return list(groups.values()), Costs(times, sizes, self.shared_size)


@dataclass(frozen=True)
class CostModel:
    hidden_size: int
    target: float = 0.0  # the time that the output head takes for one target token
    prefix_share: float = 1.0  # a shared token's size, as each example keeps its key and value
    # Recurrent (mixer) layers run each example from its start, in chunks of this many tokens.
    mixer_chunk: int | None = None
    is_causal: bool = True
    image: float = 0.0  # the time that the vision tower takes for one of an image's tokens

    @classmethod
    def of(
        cls, config: Any, shape: ModelShape, mixer_chunk: int | None = None, image_flops: float = 0
    ) -> "CostModel":
        width, vocabulary = shape.hidden_size, getattr(config, "vocab_size", 0)
        # getattr would raise for a model whose layers have different head counts.
        heads, key_heads = map(vars(config).get, ("num_attention_heads", "num_key_value_heads"))
        share = key_heads / heads if isinstance(heads, int) and isinstance(key_heads, int) else 1
        target = vocabulary / (_MATRICES * width * shape.num_layers)
        image = image_flops / (6 * _MATRICES * width**2 * shape.num_layers)
        return cls(width, target, 2 * share / _VECTORS_KEPT, mixer_chunk, image=image)

    @property
    def shares_prefixes(self) -> bool:
        return self.is_causal and not self.mixer_chunk

    def costs(self, examples: Sequence[Item], longest: int = sys.maxsize) -> Costs:
        """Return the examples' costs. A prompt that all share counts once, where it can."""
        lengths = np.array(list(map(len, examples)), np.int64)
        targets = np.array([one.num_targets for one in examples], np.int64)
        prompts = (lengths - targets).tolist()
        shares = self.shares_prefixes and all(one.shares_prefix for one in examples[:1])
        order, prefixes = _shared_prefixes(examples, prompts) if shares else ([], [])
        shared = min(prefixes, default=0)
        head = np.round(self.target * targets).astype(np.int64)
        times = (self._time(lengths) - self._time(shared) + head).tolist()
        if self.image:
            towers = (self._tower(one, shared, None) for one in examples)
            times = list(map(operator.add, times, towers))
        if self.mixer_chunk:
            # Memory is measured on the longest example, so its own rounding is already counted.
            sizes = [min(_in_chunks(one, self.mixer_chunk), longest) for one in examples]
            return Costs(times, sizes, 0)
        saved = self._size_saved(shared)
        links = []
        for (other, own), length in zip(itertools.pairwise(order), prefixes[1:], strict=True):
            tower = self._tower(examples[own], shared, length)
            if length + tower >= shared + _LONG_PREFIX:
                time = self._time(length) - self._time(shared) + tower
                links.append(Link(other, own, time, self._size_saved(length) - saved))
        return Costs(times, (lengths - saved).tolist(), saved, links)

    def _tower(self, example: Item, start: int, stop: int | None) -> int:
        """Return the vision tower's time for some of an example's tokens. A pair has one prompt."""
        if not self.image:
            return 0
        return round(self.image * np.count_nonzero(example.to_arrays()[0][start:stop] < 0))

    def _size_saved(self, prefix: int) -> int:
        return prefix - math.ceil(prefix * self.prefix_share)

    def _time(self, length: Any) -> Any:
        """Causal attention adds H L multiplications a token to the 12 H² in the matrices."""
        return length + length**2 // (_MATRICES * self.hidden_size)


def shared_length(one: Tokens, other: Tokens) -> int:
    """Return the length of the prefix that two sequences would compute only once."""
    return _shared_tokens(*(np.asarray(row, np.int32).tobytes() for row in (one, other)))


def _shared_tokens(one: bytes, other: bytes) -> int:
    """Count the common leading tokens by XOR of big integers, which is much faster than NumPy."""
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

    Targets never count as shared, and each example keeps at least one token of its own. The first
    example has no predecessor, so its count is the most that it could share.
    """
    rows = [np.asarray(one.to_arrays()[0], np.int32).tobytes()[:-_TOKEN_BYTES] for one in examples]
    order = sorted(range(len(rows)), key=rows.__getitem__)
    untrained = (rows[i][: prompts[i] * _TOKEN_BYTES] for i in order)
    before = (rows[i] for i in order[:1] + order[:-1])
    return order, list(map(_shared_tokens, before, untrained))
