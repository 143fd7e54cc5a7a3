"""Assign a step's examples to ranks and micro-batches. Every rank computes the same result."""

import bisect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from dstrain.core.distributed.ranks import Ranks
from dstrain.data.balancing import Batches, even_out, group_by_length, pack
from dstrain.data.costs import CostModel, Costs
from dstrain.data.examples import Item

# assignment[round][rank] lists positions in the step. An empty list means a dummy batch.
Assignment = list[list[list[int]]]
_SPARE_ROUNDS = 1 / 64  # the share by which a large step may have more micro-batches than it needs


@dataclass(frozen=True)
class MicroBatchScheduler:
    data_size: int
    micro_size: int
    longest: int
    cost_model: CostModel
    packed: bool
    longest_batchable: float = math.inf  # a longer example would change its neighbours' results
    limits_padding: bool = False  # If set, more micro-batches keep padding below a tenth.

    @property
    def group_size(self) -> int:
        """Return how many examples to take at a time outside training: enough to pack well."""
        return 8 * self.micro_size * self.data_size

    def assign(self, examples: Sequence[Item]) -> Assignment:
        lengths = list(map(len, examples))
        if max(lengths, default=0) > self.longest_batchable:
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
        """Run `work` on each micro-batch, and give every rank each example's JSON result."""
        done: list[Any] = []
        # Generation takes as long for one row as for several, so it gets full micro-batches.
        for batches in replace(self, limits_padding=False).assign(examples):
            batch = batches[ranks.mesh.data.rank]
            done += zip(batch, work([examples[position] for position in batch]), strict=True)
        ranks.barrier()  # A gather alone would wait for a stuck rank for ever.
        results = dict(pair for theirs in ranks.gather(done) for pair in theirs)
        return [results[position] for position in range(len(examples))]

    def _token_budget(self, costs: Costs) -> int:
        return self.micro_size * self.longest - costs.shared_size

    def _assign_packed(self, costs: Costs) -> Assignment:
        budget = self._token_budget(costs)
        batches = self._in_fewest_rounds(costs, budget)
        if self.data_size > 1:
            even_out(batches, costs, budget)
        # Under ZeRO, ranks wait for each other in every round, so similar times go together.
        batches.sort(key=lambda batch: -sum(map(costs.times.__getitem__, batch)))
        return self._in_rounds(batches)

    def _in_fewest_rounds(self, costs: Costs, budget: int) -> Batches:
        """Pack into the fewest rounds, by exponential search from a lower bound, then bisection."""
        rounds = max(1, math.ceil(sum(costs.sizes) / (budget * self.data_size)))
        # A micro-batch for every micro_size examples is always enough, unless they are grouped.
        plenty = math.ceil(len(costs.sizes) / (self.micro_size * self.data_size))
        too_few, stride = rounds - 1, max(1, int(rounds * _SPARE_ROUNDS))
        while not (batches := pack(costs, rounds * self.data_size, budget)):
            too_few, rounds, stride = rounds, rounds + stride, 2 * stride
            rounds = min(rounds, plenty) if too_few < plenty else rounds
        while rounds - too_few > max(1, rounds * _SPARE_ROUNDS):
            middle = (too_few + rounds) // 2
            if fewer := pack(costs, middle * self.data_size, budget):
                rounds, batches = middle, fewer
            else:
                too_few = middle
        return batches

    def _assign_with_prefixes(self, costs: Costs) -> Assignment:
        """Keep examples that share a long prefix together, as far as that makes the step faster.

        Large groups save the most work and small ones spread best over the ranks, so try several.
        """
        best = self._assign_packed(costs)
        least_time, most_rounds = _time_of(best, costs), len(best)
        per_rank = (sum(costs.times) - sum(link.time for link in costs.links)) / self.data_size
        for most_time in (per_rank, per_rank / 2, per_rank / 4):
            groups, grouped = costs.grouped(self._token_budget(costs), most_time)
            assignment = self._assign_packed(grouped)
            time = _time_of(assignment, grouped)
            if time < least_time and len(assignment) <= most_rounds:
                least_time = time
                best = [
                    [[index for group in batch for index in groups[group]] for batch in batches]
                    for batches in assignment
                ]
        return best

    def _assign_by_length(self, examples: Sequence[Item]) -> Assignment:
        widths = [max(map(len, one.sequences), default=len(one)) for one in examples]

        def groups(most_tokens: float) -> list[list[int]]:
            return group_by_length(widths, self.micro_size, most_tokens)

        batches = groups(math.inf)
        count = math.ceil(len(batches) / self.data_size) * self.data_size
        if self.data_size > 1:  # Split the largest, so that no rank is left without work.
            budgets = range(self.micro_size * max(widths, default=0))
            budget = bisect.bisect_left(budgets, True, key=lambda n: len(groups(n)) <= count)
            batches = groups(budget)
        batches.sort(key=lambda batch: -len(batch) * widths[batch[0]])
        rounds = self._in_rounds(batches + [[] for _ in range(count - len(batches))])
        # Alternate the direction, or the first rank would get the largest of every round.
        return [batches[:: (-1) ** number] for number, batches in enumerate(rounds)]

    def _in_rounds(self, batches: Batches) -> Assignment:
        size = self.data_size
        return [batches[start : start + size] for start in range(0, len(batches), size)]

    def _assign_padded(self, lengths: list[int]) -> Assignment:
        """Put examples of similar length together, which leaves the least padding."""
        order = sorted(range(len(lengths)), key=lambda position: -lengths[position])
        size = self.micro_size * self.data_size
        rounds = [order[start : start + size] for start in range(0, len(order), size)]
        return [[one[rank :: self.data_size] for rank in range(self.data_size)] for one in rounds]


def _time_of(assignment: Assignment, costs: Costs) -> int:
    """Return the step's time. Each round takes as long as its slowest rank."""
    return sum(max(sum(costs.times[i] for i in batch) for batch in one) for one in assignment)
