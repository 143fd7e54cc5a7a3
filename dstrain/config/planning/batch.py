"""The global batch alone decides the result; its split into micro-batches is a layout choice."""

import math
from dataclasses import dataclass

from dstrain.config.ds.adoption import TRUE_BATCH_KEY
from dstrain.config.planning.facts import DataShape, Position
from dstrain.config.planning.settings import Settings
from dstrain.core import limits
from dstrain.core.distributed.mesh import Mesh
from dstrain.core.errors import UserError

DEFAULT_GLOBAL_BATCH = 32
SAMPLED_AT_ONCE = 64  # completions, by one rank
# Beyond this many tokens a micro-batch costs more memory and runs no faster.
_SATURATING_TOKENS = {"cpu": 4096, "cuda": 16384}
# More ranks would balance their work better, but each would read and pack more of the step.
_MOST_READERS = 64


@dataclass(frozen=True)
class Batch:
    global_size: int
    micro_size: int
    accumulation: int  # at most; packing often needs fewer micro-batches
    data_size: int
    completions: int = 0  # If each example is a prompt for these, the micro-batches hold them.

    @property
    def sequences(self) -> int:
        return self.global_size * (self.completions or 1)

    @property
    def capacity(self) -> int:
        return self.micro_size * self.accumulation * self.data_size

    @property
    def reading_group(self) -> int:
        """Return how many data-parallel ranks read the same examples, and share them out."""
        return max(size for size in range(1, _MOST_READERS + 1) if self.data_size % size == 0)

    def __str__(self) -> str:
        split = f"{self.data_size} rank(s) x {self.accumulation} micro-batch(es)"
        split += f" x {self.micro_size}"
        what = f"prompts x {self.completions} completions" if self.completions else "examples"
        if self.capacity == self.sequences:
            return f"{self.global_size} {what} a step = {split}"
        return f"{self.global_size} {what} a step, split unevenly into {split}"


def global_batch_size(
    settings: Settings, mesh: Mesh, kept: int | None, data: DataShape
) -> tuple[int, str]:
    """Return the global batch size and its origin. `kept` is that of a resumed checkpoint.

    An implied one counts every rank, so that no degree of parallelism changes it.
    """
    options, ranks, completions = settings.options, mesh.world_size, data.completions
    stated = options.global_batch_size
    micro, accumulation = options.per_device_train_batch_size, options.gradient_accumulation_steps
    if kept and stated in (None, kept):
        return kept, "kept from the checkpoint"
    if tokens := options.tokens_per_step:
        tokens, length = tokens * ranks**options.tokens_per_rank, data.mean_length or data.longest
        size = min(max(1, round(tokens / length)), limits.BATCH_SIZE)
        return size, f"{tokens:,} tokens a step over a mean length of {length:.1f}"
    implied = micro * accumulation * ranks if micro and accumulation else None
    product, each = f"{micro} x {accumulation} x {ranks} rank(s)", completions or 1
    if implied and stated and stated * each == implied // ranks * mesh.data.size:
        implied = stated * each  # Other trainers count only the data-parallel ranks.
    # DeepSpeed's three batch numbers may have been rounded up so that they multiply out.
    is_rounded = settings.ds and settings.ds.literal(TRUE_BATCH_KEY)
    if implied and completions:
        if implied % completions and not is_rounded:
            raise UserError(
                f"{product} is {implied} completions a step, which --num_generations "
                f"{completions} does not divide\nGive the prompts of a step as "
                "--global_batch_size, and leave out the accumulation steps."
            )
        implied, product = implied // completions, f"{product} / {completions} generations"
    if stated and implied and (implied < stated if is_rounded else implied != stated):
        names = ("global_batch_size", "per_device_train_batch_size", "gradient_accumulation_steps")
        raise UserError.listing(
            f"the batch sizes contradict each other: {product} is {implied}, not {stated}",
            [f"{settings.origin(name)} is {getattr(options, name)}" for name in names],
            'Leave out the accumulation steps, or make them "auto": they follow from the others.',
        )
    if stated:
        return stated, settings.origin("global_batch_size")
    if implied and implied > limits.BATCH_SIZE:
        raise UserError(
            f"{product} is {implied:,} examples a step, and "
            f"the limit is {limits.BATCH_SIZE:,}\nLower --gradient_accumulation_steps."
        )
    if implied:
        return implied, "micro-batch size x accumulation x ranks"
    return DEFAULT_GLOBAL_BATCH, "the default global batch"


def micro_sizes(
    global_size: int, settings: Settings, longest: int, device: str, mesh: Mesh
) -> list[int]:
    """Return the micro-batch sizes to choose from, the fastest first."""
    options = settings.options
    micro, accumulation = options.per_device_train_batch_size, options.gradient_accumulation_steps
    per_rank = math.ceil(global_size / mesh.data.size)
    if micro or accumulation:
        return [micro or math.ceil(per_rank / (accumulation or 1))]
    sizes = [min(per_rank, max(1, _SATURATING_TOKENS[device] * mesh.sequence.size // longest))]
    while sizes[-1] > 1:
        sizes.append(sizes[-1] * 3 // 4)
    return sizes


def split_batch(
    global_size: int, micro_size: int, settings: Settings, data_size: int, completions: int
) -> Batch:
    needed = math.ceil(global_size * (completions or 1) / (data_size * micro_size))
    # A resume on fewer ranks needs more accumulation than was asked for.
    accumulation = max(needed, settings.options.gradient_accumulation_steps or 0)
    return Batch(global_size, micro_size, accumulation, data_size, completions)


def steps_for(epochs: float, examples: int, global_size: int, start: Position) -> int:
    """Return the step at which `epochs` are done. The last step of an epoch may be short."""
    per_epoch = math.ceil(examples / global_size)
    left_in_epoch = math.ceil(max(0, examples - start.offset) / global_size)
    behind = (start.epoch + 1) * per_epoch - left_in_epoch
    # Round first, because 0.07 * 100 is slightly over 7 in floating point.
    return start.step + math.ceil(round(epochs * per_epoch, 9)) - behind
