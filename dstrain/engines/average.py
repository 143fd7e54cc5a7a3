"""This keeps an exponential moving average (EMA) of the weights, sharded as they are."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from dstrain.core.protocols import Slice

Owned = Iterable[tuple[str, Slice]]  # views of this rank's fp32 weights


class Average:
    """Every method takes the weights in the same order."""

    def __init__(self, decay: float, weights: Owned) -> None:
        self._decay = decay
        self.slices = [(name, replace(own, values=own.values.clone())) for name, own in weights]

    def update(self, weights: Owned) -> None:
        for (_, own), (_, average) in zip(weights, self.slices, strict=True):
            average.values.lerp_(own.values, 1 - self._decay)

    @torch.no_grad()
    def swap_with(self, weights: Owned) -> None:
        for (_, own), (_, average) in zip(weights, self.slices, strict=True):
            held = own.values.clone()
            own.values.copy_(average.values)
            average.values.copy_(held)

    def load(self, stored: Mapping[str, Any]) -> None:
        for name, own in self.slices:
            values = stored[name].read(own.start, own.values.numel(), stripes=own.stripes)
            own.values.copy_(values.view_as(own.values))
