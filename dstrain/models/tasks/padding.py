"""Right-padding rows of unequal length into a [rows, width] tensor, for unpacked tasks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch

from dstrain.core.distributed import xla
from dstrain.core.tensors import to_device


@dataclass(frozen=True)
class Padding:
    """It pads to the longest row, or on an XLA device to that row's bucket."""

    device: torch.device
    positions: int | None = None  # The model has this many.

    @classmethod
    def of(cls, model: Any, device: torch.device) -> Self:
        return cls(device, getattr(model.config.get_text_config(), "max_position_embeddings", None))

    def __call__(self, rows: Sequence[Any], filling: int) -> torch.Tensor:
        width = max(map(len, rows))
        width = xla.bucket(width, self.positions) if self.device.type == "xla" else width
        table = np.full((len(rows), width), filling, np.int64)
        for line, row in zip(table, rows, strict=True):
            line[: len(row)] = row
        return to_device(table, self.device)

    def masked_inputs(self, rows: Sequence[Any], pad: int) -> dict[str, torch.Tensor]:
        mask = self([np.ones(len(row)) for row in rows], 0)
        return {"input_ids": self(rows, pad), "attention_mask": mask}
