"""Casting a checkpoint's weights for an export, which never holds a weight that is not finite."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from dstrain.checkpoint.stored import LazyTensor, StoredTensor
from dstrain.core.errors import UserError

_STATISTICS = ("running_mean", "running_var")


@dataclass(frozen=True)
class Cast(LazyTensor):
    """A stored or a merged weight, in the dtype of the export."""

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
            return tensor  # as its source has it, such as a mask of -inf
        raise _diverged(self.name)


def cast_weights(weights: Mapping[str, Any], dtype: torch.dtype) -> dict[str, LazyTensor]:
    """An integer, boolean or complex weight keeps its own dtype."""
    return {
        name: Cast(name, weight, tuple(weight.shape), dtype)
        if getattr(weight, "dtype", dtype).is_floating_point
        else weight
        for name, weight in weights.items()
    }


def check_statistics(buffers: Mapping[str, LazyTensor]) -> None:
    """One bad batch spoils BatchNorm's statistics, even though its update is skipped."""
    for name, buffer in buffers.items():
        if name.endswith(_STATISTICS) and not _is_finite(buffer.read_full()):
            raise _diverged(name)


def _is_finite(tensor: torch.Tensor) -> bool:
    """The extremes tell, and need no copy of the tensor."""
    return not tensor.numel() or bool(torch.stack(tensor.aminmax()).isfinite().all())


def _diverged(name: str) -> UserError:
    return UserError(
        f"{name} is not finite, so the run has diverged and its model is not exported\n"
        "Export an earlier checkpoint, or check the data and train with a lower --learning_rate."
    )
