"""Train large models on DeepSpeed, with results that do not depend on the hardware.

Only the names in `__all__` are public. Each is loaded on first use, so that `dstrain --help` does
not wait for torch.
"""

import importlib
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dstrain.checkpoint.exporter import export
    from dstrain.config.options import RunConfig
    from dstrain.core.distributed.ranks import shutdown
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
    "shutdown",
    "spawn",
    "train",
]

# Each name's module, and the module that it had in the first release and still imports from.
_HOMES = {
    "Callback": ("core.protocols", "protocols"),
    "Context": ("workflows.trainer.custom.task", "custom.task"),
    "Progress": ("core.protocols", "protocols"),
    "RunConfig": ("config.options", None),
    "Task": ("workflows.trainer.custom.task", "custom.task"),
    "TrainResult": ("workflows.run", "running"),
    "Trainer": ("workflows.trainer.trainer", "trainer"),
    "UserError": ("core.errors", "errors"),
    "World": ("core.distributed.world", "distributed.world"),
    "check": ("workflows.check.run", "checking.run"),
    "evaluate": ("workflows.finetune.inference", "scoring"),
    "export": ("checkpoint.exporter", "checkpoint.export"),
    "predict": ("workflows.finetune.inference", "scoring"),
    "profile": ("workflows.profile.run", "profiling.run"),
    "shutdown": ("core.distributed.ranks", None),
    "spawn": ("core.distributed.spawning", "distributed.spawning"),
    "train": ("workflows.finetune.run", "finetune"),
}
_FORMER_HOMES = {name: f"dstrain.{former}" for name, (_, former) in _HOMES.items() if former}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'dstrain' has no attribute {name!r}")
    return getattr(importlib.import_module(f"dstrain.{_HOMES[name][0]}"), name)


class _FormerModules:
    """Imports a module of the first release, which holds only the public names that it defined."""

    def find_spec(self, name: str, *_: Any) -> ModuleSpec | None:
        is_former = any(f"{home}.".startswith(f"{name}.") for home in _FORMER_HOMES.values())
        return ModuleSpec(name, self, is_package=True) if is_former else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        names = (name for name, home in _FORMER_HOMES.items() if home == module.__name__)
        vars(module).update({name: __getattr__(name) for name in names})


sys.meta_path.append(_FormerModules())  # It comes last, so real modules are found first.
