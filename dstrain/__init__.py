"""Train large models on DeepSpeed, with results that do not depend on the hardware."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dstrain.checkpoint.export import export
    from dstrain.config.options import RunConfig
    from dstrain.errors import UserError
    from dstrain.scoring import evaluate, predict
    from dstrain.trainer import TrainResult, train

__all__ = ["RunConfig", "TrainResult", "UserError", "evaluate", "export", "predict", "train"]

# Loaded on first use, so that `dstrain --help` does not wait for torch.
_HOMES = {
    "RunConfig": "dstrain.config.options",
    "TrainResult": "dstrain.trainer",
    "UserError": "dstrain.errors",
    "export": "dstrain.checkpoint.export",
    "evaluate": "dstrain.scoring",
    "predict": "dstrain.scoring",
    "train": "dstrain.trainer",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dstrain' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
