"""Limit the run time of Python code on any thread, since a chat template may loop for ever."""

import ctypes
import os
import threading
import time
from collections.abc import Callable
from typing import TypeVar

T = TypeVar("T")
_TICK_SECONDS = 0.25


class TookTooLong(BaseException):
    """This is not an Exception, so that the code that it interrupts cannot swallow it."""


class TimeLimit:
    """This watchdog counts its own ticks, so time in a suspended process does not count."""

    _has_thread: bool

    def __init__(self) -> None:
        self._reset()
        os.register_at_fork(after_in_child=self._reset)

    def run(self, work: Callable[[], T], seconds: float) -> T:
        """Return `work()`, or raise TookTooLong inside it once it has run for that long."""
        thread = threading.get_ident()
        with self._lock:
            self._ticks_left[thread] = seconds / _TICK_SECONDS
            if not self._has_thread:
                self._has_thread = True
                threading.Thread(target=self._tick, name="dstrain-watchdog", daemon=True).start()
        try:
            return work()
        finally:
            with self._lock:
                if self._ticks_left.pop(thread, None) is None:
                    _raise_in(
                        thread, None
                    )  # Cancel the exception, since the work has ended meanwhile.

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._has_thread = False
        self._ticks_left: dict[int, float] = {}

    def _tick(self) -> None:
        is_needed = True
        while is_needed:
            time.sleep(_TICK_SECONDS)
            with self._lock:
                for thread in list(self._ticks_left):
                    self._ticks_left[thread] -= 1
                    if self._ticks_left[thread] < 0:
                        del self._ticks_left[thread]
                        _raise_in(thread, TookTooLong)
                is_needed = self._has_thread = bool(self._ticks_left)


def _raise_in(thread: int, error: type[BaseException] | None) -> None:
    pending = error and ctypes.py_object(error)
    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), pending)
