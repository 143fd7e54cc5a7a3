"""Ending every rank with the original error, when one fails in the middle of collectives."""

import contextlib
import itertools
import pickle
import time
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import cloudpickle
import torch.distributed as dist

from dstrain.core.distributed import groups
from dstrain.core.distributed.ranks import Ranks

_SECONDS_TO_FAIL_TOO = 3
_SECONDS_TO_READ = 10
_TOLD = "_dstrain_told"
_failures = itertools.count()  # the same on every rank, since each meets every failure


@contextlib.contextmanager
def propagate_errors(ranks: Ranks, finish: Callable[[], None] = lambda: None) -> Iterator[None]:
    """Work in which a rank that fails, dies or gets stuck ends all the others.

    `finish` is for what the ranks do in the background, and runs before their connections break.
    """
    watchdog = ranks.watchdog
    watchdog.own.has_failed = watchdog.is_broken
    with (
        groups.timing_out(watchdog.backstop),
        watchdog.armed(),
        _sharing_failure(ranks, finish),
        watchdog.naming_the_lost(),
    ):
        yield


@contextlib.contextmanager
def _sharing_failure(ranks: Ranks, finish: Callable[[], None]) -> Iterator[None]:
    """If all ranks fail anyway, the group stays usable. Otherwise it is broken to free them."""
    try:
        yield
    except Exception as error:
        ranks.watchdog.own.has_failed = True
        if ranks.size == 1 or ranks.watchdog.is_broken or getattr(error, _TOLD, False):
            raise
        setattr(error, _TOLD, True)  # so that a block around this one lets it pass
        first, key = None, f"dstrain/failure/{next(_failures)}"
        with contextlib.suppress(dist.DistError):  # the store's host may be the rank that died
            first = _first_failure(error, key, ranks, finish)
        if first is None or repr(first) == repr(error):
            raise
        setattr(first, _TOLD, True)
        raise first from None


def portable(error: BaseException, rank: int) -> bytes:
    """The error as another process of this job can raise it, with its traceback as a note."""
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:  # as when its constructor takes other arguments than it stores
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not any(note.startswith("Raised on rank") for note in getattr(copy, "__notes__", ())):
        copy.add_note(f"Raised on rank {rank}:\n{''.join(traceback.format_exception(error))}")
    return bytes(cloudpickle.dumps(copy))


def _first_failure(error: Exception, key: str, ranks: Ranks, finish: Callable[[], None]) -> Any:
    """Another rank's error, if that came before this one."""
    store = dist.distributed_c10d._get_default_store()
    is_first = store.add(f"{key}/failed", 1) == 1
    if is_first:
        store.set(key, portable(error, ranks.rank))  # type: ignore[arg-type]
    first = None if is_first else pickle.loads(store.get(key))
    store.add(f"{key}/read", 1)
    if not _have_all_read(store, key, ranks, _SECONDS_TO_FAIL_TOO):
        ranks.watchdog.is_broken = True
        finish()
        groups.hang_up()
        _have_all_read(store, key, ranks, _SECONDS_TO_READ)  # the store may end with this process
    return first


def _have_all_read(store: Any, key: str, ranks: Ranks, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while store.add(f"{key}/read", 0) < ranks.size - len(ranks.watchdog.gone):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
