"""Sharing examples among micro-batches: by cost when they are packed, by length when padded."""

import heapq
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dstrain.data.costs import Costs

Hands = list[list[int]]
_EVEN_ENOUGH = 1.002  # the slowest hand's time over the mean
_EXAMPLES_IN_A_BLOCK, _FEWEST_HANDS_IN_A_BLOCK = 512, 4
_EXAMPLES_OFFERED = 64  # for a swap, by the slowest hand
MOST_PADDING = 0.1  # as a share of a batch's tokens


def pack(costs: Costs, count: int, room: int) -> Hands | None:
    """Give each example, largest first, to the quickest hand with room; None if none has."""
    hands: Hands = [[] for _ in range(count)]
    taken = [0] * count
    ready = [(0, hand) for hand in range(count)]  # a heap, by time
    waiting: list[tuple[int, int, int]] = []  # for a smaller example; a heap, by the room taken
    for position in np.argsort(np.negative(costs.sizes), kind="stable").tolist():
        most_taken = room - costs.sizes[position]
        while waiting and waiting[0][0] <= most_taken:
            heapq.heappush(ready, heapq.heappop(waiting)[1:])
        while ready and taken[ready[0][1]] > most_taken:
            heapq.heappush(waiting, (taken[ready[0][1]], *heapq.heappop(ready)))
        if not ready:
            return None
        time, hand = ready[0]
        heapq.heapreplace(ready, (time + costs.times[position], hand))
        hands[hand].append(position)
        taken[hand] += costs.sizes[position]
    return hands


def even_out(hands: Hands, costs: Costs, room: int) -> None:
    """Swap examples between slow hands and others. With few in a hand, `pack` is uneven.

    A search for the best swap is quadratic, so it stays within a block of slow and quick hands.
    """
    times, sizes = np.array(costs.times), np.array(costs.sizes)
    totals = [sum(map(costs.times.__getitem__, hand)) for hand in hands]
    slowest_first = sorted(range(len(hands)), key=lambda number: -totals[number])
    count = max(1, min(len(times) // _EXAMPLES_IN_A_BLOCK, len(hands) // _FEWEST_HANDS_IN_A_BLOCK))
    goal = _EVEN_ENOUGH * sum(totals) / len(hands)
    for first in range(count):
        if totals[slowest_first[first]] <= goal:
            return
        block = [hands[number] for number in sorted(slowest_first[first::count])]
        # Nothing is gained by making the other blocks quicker than this one could be made.
        goal = max(goal, _even_out_block(block, times, sizes, room, goal))


def _even_out_block(
    hands: Hands, all_times: NDArray[Any], all_rooms: NDArray[Any], room: int, goal: float
) -> float:
    """Return the time of the slowest hand that is left."""
    positions = np.array(sorted(position for hand in hands for position in hand))
    times, sizes = all_times[positions], all_rooms[positions]
    places = [np.searchsorted(positions, hand) for hand in hands]
    holders = np.empty(len(positions), int)
    for number, own in enumerate(places):
        holders[own] = number
    totals, taken = (np.bincount(holders, each, len(hands)).astype(int) for each in (times, sizes))
    for _ in range(2 * len(hands)):
        slowest = int(totals.argmax())
        if totals[slowest] <= goal:
            break
        offered = places[slowest][:: math.ceil(len(places[slowest]) / _EXAMPLES_OFFERED)]
        # By each example offered and each of the block's: what a swap takes off the slowest hand.
        relief, freed = times[offered, None] - times, sizes[offered, None] - sizes
        fits = (freed <= room - taken[holders]) & (freed >= taken[slowest] - room)
        gains = np.minimum(relief, totals[slowest] - totals[holders] - relief) * fits
        row, theirs = divmod(int(gains.argmax()), len(times))
        if gains[row, theirs] <= 0:
            break
        ours, other = int(offered[row]), holders[theirs]
        places[slowest][places[slowest] == ours] = theirs
        places[other][places[other] == theirs] = ours
        holders[ours], holders[theirs] = other, slowest
        for sums, change in ((totals, relief[row, theirs]), (taken, freed[row, theirs])):
            sums[slowest] -= change
            sums[other] += change
    for hand, own in zip(hands, places, strict=True):
        hand[:] = positions[own].tolist()
    return float(totals.max())


def group_by_length(
    lengths: Sequence[int], most_rows: float = math.inf, most_tokens: float = math.inf
) -> list[list[int]]:
    """Return groups of indices, longest first, each of which is less than a tenth padding.

    A sequence that is longer than `most_tokens` is a group of its own.
    """
    groups: list[list[int]] = []
    width = real = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        rows = len(groups[-1]) + 1 if groups else 0
        real += lengths[index]
        is_tight = real > (1 - MOST_PADDING) * rows * width
        if groups and is_tight and rows <= most_rows and rows * width <= most_tokens:
            groups[-1].append(index)
        else:
            groups.append([index])
            width = real = lengths[index]
    return groups
