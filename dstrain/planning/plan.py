"""A plan: every decision about a run, made before any weight is loaded."""

from dataclasses import dataclass
from typing import Any

from dstrain.config.ds.document import Document
from dstrain.config.options import Precision, RunConfig
from dstrain.planning.batch import Batch
from dstrain.planning.settings import Backend


@dataclass(frozen=True)
class Plan:
    options: RunConfig
    backend: Backend
    precision: Precision
    batch: Batch
    total_steps: int
    warmup_steps: int
    document: Document | None  # the DeepSpeed config as the engine gets it, with origins
    notices: tuple[str, ...]

    @property
    def ds_config(self) -> dict[str, Any] | None:
        return self.document.tree if self.document else None

    @property
    def layout(self) -> str:
        if self.backend == "ddp" or self.document is None:
            return "DDP"
        devices = {what: self.document.offload_device(what) for what in ("optimizer", "param")}
        offloads = [f"{what} offload to {device}" for what, device in devices.items() if device]
        return ", ".join([f"DeepSpeed ZeRO-{self.document.stage}", *offloads])
