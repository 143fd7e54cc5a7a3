"""Sums named metrics over the ranks, counting those that have the same examples once."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from dstrain.core.distributed.ranks import Ranks

_NUMBERS = "numbers"


@dataclass
class MetricReducer:
    """Sums tensors by name in one all-reduce, once the names are known. A rank may lack some."""

    ranks: Ranks
    _sizes: dict[str, int] = field(default_factory=dict)

    def __call__(self, sums: Mapping[str, Tensor]) -> dict[str, list[float]]:
        if self.ranks.size == 1:
            return {name: sums[name].flatten().double().tolist() for name in sorted(sums)}
        new_sizes = {name: sums[name].numel() for name in sums.keys() - self._sizes.keys()}
        sizes = [1, *self._sizes.values()]  # The first element counts the ranks with new names.
        flat = torch.zeros(sum(sizes), dtype=torch.float64, device=self.ranks.device)
        any_new, *parts = flat.split(sizes)
        any_new.fill_(bool(new_sizes))
        for name, part in zip(self._sizes, parts, strict=True):
            if name in sums and (self.ranks.mesh.is_first_of_its_examples or name == _NUMBERS):
                part.copy_(sums[name].detach().flatten())
        dist.all_reduce(flat)
        any_new, *parts = flat.cpu().split(sizes)
        if not any_new:
            return {name: part.tolist() for name, part in zip(self._sizes, parts, strict=True)}
        for theirs in self.ranks.gather(new_sizes):
            self._sizes = dict(sorted((self._sizes | theirs).items()))
        return self(sums)

    def of_groups(
        self, groups: Mapping[str, Mapping[str, Tensor]], numbers: Sequence[float]
    ) -> tuple[dict[str, dict[str, list[float]]], list[float]]:
        """Sum groups of named tensors, and every rank's plain numbers, in one all-reduce."""
        sums = {
            f"{index}/{name}": value
            for index, group in enumerate(groups.values())
            for name, value in group.items()
        }
        totals = self(sums | {_NUMBERS: torch.tensor(numbers, dtype=torch.float64)})
        numbers, grouped = totals.pop(_NUMBERS), [dict[str, list[float]]() for _ in groups]
        for key, total in totals.items():
            index, _, name = key.partition("/")
            grouped[int(index)][name] = total
        return dict(zip(groups, grouped, strict=True)), numbers


def add_into(totals: dict[str, Tensor], sums: Mapping[str, Tensor]) -> None:
    """Add `sums` to `totals` in fp64 and on the device, which avoids a host synchronisation."""
    for name, value in sums.items():
        exact = value.detach().double()
        totals[name] = totals[name] + exact if name in totals else exact
