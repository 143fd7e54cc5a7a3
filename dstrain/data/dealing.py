"""Dealing a step's examples to ranks and micro-batches. Every rank works out the same deal."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dstrain.data.examples import Item
from dstrain.data.prices import Bill, Prices
from dstrain.distributed.ranks import Ranks

# deal[micro_batch][rank] lists positions in the step; an empty hand means a filler.
Deal = list[list[list[int]]]
_EVEN_ENOUGH = 1.002  # the slowest hand's time over the mean


@dataclass(frozen=True)
class Dealer:
    world_size: int
    micro_size: int
    longest: int
    prices: Prices
    packed: bool
    longest_in_company: float = math.inf  # a longer example would change its neighbours' results

    @property
    def group_size(self) -> int:
        """Where there is no step, enough examples at a time to pack well."""
        return 8 * self.micro_size * self.world_size

    def deal(self, examples: Sequence[Item]) -> Deal:
        lengths = list(map(len, examples))
        longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
        if max(lengths, default=0) > self.longest_in_company:
            return replace(self, micro_size=1)._deal_padded(longest_first)
        if not self.packed:
            return self._deal_padded(longest_first)
        bill = self.prices.bill(examples)
        room = self.micro_size * self.longest - bill.shared_room
        rounds = max(1, math.ceil(sum(bill.rooms) / (room * self.world_size)))
        # This ends: once there is a hand for every micro_size examples, one always has room.
        while not (hands := _pack(bill, rounds * self.world_size, room)):
            rounds += 1
        if self.world_size > 1:
            _even_out(hands, bill, room)
        # Ranks wait for each other at every micro-batch under ZeRO, so like goes with like.
        hands.sort(key=lambda hand: -sum(bill.times[position] for position in hand))
        return [
            hands[start : start + self.world_size]
            for start in range(0, len(hands), self.world_size)
        ]

    def map(
        self, work: Callable[[list[Any]], Sequence[Any]], examples: Sequence[Any], ranks: Ranks
    ) -> list[Any]:
        """Share `work` out by micro-batch, and give every rank each example's JSON result."""
        done: list[Any] = []
        for hands in self.deal(examples):
            hand = hands[ranks.rank]
            done += zip(hand, work([examples[position] for position in hand]), strict=True)
        ranks.meet()  # a gather alone would wait for a stuck rank for ever
        results = dict(pair for theirs in ranks.gather(done) for pair in theirs)
        return [results[position] for position in range(len(examples))]

    def _deal_padded(self, longest_first: list[int]) -> Deal:
        """Examples of like length go together, which leaves the least padding."""
        size = self.micro_size * self.world_size
        rounds = [
            longest_first[start : start + size] for start in range(0, len(longest_first), size)
        ]
        return [[one[rank :: self.world_size] for rank in range(self.world_size)] for one in rounds]


def _pack(bill: Bill, count: int, room: int) -> list[list[int]] | None:
    """Give each example, largest first, to the quickest hand with room; None if none has."""
    hands: list[list[int]] = [[] for _ in range(count)]
    free, times = [room] * count, [0] * count
    for position in sorted(range(len(bill.rooms)), key=lambda position: -bill.rooms[position]):
        with_room = [hand for hand in range(count) if bill.rooms[position] <= free[hand]]
        if not with_room:
            return None
        hand = min(with_room, key=times.__getitem__)
        hands[hand].append(position)
        free[hand] -= bill.rooms[position]
        times[hand] += bill.times[position]
    return hands


def _even_out(hands: list[list[int]], bill: Bill, room: int) -> None:
    """Swap examples between the slowest hand and others. With few in a hand, `_pack` is uneven."""
    times, rooms = np.array(bill.times), np.array(bill.rooms)
    holders = np.empty(len(times), int)
    for number, hand in enumerate(hands):
        holders[hand] = number
    for _ in range(2 * len(hands)):
        totals, taken = (np.bincount(holders, each, len(hands)) for each in (times, rooms))
        slowest = int(totals.argmax())
        if totals[slowest] * len(hands) <= _EVEN_ENOUGH * totals.sum():
            return
        # By each of its examples and each of the step's: what a swap takes off the slowest hand.
        relief, freed = (each[hands[slowest], None] - each for each in (times, rooms))
        fits = (taken[holders] + freed <= room) & (taken[slowest] - freed <= room)
        gains = np.minimum(relief, totals[slowest] - totals[holders] - relief) * fits
        if gains.max() <= 0:
            return
        place, theirs = divmod(int(gains.argmax()), len(times))
        ours, other = hands[slowest][place], hands[holders[theirs]]
        hands[slowest][place], other[other.index(theirs)] = theirs, ours
        holders[ours], holders[theirs] = holders[theirs], slowest
