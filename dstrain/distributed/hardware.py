"""The devices and cores of this machine."""

import ctypes
import gc
import os
import platform
from pathlib import Path

import psutil
import torch

from dstrain.distributed.environment import Seat
from dstrain.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -4, -8  # from malloc.h


def claim_device(seat: Seat) -> torch.device:
    """Take this rank's GPU if there are GPUs, and its share of the cores."""
    _share_cores(seat.local_size)
    if not torch.cuda.is_available():
        _keep_freed_memory()
        return torch.device("cpu")
    if seat.local_size > (count := torch.cuda.device_count()):
        raise UserError(
            f"{seat.local_size} ranks were started on a machine with {count} GPU(s)\n"
            "Start one rank for each GPU, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    torch.cuda.set_device(seat.local_rank)
    return torch.device("cuda", seat.local_rank)


def core_count() -> int:
    """The physical cores that this process may use."""
    physical = psutil.cpu_count(logical=False) or os.cpu_count() or 1
    if hasattr(os, "sched_getaffinity"):
        return min(physical, len(os.sched_getaffinity(0)))
    return physical


def _share_cores(local_size: int) -> None:
    chosen = os.environ.get("OMP_NUM_THREADS")
    is_torchrun_default = chosen == "1" and "TORCHELASTIC_RUN_ID" in os.environ and local_size > 1
    if not chosen or is_torchrun_default:
        torch.set_num_threads(max(1, core_count() // local_size))


def _keep_freed_memory() -> None:
    """Have glibc reuse freed tensors, as torch does on a GPU, instead of faulting in new pages."""
    is_users_choice = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_users_choice:
        for parameter, value in ((_M_MMAP_MAX, 0), (_M_TRIM_THRESHOLD, -1), (_M_ARENA_MAX, 1)):
            ctypes.CDLL(None).mallopt(parameter, value)


def release_cached_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def cpu_features() -> set[str]:
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        if line.startswith(("flags", "Features")):
            return set(line.partition(":")[2].split())
    return {platform.machine()}


def has_native_bf16() -> bool:
    if torch.cuda.is_available():
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return bool(cpu_features() & {"avx512_bf16", "amx_bf16", "bf16"})


def memory_per_rank(local_size: int) -> int:
    if torch.cuda.is_available():
        return torch.cuda.get_device_properties(torch.cuda.current_device()).total_memory
    return int(psutil.virtual_memory().total) // local_size


def free_host_memory() -> int:
    """Bytes that can still be allocated, inside a container's or a job's limit too."""
    free = int(psutil.virtual_memory().available)
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return free
    group = Path("/sys/fs/cgroup", membership.read_text().rpartition(":")[2].strip().lstrip("/"))
    for folder in (group, *group.parents):
        limit, used = folder / "memory.max", folder / "memory.current"
        if limit.exists() and limit.read_text().strip().isdigit():
            statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
            reclaimable = int(statistics.get("inactive_file", 0))
            free = min(free, int(limit.read_text()) - int(used.read_text()) + reclaimable)
    return free
