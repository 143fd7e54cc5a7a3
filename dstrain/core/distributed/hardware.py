"""Describes the devices, cores and memory of this machine."""

import contextlib
import os
import platform
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from dstrain.core.distributed import xla
from dstrain.core.distributed.environment import LocalRankInfo
from dstrain.core.errors import UserError


def only_gpu() -> str | None:
    """Return the UUID of the GPU if this process sees exactly one."""
    has_one = torch.cuda.is_available() and torch.cuda.device_count() == 1
    return str(torch.cuda.get_device_properties(0).uuid) if has_one else None


def claim_device(local: LocalRankInfo, has_own_gpu: bool) -> torch.device:
    """Make this rank's GPU the current device and return it, or else an XLA device or the CPU.

    With `has_own_gpu`, it sees one GPU that no other rank does, as under `srun --gpus-per-task 1`.
    """
    if not torch.cuda.is_available():
        return xla.device() or torch.device("cpu")
    needed = max(local.local_size, local.local_rank + 1)
    if needed > (count := torch.cuda.device_count()) and not has_own_gpu:
        raise UserError(
            f"{needed} ranks were started on a machine with {count} GPU(s)\n"
            "Start one rank for each GPU, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    torch.cuda.set_device(index := 0 if has_own_gpu else local.local_rank)
    return torch.device("cuda", index)


def core_count() -> int:
    """Return the number of physical cores that this process may use."""
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        return min(physical, len(os.sched_getaffinity(0)))
    return physical


def share_cores(local_size: int) -> None:
    """Give torch this rank's share of the cores, unless the user has set OMP_NUM_THREADS."""
    chosen = os.environ.get("OMP_NUM_THREADS")
    is_torchrun_default = chosen == "1" and "TORCHELASTIC_RUN_ID" in os.environ and local_size > 1
    if not chosen or is_torchrun_default:
        torch.set_num_threads(max(1, core_count() // local_size))


def cpu_features() -> set[str]:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith(("flags", "Features")):
            return set(line.partition(":")[2].split())
    return {platform.machine()}


def has_native_bf16() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    if xla.device():
        return xla.kind() == "TPU"
    return bool(cpu_features() & {"avx512_bf16", "amx_bf16", "bf16"})


def memory_per_rank(local_size: int) -> int:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return (xla.memory() if xla.device() else None) or host_memory() // local_size


def host_memory() -> int:
    """Return the bytes of host memory, or the cgroup limit if that is lower."""
    return min([int(psutil.virtual_memory().total), *(limit for _, limit in _cgroup_limits())])


def free_host_memory() -> int:
    """Return the bytes of host memory that can still be allocated, within any cgroup limit."""
    free = int(psutil.virtual_memory().available)
    for folder, limit in _cgroup_limits():
        statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        used = int((folder / "memory.current").read_text())
        free = min(free, limit - used + int(statistics.get("inactive_file", 0)))
    return free


def peak_memory() -> tuple[int, int]:
    """Return this process's peak memory in bytes, on its device and on the host."""
    # On Linux, getrusage would count the peak of the process that started this one.
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    unit = 1 if platform.system() == "Darwin" else 1024
    host = unit * (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    if not torch.cuda.is_available():
        return host, host
    free, total = torch.cuda.mem_get_info()
    non_torch = total - free - torch.cuda.memory_reserved()  # CUDA context, NCCL, other programs
    return torch.cuda.max_memory_reserved() + non_torch, host


def reset_peak_memory() -> None:
    """Start the peak from what is held now, so that an earlier run's is not reported again."""
    with contextlib.suppress(OSError):  # Only Linux can reset the peak resident size.
        Path("/proc/self/clear_refs").write_text("5")
    if torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()


def _cgroup_limits() -> Iterator[tuple[Path, int]]:
    """Yield the folder and the limit of each cgroup that limits this process's memory."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return
    group = Path("/sys/fs/cgroup", membership.read_text().rpartition(":")[2].strip().lstrip("/"))
    for folder in (group, *group.parents):
        limit = folder / "memory.max"
        if limit.exists() and limit.read_text().strip().isdigit():
            yield folder, int(limit.read_text())
