"""`dstrain.Task`: the steps that a user writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from dstrain.workflows.trainer.custom.batches import call_model, without_target


@dataclass(frozen=True)
class Context:
    """Where in the run a Task's step is called.

    Attributes:
        step: In training, the step being taken, from 1. Otherwise, the steps taken so far.
        epoch: The number of epochs that are complete.
        split: The name of the data set that the batch is from.
        phase: In training, the name of the model that is being updated. Otherwise, None.

    Example:
        >>> def train_step(self, model, batch, context):
        ...     return self.losses[context.phase](model, batch)
    """

    step: int
    epoch: int
    split: str
    phase: str | None = None


class Task:
    """The loss, metrics and predictions for a batch. Subclass it, and override `train_step`.

    A step sees one micro-batch, on the device, and needs to know nothing of ranks.

    Example:
        >>> class Reconstruction(dstrain.Task):
        ...     def train_step(self, model, batch, context):
        ...         return F.mse_loss(model(batch), batch)
        >>> dstrain.Trainer(autoencoder, Reconstruction(), images).train()
    """

    def train_step(self, model: Any, batch: Any, context: Context) -> Tensor | Mapping[str, Any]:
        """Return the batch's mean loss, or a mapping of "loss" and metrics.

        A metric is a mean over the batch's examples or a pair of a sum and its count. Under the
        name of one of the Trainer's `metrics`, it is the tuple of arguments for that metric.

        Args:
            model: The Trainer's module, or a ModuleDict of several.
            batch: One micro-batch, as `collate_fn` made it.
            context: The step, the epoch, the split and the phase.
        """
        raise NotImplementedError(f"{type(self).__name__} has no train_step")

    def evaluate_step(self, model: Any, batch: Any, context: Context) -> Tensor | Mapping[str, Any]:
        """Return what `train_step` does, without gradients. Here "loss" may be left out."""
        return self.train_step(model, batch, context)

    def predict_step(self, model: Any, batch: Any, context: Context) -> Any:
        """Return an output for each example: a tensor, a list, or a tuple or mapping of them."""
        return call_model(model, without_target(model, batch))

    def weight(self, batch: Any) -> float | None:
        """Return the count that the loss is a mean over, such as tokens. None means examples."""
        return None
