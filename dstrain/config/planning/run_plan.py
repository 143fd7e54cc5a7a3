"""A plan: every decision about a run, made before any weight is loaded."""

from dataclasses import dataclass, field
from typing import Any

from dstrain.config.ds.ds_config import DSConfig
from dstrain.config.options import Precision, RunConfig
from dstrain.config.planning.batch import Batch
from dstrain.config.planning.breakdown import Memory
from dstrain.config.planning.settings import Backend
from dstrain.config.planning.sharding import Sharding
from dstrain.core.distributed.mesh import Mesh


@dataclass(frozen=True)
class Tradeoffs:
    """How memory and time are traded for each other. None of it changes what is learnt."""

    checkpointed_layers: int = 0  # the first this many recompute their activations
    feed_forward_tiles: int = 1  # the pieces in which those layers run their feed-forward part
    reduces_once: bool = False  # ZeRO-2 and 3 hold whole gradients until a step's last micro-batch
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
    memory: Memory | None = None  # the estimate, once the plan has been sized
    reason: str | None = None  # why this layout, if it was left open

    @property
    def ds_config(self) -> dict[str, Any] | None:
        return self.ds.tree if self.ds else None

    @property
    def casts_weights(self) -> bool:
        """Return whether the model is held in half precision. If not, autocast does the casting."""
        return self.precision != "fp32" and not self.sharding.uses_autocast

    @property
    def evaluation_limit(self) -> int | None:
        """The most examples of a data set that an evaluation during training takes."""
        batches = 1 if self.options.fast_dev_run else self.options.max_eval_batches
        return batches and batches * self.batch.global_size

    @property
    def rate_factor(self) -> float:
        """What the learning rate is scaled by, for the size of the global batch."""
        size, power = self.batch.global_size, 0.5 if self.options.lr_scaling == "sqrt" else 1.0
        return float((size / (self.options.lr_reference_batch_size or size)) ** power)

    def describe_rate(self, own: float | None = None) -> str:
        """Return the peak learning rate as it will be applied, and what it is scaled from."""
        rate, factor = self.options.learning_rate if own is None else own, self.rate_factor
        scaling = f" ({rate:g} x {factor:.3g}, for this batch size)" if factor != 1 else ""
        return f"{rate * factor:g}{scaling}"
