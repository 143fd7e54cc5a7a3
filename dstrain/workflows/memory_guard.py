"""Holding a run to its estimate: before it starts, when memory runs out, and when it ends."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.config.consistency import tracks_best
from dstrain.config.planning.advice import after_running_out, describe_tradeoffs
from dstrain.config.planning.breakdown import size
from dstrain.config.planning.estimate import saves_on_the_way
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed import hardware
from dstrain.core.distributed.malloc import trimming_heap
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError, first_line
from dstrain.core.logs.messages import notice, say

_MEASURED = "measured_peak_bytes"
_SLACK = 48 * 2**20
_SHARE_OF_LIMIT = 0.9
_OUT_OF_MEMORY = ("can't allocate memory", "out of memory", "std::bad_alloc")


def announce(plan: Plan, folder: RunFolder, ranks: Ranks) -> None:
    say(f"Memory     {', '.join([str(plan.memory), *describe_tradeoffs(plan)])}")
    if plan.reason:
        say(f"Chosen     {plan.layout}: {plan.reason}")
    if ranks.is_main and (warning := disk_warning(plan, folder.path)):
        notice(warning)


def suit_allocator(plan: Plan, ranks: Ranks) -> None:
    if ranks.device.type == "cpu":
        hardware.keep_freed_memory(plan.tradeoffs.reuses_memory)
    else:
        torch.cuda.reset_peak_memory_stats()


def bounding_fragmentation(plan: Plan, ranks: Ranks) -> AbstractContextManager[None]:
    """Hold a CPU rank's allocator to what the estimate allows it."""
    assert plan.memory is not None
    pool, limit = plan.memory.device, plan.options.memory_limit
    if plan.memory.rough_because:  # where only a limit says how much is too much
        ceiling = limit and round(limit * _SHARE_OF_LIMIT)
    else:
        ceiling = pool.peak if pool.peak_without(["runtime", "allocator"]) > _SLACK else None
    is_needed = ranks.device.type == "cpu" and plan.tradeoffs.reuses_memory
    return trimming_heap(ceiling, _SLACK) if ceiling and is_needed else nullcontext()


def disk_warning(plan: Plan, folder: Path) -> str | None:
    memory, options = plan.memory, plan.options
    assert memory is not None
    # A new checkpoint is written before the oldest is removed.
    count = options.save_total_limit + 1 + tracks_best(options)
    if options.save_steps:
        count = min(count, -(-plan.total_steps // options.save_steps))
    elif options.save_strategy and not saves_on_the_way(plan):
        count = 1
    needed = min(count, plan.total_steps) * memory.checkpoint_bytes + memory.other_disk_bytes
    try:
        existing = next(one for one in (folder, *folder.resolve().parents) if one.exists())
        written = sum(file.stat().st_size for file in folder.glob("checkpoint-*/rank*"))
        free = shutil.disk_usage(existing).free + written
    except OSError:
        return None
    if needed <= free:
        return None
    return (
        f"the checkpoints ({size(memory.checkpoint_bytes)} each) and the model can take "
        f"{size(needed)}, but the disk of {folder} has room for {size(free)}. Free some space, "
        "lower --save_total_limit, or give another --output_dir."
    )


def is_out_of_memory(error: BaseException) -> bool:
    is_said = isinstance(error, RuntimeError) and any(map(str(error).__contains__, _OUT_OF_MEMORY))
    return is_said or isinstance(error, MemoryError | torch.OutOfMemoryError)


@contextmanager
def within_memory(plan: Plan, plan_inputs: PlanInputs, ranks: Ranks) -> Iterator[None]:
    """Put it outside `propagate_errors`, so that every rank has the same error to explain."""
    try:
        with bounding_fragmentation(plan, ranks):
            yield
    except Exception as error:
        if not is_out_of_memory(error):
            raise
        raise UserError(
            f"a rank ran out of memory: {first_line(error)}\n{after_running_out(plan, plan_inputs)}"
        ) from None


def record_peak(plan: Plan, folder: RunFolder, ranks: Ranks) -> None:
    """Put the most that any rank has held beside the estimate, in run.json."""
    assert plan.memory is not None
    if ranks.on_main(lambda: _MEASURED in (folder.record().get("memory") or {})):
        return  # the run was finished already, so run.json is an earlier start's
    device, host = map(max, zip(*ranks.gather(hardware.peak_memory()), strict=True))
    figures = plan.memory.as_json() | {_MEASURED: device}
    if figures["host"]:
        figures["host"][_MEASURED] = host
    ranks.on_main(lambda: folder.note_memory(figures))
    if (limit := plan.options.memory_limit) and device > limit:
        notice(
            f"a rank's process has held {size(device)}, more than --memory_limit; the estimate was "
            f"{size(plan.memory.device.peak)}. A lower limit gives a leaner layout."
        )
