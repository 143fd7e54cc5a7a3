"""Casts a checkpoint's weights for an export, and refuses those that are not finite."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dstrain.checkpoint.stored import LazyTensor, StoredTensor
from dstrain.core.errors import UserError


@dataclass(frozen=True)
class Cast(LazyTensor):
    """Reads a stored or merged weight in the dtype of the export."""

    name: str
    weight: Any
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read_full(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        tensor: torch.Tensor = self.weight.read_full(dtype or self.dtype)
        if _is_finite(tensor):
            return tensor
        stored = self.weight.read_full(torch.float32)
        if (stored.isfinite() & ~tensor.isfinite()).any():
            raise UserError(
                f"{self.name} would not be finite: it reaches {stored.abs().max():.3g}, which "
                f"overflows {str(tensor.dtype).removeprefix('torch.')}\n"
                "Run `dstrain export` with --dtype bf16 or fp32, and check that the run did not "
                "diverge."
            )
        if isinstance(self.weight, StoredTensor) and not self.weight.was_trained:
            return tensor  # The source model has it like this, as in a mask of -inf.
        raise _diverged(self.name)


def cast_weights(weights: Mapping[str, Any], dtype: torch.dtype) -> dict[str, LazyTensor]:
    """Return the weights lazily cast. Integer, boolean and complex ones keep their dtype."""
    return {
        name: Cast(name, weight, tuple(weight.shape), dtype)
        if getattr(weight, "dtype", dtype).is_floating_point
        else weight
        for name, weight in weights.items()
    }


def check_statistics(buffers: Mapping[str, LazyTensor]) -> None:
    """Refuse non-finite BatchNorm statistics, which even a skipped update can leave behind."""
    for name, buffer in buffers.items():
        if name.endswith(("running_mean", "running_var")) and not _is_finite(buffer.read_full()):
            raise _diverged(name)


def _is_finite(tensor: torch.Tensor) -> bool:
    """Check only the minimum and maximum, because isfinite() would allocate a full mask."""
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _diverged(name: str) -> UserError:
    return UserError(
        f"{name} is not finite, so the run has diverged and its model is not exported\n"
        "Export an earlier checkpoint, or check the data and train with a lower --learning_rate."
    )
