"""Reads torch's pickles with `weights_only`, so that nothing in them is ever executed."""

from pathlib import Path
from typing import Any

import torch
from torch import serialization

from dstrain.checkpoint.manifest import Damaged
from dstrain.core.errors import UserError, first_line

# DeepSpeed pickles these beside its tensors. Only their attributes are needed, and not their code.
_DEEPSPEEDS_CLASSES = (
    "deepspeed.runtime.fp16.loss_scaler.LossScaler",
    "deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler",
    "deepspeed.runtime.zero.config.ZeroStageEnum",
    "deepspeed.utils.tensor_fragment.fragment_address",
)


class _Inert:
    def __init__(self, *_: Any) -> None: ...


def load_pickle(file: Path) -> Any:
    """Return the file's content. Its tensors are memory-mapped, and take no memory until read."""
    if not file.is_file():
        raise Damaged(f"{file.name} is missing")
    try:
        with serialization.safe_globals([(_Inert, name) for name in _DEEPSPEEDS_CLASSES]):
            if not (others := serialization.get_unsafe_globals_in_checkpoint(file)):
                return torch.load(file, "cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged archive or pickle can fail in any way.
        raise Damaged(f"{file.name} cannot be read safely: {first_line(error)}") from None
    raise UserError(
        f"{file} asks for {', '.join(sorted(others))}, and loading that could run any code\n"
        "Name a checkpoint that holds only tensors. Nothing in this one was executed."
    )
