"""Adding up named sums over the ranks."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch
import torch.distributed as dist
from torch import Tensor

from dstrain.core.distributed.ranks import Ranks

_NUMBERS = "numbers"


@dataclass
class MetricReducer:
    """Takes one collective, once the names are known. A rank need not have them all."""

    ranks: Ranks
    _sizes: dict[str, int] = field(default_factory=dict)

    def __call__(self, sums: Mapping[str, Tensor]) -> dict[str, list[float]]:
        if self.ranks.mesh.data.size == 1:
            return {name: sums[name].flatten().double().tolist() for name in sorted(sums)}
        news = {name: sums[name].numel() for name in sums.keys() - self._sizes.keys()}
        flat = torch.zeros(
            1 + sum(self._sizes.values()), dtype=torch.float64, device=self.ranks.device
        )
        sizes = [1, *self._sizes.values()]
        any_news, *parts = flat.split(sizes)
        any_news.fill_(bool(news))
        for name, part in zip(self._sizes, parts, strict=True):
            if name in sums:
                part.copy_(sums[name].detach().flatten())
        dist.all_reduce(flat, group=self.ranks.mesh.data.group)
        any_news, *parts = flat.cpu().split(sizes)
        if not any_news:
            return {name: part.tolist() for name, part in zip(self._sizes, parts, strict=True)}
        for theirs in self.ranks.gather(news):
            self._sizes = dict(sorted((self._sizes | theirs).items()))
        return self(sums)

    def of_groups(
        self, groups: Mapping[str, Mapping[str, Tensor]], numbers: Sequence[float]
    ) -> tuple[dict[str, dict[str, list[float]]], list[float]]:
        """Several sets of sums, and some plain numbers, in that same one collective."""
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
    """In fp64 and on the device, so that nothing waits for it."""
    for name, value in sums.items():
        exact = value.detach().double()
        totals[name] = totals[name] + exact if name in totals else exact
