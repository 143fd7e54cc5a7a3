"""Train large models on DeepSpeed, with results that do not depend on the hardware."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dstrain.checking.run import check
    from dstrain.checkpoint.export import export
    from dstrain.config.options import RunConfig
    from dstrain.custom.task import Context, Task
    from dstrain.distributed.spawning import spawn
    from dstrain.distributed.world import World
    from dstrain.errors import UserError
    from dstrain.finetune import train
    from dstrain.profiling.run import profile
    from dstrain.protocols import Callback, Progress
    from dstrain.running import TrainResult
    from dstrain.scoring import evaluate, predict
    from dstrain.trainer import Trainer

__version__ = "0.1.0"

__all__ = [
    "Callback",
    "Context",
    "Progress",
    "RunConfig",
    "Task",
    "TrainResult",
    "Trainer",
    "UserError",
    "World",
    "check",
    "evaluate",
    "export",
    "predict",
    "profile",
    "spawn",
    "train",
]

# Loaded on first use, so that `dstrain --help` does not wait for torch.
_HOMES = {
    "Callback": "dstrain.protocols",
    "Context": "dstrain.custom.task",
    "Progress": "dstrain.protocols",
    "RunConfig": "dstrain.config.options",
    "Task": "dstrain.custom.task",
    "TrainResult": "dstrain.running",
    "Trainer": "dstrain.trainer",
    "UserError": "dstrain.errors",
    "World": "dstrain.distributed.world",
    "check": "dstrain.checking.run",
    "evaluate": "dstrain.scoring",
    "export": "dstrain.checkpoint.export",
    "predict": "dstrain.scoring",
    "profile": "dstrain.profiling.run",
    "spawn": "dstrain.distributed.spawning",
    "train": "dstrain.finetune",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dstrain' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
