"""Train large models on DeepSpeed, with results that do not depend on the hardware."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dstrain.checkpoint.exporter import export
    from dstrain.config.options import RunConfig
    from dstrain.core.distributed.spawning import spawn
    from dstrain.core.distributed.world import World
    from dstrain.core.errors import UserError
    from dstrain.core.protocols import Callback, Progress
    from dstrain.workflows.check.run import check
    from dstrain.workflows.finetune.inference import evaluate, predict
    from dstrain.workflows.finetune.run import train
    from dstrain.workflows.profile.run import profile
    from dstrain.workflows.run import TrainResult
    from dstrain.workflows.trainer.custom.task import Context, Task
    from dstrain.workflows.trainer.trainer import Trainer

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
    "Callback": "dstrain.core.protocols",
    "Context": "dstrain.workflows.trainer.custom.task",
    "Progress": "dstrain.core.protocols",
    "RunConfig": "dstrain.config.options",
    "Task": "dstrain.workflows.trainer.custom.task",
    "TrainResult": "dstrain.workflows.run",
    "Trainer": "dstrain.workflows.trainer.trainer",
    "UserError": "dstrain.core.errors",
    "World": "dstrain.core.distributed.world",
    "check": "dstrain.workflows.check.run",
    "evaluate": "dstrain.workflows.finetune.inference",
    "export": "dstrain.checkpoint.exporter",
    "predict": "dstrain.workflows.finetune.inference",
    "profile": "dstrain.workflows.profile.run",
    "spawn": "dstrain.core.distributed.spawning",
    "train": "dstrain.workflows.finetune.run",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dstrain' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
