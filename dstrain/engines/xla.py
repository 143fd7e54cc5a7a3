"""The plain engine on one XLA device, which runs a graph for each micro-batch and each update."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils import swap_tensors

from dstrain.core.distributed import xla
from dstrain.core.tensors import Placement
from dstrain.engines.ddp import DDPBackend, DDPEngine, PlainInference
from dstrain.engines.loss_scale import LossScale
from dstrain.engines.optim.optimizers import describe_torch_optimizer, torch_optimizer

T = TypeVar("T")


@functools.cache
def _autocast_attention() -> torch.library.Library:
    """Give XLA's autocast the rule for attention that the CPU's and CUDA's have."""

    def attention(*arguments: Any, **keywords: Any) -> Tensor:
        def cast(one: Any) -> Any:
            is_float = isinstance(one, Tensor) and one.is_floating_point()
            return one.to(torch.get_autocast_dtype("xla")) if is_float else one

        inputs = list(map(cast, arguments))
        with torch.autocast("xla", enabled=False):
            return F.scaled_dot_product_attention(*inputs, **keywords)

    library = torch.library.Library("aten", "IMPL")  # The rule lasts as long as this does.
    library.impl("scaled_dot_product_attention", attention, "AutocastXLA")
    return library


class XLABackend(DDPBackend):
    @property
    def optimizer_kernel(self) -> str:
        return describe_torch_optimizer(self.plan.options, may_fuse=False)

    def placement(self) -> Placement:
        return Placement()  # Loading on the device would compile a graph for every conversion.

    def inference(self, model: nn.Module) -> PlainInference:
        return _XLAInference(self.place(model).eval(), self.plan, self.ranks)

    def place(self, model: nn.Module) -> nn.Module:
        """Move the parameters in place. `to` would make new ones, and so untie tied weights."""
        device = self.ranks.device
        if self.plan.precision == "bf16":
            _autocast_attention()
        for one in model.parameters():
            if one.device != device:
                swap_tensors(one, nn.Parameter(one.detach().to(device), one.requires_grad))
        return model.to(device)

    def make_optimizer(self, model: nn.Module) -> Optimizer:
        return torch_optimizer(model, self.plan.options, may_fuse=False)

    def engine(self, model: nn.Module, optimizer: Optimizer, loss_scale: LossScale) -> DDPEngine:
        return _XLAEngine(model, optimizer, self.plan, self.ranks, loss_scale)


class _XLAInference(PlainInference):
    def infer(self, compute: Callable[[nn.Module], T]) -> T:
        output = super().infer(compute)
        xla.run_graph()
        return output


class _XLAEngine(DDPEngine):
    def infer(self, compute: Callable[[nn.Module], T]) -> T:
        xla.run_graph()  # What is pending would otherwise make this graph one of a kind.
        output = super().infer(compute)
        xla.run_graph()
        return output

    def forward(self, compute: Callable[[nn.Module], T], *, last: bool) -> T:
        xla.run_graph()
        return super().forward(compute, last=last)

    def backward(self, loss: Tensor) -> None:
        super().backward(loss)
        xla.run_graph()

    def _update(self, *hooks: Any) -> float:
        norm = super()._update(*hooks)
        xla.run_graph()
        return norm
