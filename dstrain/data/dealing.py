"""Dealing a step's examples to ranks and micro-batches. Every rank works out the same deal."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dstrain.distributed.ranks import Ranks

# deal[micro_batch][rank] lists positions in the step; an empty hand means a filler.
Deal = list[list[list[int]]]


@dataclass(frozen=True)
class Dealer:
    world_size: int
    micro_size: int
    longest: int
    hidden_size: int
    packed: bool
    longest_in_company: float = math.inf  # a longer example would change its neighbours' results

    @property
    def group_size(self) -> int:
        """Where there is no step, enough examples at a time to pack well."""
        return 8 * self.micro_size * self.world_size

    def deal(self, lengths: Sequence[int]) -> Deal:
        longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
        if max(lengths, default=0) > self.longest_in_company:
            return replace(self, micro_size=1)._deal_padded(longest_first)
        if not self.packed:
            return self._deal_padded(longest_first)
        capacity = self.micro_size * self.longest
        rounds = max(1, math.ceil(sum(lengths) / (capacity * self.world_size)))
        # This ends: once there is a hand for every micro_size examples, one always has room.
        while not (hands := self._pack(longest_first, lengths, rounds * self.world_size, capacity)):
            rounds += 1
        return [
            hands[start : start + self.world_size]
            for start in range(0, len(hands), self.world_size)
        ]

    def map(
        self, work: Callable[[list[Any]], Sequence[Any]], examples: Sequence[Any], ranks: Ranks
    ) -> list[Any]:
        """Share `work` out by micro-batch, and give every rank each example's JSON result."""
        done: list[Any] = []
        for hands in self.deal([len(example) for example in examples]):
            hand = hands[ranks.rank]
            done += zip(hand, work([examples[position] for position in hand]), strict=True)
        ranks.meet()  # a gather alone would wait for a stuck rank for ever
        results = dict(pair for theirs in ranks.gather(done) for pair in theirs)
        return [results[position] for position in range(len(examples))]

    def _pack(
        self, longest_first: list[int], lengths: Sequence[int], count: int, capacity: int
    ) -> list[list[int]] | None:
        """Give each example to the cheapest hand with room; None if one fits nowhere."""
        hands: list[list[int]] = [[] for _ in range(count)]
        tokens, costs = [0] * count, [0.0] * count
        for position in longest_first:
            length = lengths[position]
            with_room = [hand for hand in range(count) if tokens[hand] + length <= capacity]
            if not with_room:
                return None
            hand = min(with_room, key=costs.__getitem__)
            hands[hand].append(position)
            tokens[hand] += length
            costs[hand] += self._cost(length)
        # Ranks wait for each other at every micro-batch under ZeRO, so like goes with like.
        return [hands[hand] for hand in sorted(range(count), key=lambda hand: -costs[hand])]

    def _cost(self, length: int) -> float:
        """A layer's multiplications: 12 H² a token in its matrices, and H L in causal attention."""
        return length * (1 + length / (12 * self.hidden_size))

    def _deal_padded(self, longest_first: list[int]) -> Deal:
        """Examples of like length go together, which leaves the least padding."""
        size = self.micro_size * self.world_size
        rounds = [
            longest_first[start : start + size] for start in range(0, len(longest_first), size)
        ]
        return [[one[rank :: self.world_size] for rank in range(self.world_size)] for one in rounds]
