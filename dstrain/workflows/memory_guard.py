"""Compare a run's memory with its estimate: before it starts, after an OOM, and when it ends."""

import re
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path

import torch

from dstrain.config.consistency import tracks_best
from dstrain.config.planning.advice import advice_after_oom, describe_tradeoffs
from dstrain.config.planning.breakdown import size
from dstrain.config.planning.estimate import saves_on_the_way
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed import hardware, malloc
from dstrain.core.errors import UserError, first_line
from dstrain.core.logs.messages import notice, say
from dstrain.workflows.job import Job

_MEASURED = "measured_peak_bytes"
_SLACK = 48 * 2**20
_SHARE_OF_LIMIT = 0.9
_OOM_MESSAGE = re.compile("can't allocate memory|out of memory|std::bad_alloc")


def announce(job: Job) -> None:
    plan = job.plan
    say(f"Memory     {', '.join([str(plan.memory), *describe_tradeoffs(plan)])}")
    if plan.reason:
        say(f"Chosen     {plan.sharding}: {plan.reason}")
    if job.ranks.is_main and (warning := disk_warning(plan, job.folder.path)):
        notice(warning)


@contextmanager
def explaining_oom(job: Job, keeps_type: bool = False) -> Iterator[None]:
    """Tune the allocator for the plan, and say what to change after an OOM error.

    Put it outside `propagate_errors`, so that every rank has the same error to explain. With
    `keeps_type` the advice is a note on the error, for a caller that catches it by its type.
    """
    try:
        with _tuned_allocator(job.plan) if job.ranks.device.type == "cpu" else nullcontext():
            yield
    except Exception as error:
        says_oom = isinstance(error, RuntimeError) and _OOM_MESSAGE.search(str(error))
        if not (says_oom or isinstance(error, MemoryError | torch.OutOfMemoryError)):
            raise
        advice = advice_after_oom(job.plan, job.plan_inputs)
        if keeps_type:
            error.add_note(advice)
            raise
        raise UserError(f"a rank ran out of memory: {first_line(error)}\n{advice}") from None


def _tuned_allocator(plan: Plan) -> AbstractContextManager[None]:
    """Hold a CPU rank's heap fragmentation to what the estimate allows it."""
    assert plan.memory is not None
    malloc.keep_freed_memory(plan.tradeoffs.reuses_memory)
    pool, limit = plan.memory.device, plan.options.memory_limit
    if plan.memory.rough_because:  # Then only a limit says how much is too much.
        ceiling = limit and round(limit * _SHARE_OF_LIMIT)
    else:
        ceiling = pool.peak if pool.peak_without(["runtime", "allocator"]) > _SLACK else None
    is_needed = plan.tradeoffs.reuses_memory
    return malloc.trimming_heap(ceiling, _SLACK) if ceiling and is_needed else nullcontext()


def disk_warning(plan: Plan, folder: Path) -> str | None:
    memory, options = plan.memory, plan.options
    assert memory is not None
    # A new checkpoint is written before the oldest is removed.
    count = options.save_total_limit + 1 + tracks_best(options)
    if every := plan.every(options.save_steps):
        count = min(count, -(-plan.total_steps // every))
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


def record_peak(job: Job) -> None:
    """Record the highest peak memory of any rank in run.json, beside the estimate."""
    plan, folder, ranks = job.plan, job.folder, job.ranks
    assert plan.memory is not None
    if ranks.on_main(lambda: _MEASURED in (folder.record().get("memory") or {})):
        return  # The run had finished already, so run.json is from an earlier start.
    device, host = map(max, zip(*ranks.gather(hardware.peak_memory()), strict=True))
    record = plan.memory.as_json() | {_MEASURED: device}
    if record["host"]:
        record["host"][_MEASURED] = host
    ranks.on_main(lambda: folder.record_memory(record))
    if (limit := plan.options.memory_limit) and device > limit:
        notice(
            f"a rank's process has held {size(device)}, more than --memory_limit; the estimate was "
            f"{size(plan.memory.device.peak)}. A lower limit gives a leaner layout."
        )
