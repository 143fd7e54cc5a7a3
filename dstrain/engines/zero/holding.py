"""Holding a step's gradients back, so that ZeRO-2 and 3 reduce them once."""

from collections.abc import Iterable
from functools import partial

from torch import Tensor, nn


class HeldGradients:
    """In fp32 whatever the weights are, so that the split into micro-batches changes no sum."""

    def __init__(self, parameters: Iterable[nn.Parameter]) -> None:
        self.is_holding = False
        self._sums: dict[nn.Parameter, Tensor] = {}
        self._hooks = []
        for parameter in parameters:
            self._hooks.append(parameter.register_hook(partial(self._give_back, parameter)))
            self._hooks.append(parameter.register_post_accumulate_grad_hook(self._take))

    @property
    def is_empty(self) -> bool:
        return not self._sums

    def close(self) -> None:
        while self._hooks:
            self._hooks.pop().remove()

    def _take(self, parameter: nn.Parameter) -> None:
        if self.is_holding and (gradient := parameter.grad) is not None:
            held, parameter.grad = self._sums.get(parameter), None
            self._sums[parameter] = gradient.float() if held is None else held.add_(gradient)

    def _give_back(self, parameter: nn.Parameter, gradient: Tensor) -> Tensor | None:
        if self.is_holding or parameter not in self._sums:
            return None
        return self._sums.pop(parameter).add_(gradient).to(gradient.dtype)
