"""Tunes glibc's malloc for training on a CPU. With another C library, it has no effect."""

import ctypes
import gc
import mmap
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil
import torch

from dstrain.core.distributed.hardware import host_memory

_IS_GLIBC = platform.libc_ver()[0] == "glibc"
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MMAP_MAX, _ARENA_MAX = -1, -3, -4, -8  # M_* in malloc.h
_SETTINGS = {
    True: {_MMAP_MAX: 0, _TRIM_THRESHOLD: -1, _ARENA_MAX: 1},
    False: {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 2**17, _TRIM_THRESHOLD: 2**21},
    # glibc cannot be asked for its settings. These are what its adaptive defaults rise to.
    None: {_MMAP_MAX: 65536, _MMAP_THRESHOLD: 2**25, _TRIM_THRESHOLD: 2**26, _ARENA_MAX: 0},
}
_STRICT_OVERCOMMIT = "2"
_SECONDS_BETWEEN_CHECKS = 0.01
_KEEP_TOP = ctypes.c_size_t(2**62)  # The top of the heap stays, with its huge-page advice.
_is_keeping: bool | None = None


def keep_freed_memory(is_kept: bool | None) -> None:
    """Have malloc reuse freed tensors, as CUDA's caching allocator does, or return them at once.

    Reuse avoids page faults but fragments the heap. None goes back to glibc's defaults.
    """
    global _is_keeping
    is_users_choice = any(name.startswith(("MALLOC_", "GLIBC_TUNABLES")) for name in os.environ)
    if _IS_GLIBC and not is_users_choice and is_kept != _is_keeping:
        for parameter, value in _SETTINGS[is_kept].items():
            ctypes.CDLL(None).mallopt(parameter, value)
        _is_keeping = is_kept
        _trim_heap()


def release_cached_memory() -> None:
    gc.collect()
    if torch.cuda.is_available():
        torch.cuda.empty_cache()
    elif _IS_GLIBC:
        _trim_heap()


@contextmanager
def trimming_heap(ceiling: int, slack: int) -> Iterator[None]:
    """Bound heap fragmentation: return free pages whenever the resident size passes `ceiling`.

    If trimming leaves less than `slack` bytes below it, the memory is in use and the ceiling rises.
    """
    is_over = threading.Event()

    def monitor(ceiling: int) -> None:
        process, libc = psutil.Process(), ctypes.CDLL(None)
        while _IS_GLIBC and not is_over.wait(_SECONDS_BETWEEN_CHECKS):
            if process.memory_info().rss > ceiling:
                libc.malloc_trim(_KEEP_TOP)
                ceiling = max(ceiling, process.memory_info().rss + slack)

    thread = threading.Thread(target=monitor, args=(ceiling,), name="dstrain-trim", daemon=True)
    thread.start()
    try:
        yield
    finally:
        is_over.set()
        thread.join()


def _trim_heap() -> None:
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    if not (_is_keeping and _can_overcommit()):
        return
    # Matrix products are faster on transparent huge pages. madvise holds only for addresses that
    # exist, so the heap is first stretched by a block that is never touched.
    size, libc.malloc.restype = ctypes.c_size_t(host_memory() // 2), ctypes.c_void_p
    if start := libc.malloc(size):
        libc.madvise(ctypes.c_void_p(start - start % mmap.PAGESIZE), size, mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def _can_overcommit() -> bool:
    limits = (psutil.Process().rlimit(one)[0] for one in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
    policy = Path("/proc/sys/vm/overcommit_memory")
    is_counted = not policy.exists() or policy.read_text().strip() == _STRICT_OVERCOMMIT
    return not is_counted and all(limit == psutil.RLIM_INFINITY for limit in limits)
