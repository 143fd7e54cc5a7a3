"""This keeps an exponential moving average (EMA) of the weights, sharded as they are."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import torch

from dstrain.core.protocols import Slice

Owned = Iterable[tuple[str, Slice]]  # views of this rank's fp32 weights


class Average:
    def __init__(self, decay: float, weights: Owned) -> None:
        self._decay = decay
        self.slices = {name: replace(own, values=own.values.clone()) for name, own in weights}

    def update(self, weights: Owned) -> None:
        for name, own in weights:
            self.slices[name].values.lerp_(own.values, 1 - self._decay)

    @torch.no_grad()
    def swap_with(self, weights: Owned) -> None:
        for name, own in weights:
            held = own.values.clone()
            own.values.copy_(self.slices[name].values)
            self.slices[name].values.copy_(held)

    def load(self, stored: Mapping[str, Any]) -> None:
        for name, own in self.slices.items():
            own.values.copy_(stored[name].read(own.start, own.values.numel()).view_as(own.values))
