"""A plan holds every decision about a run, and is made before any weight is loaded."""

import math
from dataclasses import dataclass, field
from typing import Any, Self

from dstrain.config.ds.ds_config import ZERO, DSConfig
from dstrain.config.options import Precision, RunConfig
from dstrain.config.planning.batch import Batch
from dstrain.config.planning.breakdown import Memory
from dstrain.config.planning.settings import Backend
from dstrain.core.distributed.mesh import Mesh

# Each size's key in the DeepSpeed config, and DeepSpeed's default for it.
_SIZES = {
    "reduce_bucket": ("reduce_bucket_size", 500_000_000),
    "sub_group": ("sub_group_size", 1_000_000_000),
    "prefetch_bucket": ("stage3_prefetch_bucket_size", 50_000_000),
    "largest_persistent": ("stage3_param_persistence_threshold", 100_000),
    "all_persistent": ("stage3_model_persistence_threshold", 2**63),
    "most_live": ("stage3_max_live_parameters", 1_000_000_000),
    "reuse_distance": ("stage3_max_reuse_distance", 1_000_000_000),
}


@dataclass(frozen=True)
class Sharding:
    """This says how ZeRO shards a run; the defaults describe DDP. Sizes are in elements."""

    stage: int = 0  # ZeRO's
    optimizer_offload: str | None = None  # "cpu" or "nvme"
    param_offload: str | None = None
    uses_autocast: bool = True  # If not, the weights are held in the run's precision.
    accumulates_in_fp32: bool = False
    overlaps_communication: bool = False
    reduce_bucket: int = 0
    sub_group: int = 0
    prefetch_bucket: int = 0
    largest_persistent: int = 0  # ZeRO-3 leaves parameters up to this size gathered,
    all_persistent: int = 0  # as long as their total stays below this.
    reuse_distance: int = 0
    most_live: int = 0  # ZeRO-3 stops prefetching while this many are gathered.

    @classmethod
    def of(cls, ds: DSConfig | None, backend: str) -> Self:
        if ds is None or backend != "deepspeed":
            return cls()
        written = {name: ds.literal(f"{ZERO}.{key}") for name, (key, _) in _SIZES.items()}
        return cls(
            ds.stage,
            ds.offload_device("optimizer"),
            ds.offload_device("param"),
            bool(ds.literal("torch_autocast.enabled")),
            ds.literal("data_types.grad_accum_dtype") in ("fp32", "float32", "float"),
            bool(ds.literal(f"{ZERO}.overlap_comm")),
            **{name: _SIZES[name][1] if size is None else size for name, size in written.items()},
        )

    @property
    def shards_weights(self) -> bool:
        return self.stage == 3

    @property
    def offloads(self) -> dict[str, str]:
        """Return the device of each thing that is offloaded, "optimizer" or "param"."""
        devices = {"optimizer": self.optimizer_offload, "param": self.param_offload}
        return {what: device for what, device in devices.items() if device}

    def __str__(self) -> str:
        offloads = (f"{what} offload to {device}" for what, device in self.offloads.items())
        return ", ".join([f"DeepSpeed ZeRO-{self.stage}", *offloads]) if self.stage else "DDP"


@dataclass(frozen=True)
class Tradeoffs:
    """These settings trade memory against time. None of them changes the result."""

    checkpointed_layers: int = 0  # the first this many use activation checkpointing
    feed_forward_tiles: int = 1  # the tiles in which those layers run their MLP
    offloads_activations: bool = False  # the inputs of those layers wait in host memory
    reduces_once: bool = False  # ZeRO-2 and 3 hold full gradients until a step's last micro-batch
    kept_parameters: int = 0  # the elements that ZeRO-3 leaves gathered all through a step
    reuses_memory: bool = True  # a CPU rank keeps what it frees, instead of giving it back
    saves_in_background: bool = True  # a checkpoint is copied, and written while training goes on


@dataclass(frozen=True)
class Plan:
    options: RunConfig
    backend: Backend
    precision: Precision
    mesh: Mesh
    batch: Batch
    total_steps: int
    warmup_steps: int
    ds: DSConfig | None  # the DeepSpeed config as the engine gets it, with origins
    notices: tuple[str, ...]
    sharding: Sharding = field(default_factory=Sharding)
    tradeoffs: Tradeoffs = Tradeoffs()
    is_users_module: bool = False
    memory: Memory | None = None  # the estimate, once the plan has been sized
    reason: str | None = None  # why this layout, if it was left open

    @property
    def ds_config(self) -> dict[str, Any] | None:
        return self.ds.tree if self.ds else None

    @property
    def layout(self) -> str:
        """Return how the model is sharded and split, in words."""
        return ", ".join(filter(None, (str(self.sharding), str(self.mesh))))

    @property
    def casts_weights(self) -> bool:
        """Return whether the model is held in half precision. If not, autocast does the casting."""
        return self.precision != "fp32" and not self.sharding.uses_autocast

    @property
    def casts_frozen(self) -> bool:
        """Return whether frozen weights are held in half precision. DDP leaves a user's alone."""
        is_cast_by_ddp = self.precision != "fp32" and not (
            self.sharding.stage or self.is_users_module
        )
        return self.casts_weights or is_cast_by_ddp

    @property
    def evaluation_limit(self) -> int | None:
        """Return the most examples of a data set that an evaluation in training uses, or None."""
        batches = 1 if self.options.fast_dev_run else self.options.max_eval_batches
        return batches and batches * self.batch.global_size

    def every(self, steps: float | None) -> int | None:
        """Return an interval such as --save_steps in steps. Below 1, it is a share of the run."""
        if steps is None or steps >= 1:
            return None if steps is None else int(steps)
        return max(1, math.ceil(round(steps * self.total_steps, 9)))

    @property
    def rate_factor(self) -> float:
        """Return the factor that scales the learning rate to the global batch size."""
        size, power = self.batch.global_size, 0.5 if self.options.lr_scaling == "sqrt" else 1.0
        return float((size / (self.options.lr_reference_batch_size or size)) ** power)

    def describe_rate(self, own: float | None = None) -> str:
        """Return the peak learning rate as it will be applied, and what it is scaled from."""
        rate, factor = self.options.learning_rate if own is None else own, self.rate_factor
        scaling = f" ({rate:g} x {factor:.3g}, for this batch size)" if factor != 1 else ""
        return f"{rate * factor:g}{scaling}"
