"""Keeping the gaps in glibc's heap from growing without bound.

A heap that keeps freed memory strands some of it between live blocks, by chance, and more with
every step. The pages of such gaps can go back to the system, at the cost of faulting them in again.
"""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager

import psutil

_SECONDS_BETWEEN_LOOKS = 0.01
_WHOLE_TOP = ctypes.c_size_t(2**62)  # the heap's end stays, with its advice to use huge pages


@contextmanager
def trimming_heap(ceiling: int, slack: int) -> Iterator[None]:
    """Whenever the process's resident size passes `ceiling`.

    If that leaves less than `slack` of room, the memory is in use, and the ceiling rises.
    """
    if platform.libc_ver()[0] != "glibc":
        yield
        return
    is_over = threading.Event()
    watcher = threading.Thread(
        target=_watch, args=(ceiling, slack, is_over), name="dstrain-gaps", daemon=True
    )
    watcher.start()
    try:
        yield
    finally:
        is_over.set()
        watcher.join()


def _watch(ceiling: int, slack: int, is_over: threading.Event) -> None:
    process, libc = psutil.Process(), ctypes.CDLL(None)
    while not is_over.wait(_SECONDS_BETWEEN_LOOKS):
        if process.memory_info().rss > ceiling:
            libc.malloc_trim(_WHOLE_TOP)
            ceiling = max(ceiling, process.memory_info().rss + slack)
