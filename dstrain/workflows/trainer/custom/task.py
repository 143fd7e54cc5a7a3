"""`dstrain.Task`: the steps that a user writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dstrain.workflows.trainer.custom.batches import call_model, without_target


@dataclass(frozen=True)
class Context:
    """Where in the run a step is called."""

    step: int
    """In training, the step being taken, from 1. Otherwise the steps taken so far."""
    epoch: int
    """The epochs that are complete."""
    split: str
    """The name of the data set that the batch is from."""
    phase: str | None = None
    """In training, the name of the model that is being updated."""


class Task:
    """What is learnt from a batch. Subclass it, and override `train_step` and what else you need.

    A step sees a part of the global batch, on the device, and needs to know nothing of ranks.
    """

    def train_step(self, model: Any, batch: Any, context: Context) -> Tensor | Mapping[str, Any]:
        """Return the batch's mean loss, or a mapping of "loss" and metrics.

        A metric is a mean over the batch's examples or a pair of a sum and its count. Under the
        name of one of the Trainer's `metrics`, it is the tuple of arguments for that.
        """
        raise NotImplementedError(f"{type(self).__name__} has no train_step")

    def evaluate_step(self, model: Any, batch: Any, context: Context) -> Tensor | Mapping[str, Any]:
        """The same without gradients, and "loss" may be left out. By default, `train_step`."""
        return self.train_step(model, batch, context)

    def predict_step(self, model: Any, batch: Any, context: Context) -> Any:
        """Return an output for each example: a tensor, a list, or a tuple or mapping of them."""
        return call_model(model, without_target(model, batch))

    def weight(self, batch: Any) -> float | None:
        """What the loss is a mean over, such as the batch's tokens. None means its examples."""
        return None
