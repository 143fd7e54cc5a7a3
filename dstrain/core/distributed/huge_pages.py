"""Putting glibc's heap on transparent huge pages, where a CPU multiplies matrices faster."""

import ctypes
import mmap
from pathlib import Path

import psutil

_STRICT_OVERCOMMIT = "2"


def ask_for_huge_pages(size: int) -> None:
    """For the heap's next `size` bytes. Call it once glibc neither maps blocks nor trims.

    The advice holds only for addresses that exist, so the heap is stretched first, untouched.
    """
    libc = ctypes.CDLL(None)
    libc.malloc.restype = ctypes.c_void_p
    if _is_address_space_free() and (start := libc.malloc(ctypes.c_size_t(size))):
        page = ctypes.c_void_p(start - start % mmap.PAGESIZE)
        libc.madvise(page, ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        libc.free(ctypes.c_void_p(start))


def _is_address_space_free() -> bool:
    limits = (psutil.Process().rlimit(one)[0] for one in (psutil.RLIMIT_AS, psutil.RLIMIT_DATA))
    policy = Path("/proc/sys/vm/overcommit_memory")
    is_counted = not policy.exists() or policy.read_text().strip() == _STRICT_OVERCOMMIT
    return not is_counted and all(limit == psutil.RLIM_INFINITY for limit in limits)
