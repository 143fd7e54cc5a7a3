"""What a step's examples cost a packed decoder, in time and in room. The unit is one token."""

import itertools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dstrain.data.examples import Item, Tokens
from dstrain.planning.facts import ModelShape

SHORTEST_SHARED_PREFIX = 4  # a shorter one saves less than its copies cost
_LONG_PREFIX = 32  # tokens beyond the step's common prompt, which make examples worth grouping
_MATRICES = 12  # a layer's weights, in squares of the hidden size
_VECTORS_KEPT = 16  # by a layer for a token, in hidden sizes


class Link(NamedTuple):
    """What an example saves in the micro-batch of another, with which it shares a long prefix."""

    other: int
    example: int
    time: int
    room: int


class Bill(NamedTuple):
    times: list[int]
    rooms: list[int]
    shared_room: int  # that a micro-batch needs once, beside its examples' own
    links: Sequence[Link] = ()  # chains of them, each in order

    def grouped(self, most_room: int, most_time: float) -> tuple[list[list[int]], "Bill"]:
        """Join linked examples into groups within these limits. Return those, and their bill."""
        groups = {position: [position] for position in range(len(self.times))}
        times, rooms = list(self.times), list(self.rooms)
        for other, example, saved_time, saved_room in self.links:  # a group goes by its last
            time = times[other] + times[example] - saved_time
            room = rooms[other] + rooms[example] - saved_room
            if time <= most_time and room <= most_room:
                groups[example], times[example], rooms[example] = groups.pop(other), time, room
                groups[example].append(example)
        times, rooms = ([each[last] for last in groups] for each in (times, rooms))
        return list(groups.values()), Bill(times, rooms, self.shared_room)


@dataclass(frozen=True)
class Prices:
    hidden_size: int
    target: float = 0.0  # the time that the output head takes for one
    borrowed: float = 1.0  # the room for a shared token: each example keeps its key and value
    # For a model with mixers, which run each example from its start, in chunks of this many tokens.
    mixer_chunk: int | None = None

    @classmethod
    def of(cls, config: Any, shape: ModelShape, mixer_chunk: int | None = None) -> "Prices":
        width, vocabulary = shape.hidden_size, getattr(config, "vocab_size", 0)
        # Not by getattr, which raises where the layers differ.
        heads, key_heads = map(vars(config).get, ("num_attention_heads", "num_key_value_heads"))
        share = key_heads / heads if isinstance(heads, int) and isinstance(key_heads, int) else 1
        target = vocabulary / (_MATRICES * width * shape.num_layers)
        return cls(width, target, 2 * share / _VECTORS_KEPT, mixer_chunk)

    def bill(self, examples: Sequence[Item], longest: int = sys.maxsize) -> Bill:
        """A prompt that all the examples start with is paid for once, unless mixers run it."""
        order, prefixes = ([], []) if self.mixer_chunk else _shared_prefixes(examples)
        shared = min(prefixes, default=0)
        times = [
            self._time(len(one)) - self._time(shared) + round(self.target * one.num_targets)
            for one in examples
        ]
        if self.mixer_chunk:
            # Memory is measured on the longest example, so its own rounding is already counted.
            rooms = [min(_in_chunks(one, self.mixer_chunk), longest) for one in examples]
            return Bill(times, rooms, 0)
        saved = self._room_saved(shared)
        links = [
            Link(*pair, self._time(length) - self._time(shared), self._room_saved(length) - saved)
            for pair, length in zip(itertools.pairwise(order), prefixes[1:], strict=True)
            if length >= shared + _LONG_PREFIX
        ]
        return Bill(times, [len(one) - saved for one in examples], saved, links)

    def _room_saved(self, prefix: int) -> int:
        return prefix - math.ceil(prefix * self.borrowed)

    def _time(self, length: int) -> int:
        """Causal attention adds H L multiplications a token to the 12 H² in the matrices."""
        return length + length**2 // (_MATRICES * self.hidden_size)


def shared_length(one: Tokens, other: Tokens) -> int:
    """Of the prefix that two rows would compute once."""
    shared = int(np.cumprod(one[: len(other)] == other[: len(one)]).sum())
    return shared if shared >= SHORTEST_SHARED_PREFIX else 0


def _in_chunks(example: Item, chunk: int) -> int:
    """Round an example's length up, or that of each answer of a pair."""
    return sum(math.ceil(len(ids) / chunk) * chunk for ids in example.to_arrays()[::2])


def _shared_prefixes(examples: Sequence[Item]) -> tuple[list[int], list[int]]:
    """Sort the examples by their tokens, and say how many each shares with the one before it.

    Targets take room in every example, shared or not, and each keeps a token of its own. The first
    example has no neighbour, so its figure is the most that it could share.
    """
    rows = [one.to_arrays()[0][:-1] for one in examples]
    order = sorted(range(len(rows)), key=lambda position: rows[position].tobytes())
    prompts = (rows[i][: len(examples[i]) - examples[i].num_targets] for i in order)
    before = (rows[i] for i in order[:1] + order[:-1])
    return order, list(map(shared_length, before, prompts))
