"""The devices and cores of this machine."""

import ctypes
import gc
import os
import platform
import re
import resource
from collections.abc import Iterator
from pathlib import Path

import psutil
import torch

from dstrain.core.distributed.environment import LocalRankInfo
from dstrain.core.distributed.huge_pages import ask_for_huge_pages
from dstrain.core.errors import UserError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX, _M_ARENA_MAX = -1, -3, -4, -8  # from malloc.h
_KEEPING = {_M_MMAP_MAX: 0, _M_TRIM_THRESHOLD: -1, _M_ARENA_MAX: 1}
_RETURNING = {_M_MMAP_MAX: 65536, _M_MMAP_THRESHOLD: 2**17, _M_TRIM_THRESHOLD: 2**21}
_is_keeping = False


def claim_device(local: LocalRankInfo) -> torch.device:
    """Take this rank's GPU if there are GPUs, and its share of the cores."""
    _share_cores(local.local_size)
    if not torch.cuda.is_available():
        keep_freed_memory(True)
        return torch.device("cpu")
    if local.local_size > (count := torch.cuda.device_count()):
        raise UserError(
            f"{local.local_size} ranks were started on a machine with {count} GPU(s)\n"
            "Start one rank for each GPU, or set CUDA_VISIBLE_DEVICES= to train on the CPU."
        )
    torch.cuda.set_device(local.local_rank)
    return torch.device("cuda", local.local_rank)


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


def keep_freed_memory(is_kept: bool) -> None:
    """Have glibc reuse freed tensors, as torch does on a GPU, instead of faulting in new pages.

    That is faster, but leaves gaps. Otherwise a tensor's pages go back as soon as it is freed.
    """
    global _is_keeping
    is_users_choice = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if platform.libc_ver()[0] == "glibc" and not is_users_choice and is_kept != _is_keeping:
        for parameter, value in (_KEEPING if is_kept else _RETURNING).items():
            ctypes.CDLL(None).mallopt(parameter, value)
        _is_keeping = is_kept
        _trim_heap()


def release_cached_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    elif platform.libc_ver()[0] == "glibc":
        _trim_heap()


def _trim_heap() -> None:
    ctypes.CDLL(None).malloc_trim(0)
    if _is_keeping:
        ask_for_huge_pages(host_memory() // 2)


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
    return host_memory() // local_size


def host_memory() -> int:
    """All of it, or as much as a container or a job is limited to."""
    return min([int(psutil.virtual_memory().total), *(limit for _, limit in _limited_groups())])


def free_host_memory() -> int:
    """Bytes that can still be allocated, inside a container's or a job's limit too."""
    free = int(psutil.virtual_memory().available)
    for folder, limit in _limited_groups():
        statistics = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
        used = int((folder / "memory.current").read_text())
        free = min(free, limit - used + int(statistics.get("inactive_file", 0)))
    return free


def peak_memory() -> tuple[int, int]:
    """The most that this process has held on its device, and on the host."""
    # On Linux, getrusage would count the peak of the process that started this one.
    status = Path("/proc/self/status")
    found = re.search(r"VmHWM:\s*(\d+)", status.read_text()) if status.exists() else None
    unit = 1 if platform.system() == "Darwin" else 1024
    host = unit * (int(found[1]) if found else resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
    if not torch.cuda.is_available():
        return host, host
    free, total = torch.cuda.mem_get_info()
    beside_torchs = total - free - torch.cuda.memory_reserved()  # the context, NCCL, other programs
    return torch.cuda.max_memory_reserved() + beside_torchs, host


def _limited_groups() -> Iterator[tuple[Path, int]]:
    """The control groups around this process that limit its memory, and to how much."""
    membership = Path("/proc/self/cgroup")
    if not membership.exists():
        return
    group = Path("/sys/fs/cgroup", membership.read_text().rpartition(":")[2].strip().lstrip("/"))
    for folder in (group, *group.parents):
        limit = folder / "memory.max"
        if limit.exists() and limit.read_text().strip().isdigit():
            yield folder, int(limit.read_text())
