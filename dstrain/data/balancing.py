"""Balance examples across micro-batches: by cost when packed, and by length when padded."""

import heapq
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from dstrain.data.costs import Costs

Batches = list[list[int]]  # Each micro-batch lists the positions of its examples in the step.
_EVEN_ENOUGH = 1.002  # the slowest micro-batch's time over the mean
_EXAMPLES_PER_BLOCK, _MIN_BATCHES_PER_BLOCK = 512, 4
_SWAP_CANDIDATES = 64  # how many of the slowest micro-batch's examples are tried
MOST_PADDING = 0.1  # as a share of a micro-batch's tokens


def pack(costs: Costs, count: int, budget: int) -> Batches | None:
    """Put each example, largest first, in the fastest micro-batch that it fits, or return None."""
    batches: Batches = [[] for _ in range(count)]
    taken = [0] * count
    ready = [(0, batch) for batch in range(count)]  # a heap, by time
    waiting: list[tuple[int, int, int]] = []  # too full for now; a heap, by tokens taken
    for position in np.argsort(np.negative(costs.sizes), kind="stable").tolist():
        most_taken = budget - costs.sizes[position]
        while waiting and waiting[0][0] <= most_taken:
            heapq.heappush(ready, heapq.heappop(waiting)[1:])
        while ready and taken[ready[0][1]] > most_taken:
            heapq.heappush(waiting, (taken[ready[0][1]], *heapq.heappop(ready)))
        if not ready:
            return None
        time, batch = ready[0]
        heapq.heapreplace(ready, (time + costs.times[position], batch))
        batches[batch].append(position)
        taken[batch] += costs.sizes[position]
    return batches


def even_out(batches: Batches, costs: Costs, budget: int) -> None:
    """Swap examples between micro-batches in place, since `pack` leaves small ones uneven.

    The search for the best swap is quadratic, so it stays within blocks that mix slow and fast.
    """
    times, sizes = np.array(costs.times), np.array(costs.sizes)
    totals = [sum(map(costs.times.__getitem__, batch)) for batch in batches]
    slowest_first = sorted(range(len(batches)), key=lambda number: -totals[number])
    count = max(1, min(len(times) // _EXAMPLES_PER_BLOCK, len(batches) // _MIN_BATCHES_PER_BLOCK))
    goal = _EVEN_ENOUGH * sum(totals) / len(batches)
    for first in range(count):
        if totals[slowest_first[first]] <= goal:
            return
        block = [batches[number] for number in sorted(slowest_first[first::count])]
        # Nothing is gained by making the other blocks faster than this one could be made.
        goal = max(goal, _even_out_block(block, times, sizes, budget, goal))


def _even_out_block(
    batches: Batches, all_times: NDArray[Any], all_sizes: NDArray[Any], budget: int, goal: float
) -> float:
    """Balance one block of micro-batches, and return the time of the slowest."""
    positions = np.array(sorted(position for batch in batches for position in batch))
    times, sizes = all_times[positions], all_sizes[positions]
    members = [np.searchsorted(positions, batch) for batch in batches]
    owners = np.empty(len(positions), int)
    for number, own in enumerate(members):
        owners[own] = number
    totals, taken = (np.bincount(owners, each, len(batches)).astype(int) for each in (times, sizes))
    for _ in range(2 * len(batches)):
        slowest = int(totals.argmax())
        if totals[slowest] <= goal:
            break
        offered = members[slowest][:: math.ceil(len(members[slowest]) / _SWAP_CANDIDATES)]
        # These say what each swap takes off the slowest micro-batch: [offered, examples in block].
        relief, freed = times[offered, None] - times, sizes[offered, None] - sizes
        fits = (freed <= budget - taken[owners]) & (freed >= taken[slowest] - budget)
        gains = np.minimum(relief, totals[slowest] - totals[owners] - relief) * fits
        row, theirs = divmod(int(gains.argmax()), len(times))
        if gains[row, theirs] <= 0:
            break
        ours, other = int(offered[row]), owners[theirs]
        members[slowest][members[slowest] == ours] = theirs
        members[other][members[other] == theirs] = ours
        owners[ours], owners[theirs] = other, slowest
        for sums, change in ((totals, relief[row, theirs]), (taken, freed[row, theirs])):
            sums[slowest] -= change
            sums[other] += change
    for batch, own in zip(batches, members, strict=True):
        batch[:] = positions[own].tolist()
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
