"""How a plan shards weights, gradients and optimizer state, whichever engine carries it out."""

from dataclasses import dataclass
from typing import Self

from dstrain.config.ds.ds_config import ZERO, DSConfig

# Each size's key in the DeepSpeed config, and DeepSpeed's default for it.
_SIZES = {
    "reduce_bucket": ("reduce_bucket_size", 500_000_000),
    "sub_group": ("sub_group_size", 1_000_000_000),
    "prefetch_bucket": ("stage3_prefetch_bucket_size", 50_000_000),
    "largest_persistent": ("stage3_param_persistence_threshold", 100_000),
    "all_persistent": ("stage3_model_persistence_threshold", 2**63),
    "reuse_distance": ("stage3_max_reuse_distance", 1_000_000_000),
}


@dataclass(frozen=True)
class Sharding:
    """The defaults describe DDP, which shards nothing. Sizes are in elements."""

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
