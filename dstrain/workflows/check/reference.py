"""The reference runs on one device, in fp32, one example at a time, with the model's own forward.

It takes its model from the loader and its examples from the data, and none of the run's code for
micro-batch scheduling, packing, losses or gradients.
"""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from dstrain.checkpoint.adapter import plain_name
from dstrain.core.tensors import Placement
from dstrain.data.examples import Item
from dstrain.models.loading import ModelLoader
from dstrain.models.model_spec import ModelSpec
from dstrain.models.plain import PlainModel
from dstrain.models.teacher import teacher_of


@dataclass(frozen=True)
class PlainStep:
    shares: Tensor  # [examples], each one's part of the step's loss
    gradient: dict[str, Tensor]


class Reference:
    def __init__(self, spec: ModelSpec, device: torch.device, router_loss_weight: float) -> None:
        model, conversion = ModelLoader(spec, Placement(device), dequantises=True)(torch.float32)
        self.model, self.randomly_initialised = model.to(device).eval(), conversion.new
        self.parameters = {plain_name(name): p for name, p in self.model.named_parameters()}
        self.ref_log_probs: dict[int, list[float]] = {}  # They are by the id of an example.
        self._task = spec.task
        self._plain = PlainModel(self.model, spec, device, router_loss_weight, {}, model=self.model)
        if taught_by := teacher_of(spec):
            teacher = Reference(taught_by, device, 0).model
            self._plain = replace(self._plain, teacher=teacher.requires_grad_(False))

    @torch.no_grad()
    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])

    def scores(self, steps: Sequence[Sequence[Item]], spec: ModelSpec) -> dict[int, list[float]]:
        """Return the log-probabilities that each example needs of a reference, by its id."""
        scores = {}
        for step in steps:
            needed = spec.task.needing_references(spec, step)
            for index, example in enumerate(step):
                sequences = (one for item in needed[index :: len(step)] for one in item.sequences)
                scores[id(example)] = [-float(self.losses(one).double().sum()) for one in sequences]
        return scores

    @torch.no_grad()
    def losses(self, example: Any, model: Any = None) -> Tensor:
        """Return the loss of each target, in this model or in another of its kind."""
        with _in_full_precision():
            plain = replace(self._plain, forward=model or self.model, model=model or self.model)
            return self._task.plain_losses(plain, example).cpu()

    def step(self, examples: Sequence[Any], rounded: bool = False) -> PlainStep:
        """Compute a step's loss and gradient; with `rounded` in bf16, to measure rounding noise."""
        dtype = torch.bfloat16 if rounded else None
        weights = {
            name: p.detach().to(dtype=dtype).requires_grad_(p.requires_grad)
            for name, p in self.model.named_parameters()
        }

        def forward(**inputs: Any) -> Any:
            return torch.func.functional_call(self.model, weights, (), inputs)

        plain, shares = replace(self._plain, forward=forward, references=self.ref_log_probs), []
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
    """Turn TF32 off, which --tf32 turns on for the whole process."""
    asked = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(asked)
