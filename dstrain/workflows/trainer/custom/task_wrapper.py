"""Adapt a user's Task to the loop. Means become sums, which add up over any split of a step."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dstrain.core.errors import UserError
from dstrain.core.protocols import Metrics, Sums, Task
from dstrain.workflows.trainer.custom.batch_loaders import WEIGHT, MicroBatch
from dstrain.workflows.trainer.custom.batches import cast, describe
from dstrain.workflows.trainer.custom.flop_counter import ExampleFlops
from dstrain.workflows.trainer.custom.norms import BatchNorms
from dstrain.workflows.trainer.custom.task import Task as UsersTask

_RESERVED = ("step", "epoch", "grad_norm", "learning_rate", "num_examples", "examples_per_second")


@dataclass(frozen=True)
class TaskWrapper(Task):
    task: UsersTask
    model: nn.Module  # It is the user's one module, or a ModuleDict of several.
    metrics: Mapping[str, Any]
    dtype: torch.dtype | None  # Batches are cast to it. It is None if the task casts them.
    phase: str | None  # It is None in evaluation.
    norms: BatchNorms
    _flops: ExampleFlops = field(default_factory=ExampleFlops)

    def sums(self, model: nn.Module, batch: MicroBatch) -> Sums:
        step = self.task.train_step if self.phase else self.task.evaluate_step
        self.norms.is_dummy = not batch.size
        context = replace(batch.context, phase=self.phase)
        with self._training_only(model), self._flops.counting(batch.size if self.phase else 0):
            returned = step(self.model, self._data(batch), context)
        named = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        losses = {}
        if self.phase or "loss" in named:
            loss = _scalar(named.pop("loss", None), "the loss", model.training)
            losses[WEIGHT] = loss.float() * batch.weight if batch.weight else _zeroed(loss, model)
        if not self.phase and (absent := self.metrics.keys() - named.keys()):
            raise UserError(
                f"the metric {min(absent)} never appears: the step returns "
                f"{', '.join(named) or 'only a loss'}\nReturn its arguments under that name."
            )
        sums = {name: self._sum(name, value, batch) for name, value in named.items()}
        metrics = {name: total for name, total in sums.items() if total is not None}
        return Sums(losses, metrics, self._flops.of(batch.size))

    def predict(self, model: nn.Module, batch: MicroBatch) -> Any:
        with self._training_only(model):
            return self.task.predict_step(self.model, self._data(batch), batch.context)

    def compute_metrics(self, metrics: Mapping[str, Sequence[float]]) -> Metrics:
        values = super().compute_metrics(metrics)
        for name, metric in self.metrics.items():
            if self.phase is None and _is_stateful(metric):
                values |= _flattened(name, metric.compute())  # This gathers every rank's state.
                metric.reset()
        return values

    def _data(self, batch: MicroBatch) -> Any:
        return cast(batch.data, self.dtype) if self.dtype else batch.data

    def _sum(self, name: str, value: Any, batch: MicroBatch) -> Tensor | None:
        metric = self.metrics.get(name)
        if name in _RESERVED:
            raise UserError(f"the log already has a field {name}\nGive that metric another name.")
        if not batch.size or (_is_stateful(metric) and self.phase):
            return None
        with torch.no_grad():
            if metric is not None and _is_stateful(metric):
                metric.update(*value)
                return None
            value = value if metric is None else metric(*value)
            total, count = value if isinstance(value, tuple) else (value, batch.size)
            total = _scalar(total, f"the metric {name}").double()
            total = total if isinstance(value, tuple) else total * count
            return torch.stack([_on(batch.device, part) for part in (total, count)])

    @contextlib.contextmanager
    def _training_only(self, model: nn.Module) -> Iterator[None]:
        """In one model's phase, put any others in its mode and keep gradients out of them."""
        others = [] if model is self.model else [m for m in self.model.children() if m is not model]
        held = [p for other in others for p in other.parameters() if p.requires_grad]
        for other in others:
            if other.training != model.training:
                other.train(model.training)
        try:
            for parameter in held:
                parameter.requires_grad_(False)
            yield
        finally:
            for parameter in held:
                parameter.requires_grad_(True)


def _zeroed(loss: Tensor, model: nn.Module) -> Tensor:
    """Return a loss that joins the backward pass and adds zero, even if `loss` is NaN."""
    zero = loss.float().nan_to_num() * 0

    def clean_this_pass(_: Tensor) -> None:
        clean = partial(torch.nan_to_num, posinf=0.0, neginf=0.0)
        for hook in [p.register_hook(clean) for p in model.parameters() if p.requires_grad]:
            torch.autograd.Variable._execution_engine.queue_callback(hook.remove)

    if zero.requires_grad:
        zero.register_hook(clean_this_pass)
    return zero


def _scalar(value: Any, what: str, needs_gradient: bool = False) -> Tensor:
    try:
        tensor = torch.as_tensor(value)
    except (TypeError, ValueError, RuntimeError):
        tensor = torch.empty(0)
    if tensor.numel() != 1:
        raise UserError(
            f"{what} is {describe(value)}, not a scalar\nReturn its mean over the batch."
        )
    if needs_gradient and not tensor.requires_grad:
        raise UserError(
            f"{what} does not depend on any trained weight\nLook for detach() or item() in it."
        )
    return tensor.reshape(())


def _on(device: torch.device, number: Any) -> Tensor:
    """Return a number as an fp64 scalar on the device. A copy from the host would wait for it."""
    if isinstance(number, Tensor) and (number.device == device or not number.is_cpu):
        return number.to(device, torch.float64)
    return torch.full((), float(number), dtype=torch.float64, device=device)


def _is_stateful(metric: Any) -> bool:
    return hasattr(metric, "update") and hasattr(metric, "compute")


def _flattened(name: str, value: Any) -> Metrics:
    if not isinstance(value, Mapping):
        numbers = torch.as_tensor(value).flatten().tolist()
        if len(numbers) == 1:
            return {name: float(numbers[0])}
        value = dict(enumerate(numbers))
    parts = (_flattened(f"{name}_{key}", part) for key, part in value.items())
    return {key: number for part in parts for key, number in part.items()}
