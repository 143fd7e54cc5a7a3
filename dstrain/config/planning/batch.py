"""The global batch alone decides the result; its split into micro-batches is a layout choice."""

import math
from dataclasses import dataclass

from dstrain.config.ds.adoption import TRUE_BATCH_KEY
from dstrain.config.planning.facts import Machine, Position
from dstrain.config.planning.settings import Settings
from dstrain.core import limits
from dstrain.core.errors import UserError

DEFAULT_GLOBAL_BATCH = 32
# Beyond this many tokens a micro-batch costs more memory and runs no faster.
_SATURATING_TOKENS = {"cpu": 4096, "cuda": 16384}


@dataclass(frozen=True)
class Batch:
    global_size: int
    micro_size: int
    accumulation: int  # at most; packing often needs fewer micro-batches
    data_size: int

    @property
    def capacity(self) -> int:
        return self.micro_size * self.accumulation * self.data_size

    def __str__(self) -> str:
        split = f"{self.data_size} rank(s) x {self.accumulation} micro-batch(es)"
        split += f" x {self.micro_size}"
        if self.capacity == self.global_size:
            return f"{self.global_size} examples a step = {split}"
        return f"{self.global_size} examples a step, split unevenly into {split}"


def global_batch_size(settings: Settings, data_size: int, kept: int | None) -> tuple[int, str]:
    """Return the global batch size and its origin. `kept` is that of a resumed checkpoint."""
    options = settings.options
    stated = options.global_batch_size
    micro, accumulation = options.per_device_train_batch_size, options.gradient_accumulation_steps
    if kept and stated in (None, kept):
        return kept, "kept from the checkpoint"
    implied = micro * accumulation * data_size if micro and accumulation else None
    # DeepSpeed's three batch numbers may have been rounded up so that they multiply out.
    is_rounded = settings.ds and settings.ds.literal(TRUE_BATCH_KEY)
    if stated and implied and (implied < stated if is_rounded else implied != stated):
        names = ("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")
        raise UserError.listing(
            f"the batch sizes contradict each other: {micro} x {accumulation} x {data_size} "
            f"rank(s) is {implied}, not {stated}",
            [f"{settings.origin(name)} is {getattr(options, name)}" for name in names],
            'Leave out the accumulation steps, or make them "auto": they follow from the others.',
        )
    if stated:
        return stated, settings.origin("global_batch_size")
    if implied and implied > limits.BATCH_SIZE:
        raise UserError(
            f"{micro} x {accumulation} x {data_size} rank(s) is {implied:,} examples a step, and "
            f"the limit is {limits.BATCH_SIZE:,}\nLower --gradient_accumulation_steps."
        )
    if implied:
        return implied, "micro-batch size x accumulation x ranks"
    return DEFAULT_GLOBAL_BATCH, "the default global batch"


def micro_sizes(global_size: int, settings: Settings, longest: int, machine: Machine) -> list[int]:
    """Return the micro-batch sizes to choose from, the fastest first."""
    options = settings.options
    micro, accumulation = options.per_device_train_batch_size, options.gradient_accumulation_steps
    per_rank = math.ceil(global_size / machine.mesh.data.size)
    if micro or accumulation:
        return [micro or math.ceil(per_rank / (accumulation or 1))]
    sizes = [min(per_rank, max(1, _SATURATING_TOKENS[machine.device] // longest))]
    while sizes[-1] > 1:
        sizes.append(sizes[-1] * 3 // 4)
    return sizes


def split_batch(global_size: int, micro_size: int, settings: Settings, data_size: int) -> Batch:
    needed = math.ceil(global_size / (data_size * micro_size))
    # A resume on fewer ranks needs more accumulation than was asked for.
    accumulation = max(needed, settings.options.gradient_accumulation_steps or 0)
    return Batch(global_size, micro_size, accumulation, data_size)


def steps_for(epochs: float, examples: int, global_size: int, start: Position) -> int:
    """Return the step at which `epochs` are done. The last step of an epoch may be short."""
    per_epoch = math.ceil(examples / global_size)
    left_in_epoch = math.ceil(max(0, examples - start.offset) / global_size)
    behind = (start.epoch + 1) * per_epoch - left_in_epoch
    # Round first, because 0.07 * 100 is slightly over 7 in floating point.
    return start.step + math.ceil(round(epochs * per_epoch, 9)) - behind
