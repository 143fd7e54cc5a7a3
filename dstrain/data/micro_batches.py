"""Dealing a step's examples to ranks and micro-batches. Every rank works out the same deal."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dstrain.core.distributed.ranks import Ranks
from dstrain.data.balancing import Hands, even_out, group_by_length, pack
from dstrain.data.costs import CostModel, Costs
from dstrain.data.examples import Item

# deal[micro_batch][rank] lists positions in the step; an empty hand means a filler.
Assignment = list[list[list[int]]]
_SPARE_ROUNDS = 1 / 64  # the share by which a large step may have more micro-batches than it needs


@dataclass(frozen=True)
class MicroBatchScheduler:
    data_size: int
    micro_size: int
    longest: int
    cost_model: CostModel
    packed: bool
    longest_in_company: float = math.inf  # a longer example would change its neighbours' results
    limits_padding: bool = False  # to a tenth, by running more micro-batches

    @property
    def group_size(self) -> int:
        """Where there is no step, enough examples at a time to pack well."""
        return 8 * self.micro_size * self.data_size

    def assign(self, examples: Sequence[Item]) -> Assignment:
        lengths = list(map(len, examples))
        if max(lengths, default=0) > self.longest_in_company:
            return replace(self, micro_size=1)._assign_padded(lengths)
        if self.packed:
            costs = self.cost_model.costs(examples, self.longest)
            return self._assign_with_prefixes(costs) if costs.links else self._assign_packed(costs)
        if self.limits_padding:
            return self._assign_by_length(examples)
        return self._assign_padded(lengths)

    def map(
        self, work: Callable[[list[Any]], Sequence[Any]], examples: Sequence[Any], ranks: Ranks
    ) -> list[Any]:
        """Share `work` out by micro-batch, and give every rank each example's JSON result."""
        done: list[Any] = []
        # Generation takes as long for one row as for several, so it gets full micro-batches.
        for hands in replace(self, limits_padding=False).assign(examples):
            hand = hands[ranks.mesh.data.rank]
            done += zip(hand, work([examples[position] for position in hand]), strict=True)
        ranks.barrier()  # a gather alone would wait for a stuck rank for ever
        results = dict(pair for theirs in ranks.gather(done) for pair in theirs)
        return [results[position] for position in range(len(examples))]

    def _room(self, costs: Costs) -> int:
        return self.micro_size * self.longest - costs.shared_size

    def _assign_packed(self, costs: Costs) -> Assignment:
        room = self._room(costs)
        hands = self._in_fewest_rounds(costs, room)
        if self.data_size > 1:
            even_out(hands, costs, room)
        # Ranks wait for each other at every micro-batch under ZeRO, so like goes with like.
        hands.sort(key=lambda hand: -sum(map(costs.times.__getitem__, hand)))
        return self._in_rounds(hands)

    def _in_fewest_rounds(self, costs: Costs, room: int) -> Hands:
        """Try ever larger steps up from the fewest that could do, and then bisect."""
        rounds = max(1, math.ceil(sum(costs.sizes) / (room * self.data_size)))
        # With a hand for every micro_size examples, one always has room, unless they are groups.
        plenty = math.ceil(len(costs.sizes) / (self.micro_size * self.data_size))
        too_few, stride = rounds - 1, max(1, int(rounds * _SPARE_ROUNDS))
        while not (hands := pack(costs, rounds * self.data_size, room)):
            too_few, rounds, stride = rounds, rounds + stride, 2 * stride
            rounds = min(rounds, plenty) if too_few < plenty else rounds
        while rounds - too_few > max(1, rounds * _SPARE_ROUNDS):
            middle = (too_few + rounds) // 2
            if fewer := pack(costs, middle * self.data_size, room):
                rounds, hands = middle, fewer
            else:
                too_few = middle
        return hands

    def _assign_with_prefixes(self, costs: Costs) -> Assignment:
        """Keep examples that share a long prefix together, as far as that makes the step faster.

        Large groups save the most work and small ones spread best over the ranks, so try several.
        """
        best = self._assign_packed(costs)
        least_time, most_rounds = _time_of(best, costs), len(best)
        per_rank = (sum(costs.times) - sum(link.time for link in costs.links)) / self.data_size
        for most_time in (per_rank, per_rank / 2, per_rank / 4):
            groups, grouped = costs.grouped(self._room(costs), most_time)
            assignment = self._assign_packed(grouped)
            if (time := _time_of(assignment, grouped)) < least_time and len(
                assignment
            ) <= most_rounds:
                least_time = time
                best = [
                    [[position for group in hand for position in groups[group]] for hand in hands]
                    for hands in assignment
                ]
        return best

    def _assign_by_length(self, examples: Sequence[Item]) -> Assignment:
        widths = [max(map(len, one.sequences), default=len(one)) for one in examples]

        def groups(most_tokens: float) -> list[list[int]]:
            return group_by_length(widths, self.micro_size, most_tokens)

        hands = groups(math.inf)
        count = math.ceil(len(hands) / self.data_size) * self.data_size
        if self.data_size > 1:  # split the largest, so that no rank is left without work
            budgets = range(self.micro_size * max(widths, default=0))
            hands = groups(bisect.bisect_left(budgets, True, key=lambda n: len(groups(n)) <= count))
        hands.sort(key=lambda hand: -len(hand) * widths[hand[0]])
        rounds = self._in_rounds(hands + [[] for _ in range(count - len(hands))])
        # Back and forth, or the first rank would get the largest of every round.
        return [hands[:: (-1) ** number] for number, hands in enumerate(rounds)]

    def _in_rounds(self, hands: list[list[int]]) -> Assignment:
        size = self.data_size
        return [hands[start : start + size] for start in range(0, len(hands), size)]

    def _assign_padded(self, lengths: list[int]) -> Assignment:
        """Examples of like length go together, which leaves the least padding."""
        longest_first = sorted(range(len(lengths)), key=lambda position: -lengths[position])
        size = self.micro_size * self.data_size
        rounds = [
            longest_first[start : start + size] for start in range(0, len(longest_first), size)
        ]
        return [[one[rank :: self.data_size] for rank in range(self.data_size)] for one in rounds]


def _time_of(assignment: Assignment, costs: Costs) -> int:
    """Each micro-batch takes as long as its slowest rank."""
    return sum(max(sum(costs.times[one] for one in hand) for hand in hands) for hands in assignment)
