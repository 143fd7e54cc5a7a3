"""The plain way: one device, fp32, one example at a time, and the model's own forward pass.

It takes its model from the loader and its examples from the data, and none of the run's code for
dealing, packing, losses or gradients.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dstrain.checkpoint.adapter import plain_name
from dstrain.data.examples import Item
from dstrain.models.loading import ModelLoader
from dstrain.models.model_spec import ModelSpec
from dstrain.models.plain import PlainModel


@dataclass(frozen=True)
class PlainStep:
    shares: Tensor  # each example's part of the step's loss
    gradient: dict[str, Tensor]


class Reference:
    def __init__(self, spec: ModelSpec, device: torch.device, router_loss_weight: float) -> None:
        model, conversion = ModelLoader(spec, contextlib.nullcontext)(torch.float32)
        self.model, self.drawn = model.to(device).eval(), conversion.new
        self.parameters = {plain_name(name): p for name, p in self.model.named_parameters()}
        self.anchors: dict[int, list[float]] = {}  # DPO's reference, by the id of a pair
        self._task, self._plain = (
            spec.task,
            PlainModel(self.model, spec, device, router_loss_weight, {}),
        )

    @torch.no_grad()
    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])

    def log_probabilities(self, example: Item) -> list[float]:
        return [-float(self.losses(one).double().sum()) for one in example.sequences]

    @torch.no_grad()
    def losses(self, example: Any, model: Any = None) -> Tensor:
        """Of each target, in this model or another of its kind."""
        with _in_full_precision():
            plain = replace(self._plain, forward=model or self.model)
            return self._task.plain_losses(plain, example).cpu()

    def step(self, examples: Sequence[Any], rounded: bool = False) -> PlainStep:
        """`rounded` computes it in bf16, to show how much of a difference rounding can make."""
        weights = {
            name: p.detach()
            .to(torch.bfloat16 if rounded else p.dtype)
            .requires_grad_(p.requires_grad)
            for name, p in self.model.named_parameters()
        }

        def forward(**inputs: Any) -> Any:
            return torch.func.functional_call(self.model, weights, (), inputs)

        plain, shares = replace(self._plain, forward=forward, references=self.anchors), []
        with _in_full_precision(), torch.enable_grad():
            for example in examples:
                share = self._task.plain_share(plain, example, examples)
                share.backward()
                shares.append(share.item())
        gradient = {
            plain_name(name): torch.zeros_like(weight) if weight.grad is None else weight.grad
            for name, weight in weights.items()
            if weight.requires_grad
        }
        return PlainStep(torch.tensor(shares, dtype=torch.float64), gradient)


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    """--tf32 holds for the whole process."""
    asked = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(asked)
