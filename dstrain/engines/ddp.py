"""In the DDP engine every rank holds the full model, and autocast lowers its fp32 weights."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer

from dstrain.checkpoint.stored import materialise
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.protocols import Entry, Slice
from dstrain.core.tensors import DTYPES, Placement
from dstrain.engines.base import COUNTERS, BaseEngine, plain_scalar, torch_scalar
from dstrain.engines.loss_scale import LossScale
from dstrain.engines.optim.eight_bit import finish_loading, state_to_save
from dstrain.engines.optim.optimizers import describe_torch_optimizer, torch_optimizer
from dstrain.engines.runner import Runner, set_training

T = TypeVar("T")
_CLIPPING_EPSILON = 1e-6  # that torch adds to the norm


@dataclass(frozen=True)
class DDPBackend:
    plan: Plan
    ranks: Ranks

    @property
    def optimizer_kernel(self) -> str:
        return describe_torch_optimizer(self.plan.options)

    def load(self, load_model: Callable[[torch.dtype], T], trains_base: bool) -> T:
        """Load a model in the compute precision, unless its own weights are to be trained."""
        with self.ranks.sync_errors():
            return load_model(torch.float32 if trains_base else DTYPES[self.plan.precision])

    def set_dtypes(self, model: nn.Module) -> None:
        """Hold the trained weights in fp32, and the frozen ones in the compute precision."""
        if self.plan.precision == "fp32":
            return
        is_loaded_in_fp32 = all(one.dtype.itemsize != 2 for one in model.parameters())
        for module in model.modules():
            for parameter in filter(Tensor.is_floating_point, module.parameters(recurse=False)):
                # On a CPU these norms refuse an fp32 input, unless their weights are in fp32 too.
                if parameter.requires_grad or isinstance(module, nn.LayerNorm | nn.GroupNorm):
                    parameter.data = parameter.data.float()
                elif is_loaded_in_fp32 and parameter.ndim > 1:
                    parameter.data = parameter.data.to(DTYPES[self.plan.precision])

    def placement(self) -> Placement:
        return Placement(self.ranks.device)

    def inference(self, model: nn.Module) -> "PlainInference":
        return PlainInference(model.to(self.ranks.device).eval(), self.plan, self.ranks)

    def build(self, build_model: Callable[[], T]) -> T:
        return build_model()

    def place(self, model: nn.Module) -> nn.Module:
        return model.to(self.ranks.device)

    def make_optimizer(self, model: nn.Module) -> Optimizer:
        return torch_optimizer(model, self.plan.options)

    def engine(self, model: nn.Module, optimizer: Optimizer, loss_scale: LossScale) -> "DDPEngine":
        return DDPEngine(model, optimizer, self.plan, self.ranks, loss_scale)


class PlainInference:
    def __init__(self, model: nn.Module, plan: Plan, ranks: Ranks) -> None:
        self._model, self._dtype, self._device = model, DTYPES[plan.precision], ranks.device.type

    def infer(self, compute: Callable[[nn.Module], T]) -> T:
        set_training(self._model, False)
        with torch.no_grad(), self.autocast():
            return compute(self._model)

    def autocast(self) -> AbstractContextManager[Any]:
        if self._dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self._device, self._dtype)


class DDPEngine(BaseEngine):
    is_replicated = True

    def __init__(
        self, model: nn.Module, optimizer: Optimizer, plan: Plan, ranks: Ranks, scale: LossScale
    ) -> None:
        super().__init__(model, plan, ranks, scale)
        self.optimizer = optimizer
        self._inference = PlainInference(model, plan, ranks)
        self._max_norm = plan.options.max_grad_norm
        self._max_value = plan.options.max_grad_value
        self._data = ranks.mesh.data
        if ranks.size > 1:
            self._runner = DistributedDataParallel(self._runner, gradient_as_bucket_view=True)
        self._loss: Tensor | None = None  # this rank's share of the step's loss

    def forward(self, compute: Callable[[nn.Module], T], *, last: bool) -> T:
        set_training(self.model, True)
        no_sync = nullcontext if last else getattr(self._runner, "no_sync", nullcontext)
        with no_sync(), self._inference.autocast():
            output: T = self._runner(compute)
        return output

    def infer(self, compute: Callable[[nn.Module], T]) -> T:
        return self._inference.infer(compute)

    def backward(self, loss: Tensor) -> None:
        self._loss = loss.detach() if self._loss is None else self._loss + loss.detach()
        # DDP averages gradients over the ranks, but these losses are shares that must be summed.
        loss.backward(torch.full_like(loss, self._data.size * self.loss_scale.value))

    def close(self) -> None:
        super().close()
        self._runner = Runner(self.model)
        self.model.zero_grad()

    def _owned(self, for_writing: bool) -> Iterator[tuple[str, Slice]]:
        return ((name, Slice(tuple(p.shape), 0, p.detach())) for name, p in self.trained.items())

    def _scaled_gradient(self, parameter: nn.Parameter) -> Tensor:
        return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad

    def _check_all_reduced(self) -> None:
        """Refuse an unused weight now; DDP notices a step later, when the ranks have diverged."""
        for name, parameter in self.trained.items():
            if parameter.grad is None and self.ranks.size > 1:
                raise UserError(
                    f"{name} got no gradient on rank {self.ranks.rank}\n"
                    "Freeze it, or set ddp_find_unused_parameters."
                )

    def _update(self, again: Callable[[], object], inspect: Callable[[], object]) -> float:
        self._check_all_reduced()
        inspect()
        norm = self._unscale_and_clip()
        if math.isfinite(norm) and isinstance(self.optimizer, torch.optim.LBFGS):
            self.optimizer.step(self._loss_closure(again))
        elif math.isfinite(norm):
            self.optimizer.step()
        self._clear()
        return norm

    def _unscale_and_clip(self) -> float:
        parameters = [p for p in self.trained.values() if p.grad is not None]
        gradients = [p.grad for p in parameters if p.grad is not None]
        if self.loss_scale.value != 1:
            for gradient in gradients:
                gradient /= self.loss_scale.value
        norm = total_norm(gradients)
        if self._max_norm and not float(norm) + _CLIPPING_EPSILON <= self._max_norm:
            nn.utils.clip_grads_with_norm_(parameters, self._max_norm, norm)
        if self._max_value:
            nn.utils.clip_grad_value_(parameters, self._max_value)
        return float(norm)

    def _loss_closure(self, again: Callable[[], object]) -> Callable[[], float]:
        def loss_with_gradient() -> float:
            if self._loss is None:  # The first call reuses the gradient of the step.
                self._clear()
                again()
                self._unscale_and_clip()
            (loss,) = self.ranks.all_reduce([self._loss], self._data)
            self._loss = None
            return loss

        return loss_with_gradient

    def _clear(self) -> None:
        for parameter in self.trained.values():
            parameter.grad = None
        self._loss = None

    def _trained_state(self) -> Iterator[Entry]:
        for name, parameter in self.trained.items():
            yield ("model", "parameters", name), (part := self.parts[parameter]).share(parameter)
            for key, value in state_to_save(self.optimizer, parameter).items():
                is_sliced = isinstance(value, Tensor) and key not in COUNTERS
                share = part.share(value) if is_sliced else plain_scalar(value)
                yield ("optimizer", "state", name, key), share

    def _load_trained(self, weights: Mapping[str, Any], state: Mapping[str, Any]) -> None:
        device = self.ranks.device
        for name, parameter in self.trained.items():
            parameter.copy_(weights[name].read_full())
            for key, stored in materialise(state.get(name, {}), device).items():
                value = torch_scalar(key, stored, self.optimizer, device)
                self.optimizer.state[parameter][key] = value
            finish_loading(self.optimizer, parameter)


def total_norm(gradients: list[Tensor]) -> Tensor:
    """Return the gradient norm. A CPU sums in fp64, or DDP would clip differently from ZeRO."""
    if gradients[0].device.type != "cpu":
        return nn.utils.get_total_norm(gradients)
    norms = [torch.linalg.vector_norm(gradient, dtype=torch.float64) for gradient in gradients]
    return torch.stack(norms).norm().float()
