"""Right-padding rows of unequal length into a [rows, longest] tensor, for unpacked tasks."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from dstrain.core.tensors import to_device


def padded(rows: Sequence[Any], filling: int, device: torch.device) -> torch.Tensor:
    table = np.full((len(rows), max(map(len, rows))), filling, np.int64)
    for line, row in zip(table, rows, strict=True):
        line[: len(row)] = row
    return to_device(table, device)


def masked_inputs(rows: Sequence[Any], pad: int, device: torch.device) -> dict[str, torch.Tensor]:
    mask = padded([np.ones(len(row)) for row in rows], 0, device)
    return {"input_ids": padded(rows, pad, device), "attention_mask": mask}
