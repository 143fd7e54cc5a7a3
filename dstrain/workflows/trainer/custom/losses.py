"""The built-in Tasks: one for a loss function, and one for a model that returns its own loss."""

import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.core.errors import UserError
from dstrain.data.examples import IGNORED
from dstrain.workflows.trainer.custom.batches import (
    TARGET_KEYS,
    call_model,
    cast,
    inputs_and_target,
    without_target,
)
from dstrain.workflows.trainer.custom.task import Context, Task


class Supervised(Task):
    """Compute `loss(model(inputs), target)`. Only inputs are downcast, never the target."""

    def __init__(
        self, loss: Callable[..., Any], metrics: Collection[str], dtype: torch.dtype
    ) -> None:
        self._loss, self._metrics, self._dtype = loss, metrics, dtype
        settings = loss.keywords if isinstance(loss, functools.partial) else {}
        self._setting = lambda name: settings.get(name, getattr(loss, name, None))
        self.is_summed = self._setting("reduction") == "sum"

    def train_step(self, model: Any, batch: Any, context: Context) -> dict[str, Any]:
        inputs, target = inputs_and_target(batch)
        if target is None:
            raise UserError(
                f"the batch has {', '.join(map(str, batch))}, but no target for the loss\n"
                f"Call it one of {', '.join(TARGET_KEYS)}, or write a Task."
            )
        pair = (self._output(model, inputs), cast(target, torch.float32))
        return {"loss": self._loss(*pair), **dict.fromkeys(self._metrics, pair)}

    def predict_step(self, model: Any, batch: Any, context: Context) -> Any:
        return self._output(model, without_target(model, batch))

    def weight(self, batch: Any) -> float | None:
        """Return what torch's losses divide by: the targets that count, weighted by class."""
        target = inputs_and_target(batch)[1]
        if not isinstance(target, Tensor):
            return None
        if target.is_floating_point():
            return target.numel()
        ignored, weights = self._setting("ignore_index"), self._setting("weight")
        counted = target[target != (IGNORED if ignored is None else ignored)]
        is_function = getattr(self._loss, "func", None) in (F.cross_entropy, F.nll_loss)
        is_by_class = is_function or isinstance(self._loss, nn.CrossEntropyLoss | nn.NLLLoss)
        if is_by_class and isinstance(weights, Tensor):
            return float(weights.cpu()[counted.cpu()].sum())
        return len(counted)

    def _output(self, model: Any, inputs: Any) -> Any:
        output = call_model(model, cast(inputs, self._dtype))
        return cast(getattr(output, "logits", output), torch.float32)


class OwnLoss(Task):
    """The model returns the loss: alone, first in a tuple, or by name beside metrics."""

    def __init__(self, model: nn.Module, metrics: Collection[str]) -> None:
        self._metrics = metrics
        config = getattr(model, "config", None)
        can_generate = getattr(model, "can_generate", lambda: False)()
        self._shifts_labels = can_generate and not getattr(config, "is_encoder_decoder", False)

    def train_step(self, model: Any, batch: Any, context: Context) -> dict[str, Any]:
        output = call_model(model, batch)
        if not isinstance(output, Mapping):
            loss, *rest = output if isinstance(output, tuple) else (output,)
            output = {"loss": loss, "logits": next(iter(rest), None)}
        scalars = {
            name: value
            for name, value in output.items()
            if name == "loss" or isinstance(value, int | float) or getattr(value, "ndim", 1) == 0
        }
        if self._metrics and output.get("logits") is None:
            raise UserError(
                "the metrics need the model's output, but it returns only a loss\n"
                'Return it second in a tuple, or under "logits".'
            )
        pair = (output.get("logits"), inputs_and_target(batch)[1])
        return scalars | dict.fromkeys(self._metrics, pair)

    def predict_step(self, model: Any, batch: Any, context: Context) -> Any:
        output = call_model(model, batch)
        if isinstance(output, tuple) and getattr(output[0], "ndim", 1) == 0:
            return output[1] if len(output) == 2 else output[1:]
        return output.get("logits", output) if isinstance(output, Mapping) else output

    def weight(self, batch: Any) -> float | None:
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        if not isinstance(labels, Tensor) or labels.is_floating_point():
            return None
        targets = labels[..., 1:] if self._shifts_labels else labels
        return int((targets != IGNORED).count_nonzero())
