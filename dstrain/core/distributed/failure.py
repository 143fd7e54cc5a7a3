"""Raises the original error on every rank when one rank fails between collectives."""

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
_IS_SHARED = "_dstrain_shared"
_failures = itertools.count()  # It agrees across ranks, since each rank sees every failure.


@contextlib.contextmanager
def propagate_errors(ranks: Ranks, finish: Callable[[], None] = lambda: None) -> Iterator[None]:
    """End every rank if one of them raises, dies or hangs inside the block.

    `finish` completes background work, and is called before the connections are closed.
    """
    watchdog = ranks.watchdog
    watchdog.own.has_failed = watchdog.is_broken
    with (
        groups.timing_out(watchdog.collective_timeout),
        watchdog.armed(),
        _sharing_failure(ranks, finish),
        watchdog.naming_lost_ranks(),
    ):
        yield


@contextlib.contextmanager
def _sharing_failure(ranks: Ranks, finish: Callable[[], None]) -> Iterator[None]:
    """Raise the first error on all ranks. The group stays usable only if all of them raised."""
    try:
        yield
    except Exception as error:
        ranks.watchdog.own.has_failed = True
        if ranks.size == 1 or ranks.watchdog.is_broken or getattr(error, _IS_SHARED, False):
            raise
        setattr(error, _IS_SHARED, True)  # An enclosing block must not share it again.
        first, key = None, f"dstrain/failure/{next(_failures)}"
        with contextlib.suppress(dist.DistError):  # The store's host may be the rank that died.
            first = _first_failure(error, key, ranks, finish)
        if first is None or repr(first) == repr(error):
            raise
        setattr(first, _IS_SHARED, True)
        raise first from None


def pickle_error(error: BaseException, rank: int) -> bytes:
    """Pickle an error for another process to raise, with its traceback as a note."""
    try:
        copy = pickle.loads(cloudpickle.dumps(error))
    except Exception:  # Its constructor may take other arguments than it stores.
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    if not any(note.startswith("Raised on rank") for note in getattr(copy, "__notes__", ())):
        copy.add_note(f"Raised on rank {rank}:\n{''.join(traceback.format_exception(error))}")
    return bytes(cloudpickle.dumps(copy))


def _first_failure(error: Exception, key: str, ranks: Ranks, finish: Callable[[], None]) -> Any:
    """Publish this error if it is the first, or else return the earlier one of another rank."""
    store = dist.distributed_c10d._get_default_store()
    is_first = store.add(f"{key}/failed", 1) == 1
    if is_first:
        store.set(key, pickle_error(error, ranks.rank))  # type: ignore[arg-type]
    first = None if is_first else pickle.loads(store.get(key))
    store.add(f"{key}/read", 1)
    if not _have_all_read(store, key, ranks, _SECONDS_TO_FAIL_TOO):
        ranks.watchdog.is_broken = True
        finish()
        groups.close_connections()
        _have_all_read(store, key, ranks, _SECONDS_TO_READ)  # The store may exit with this rank.
    return first


def _have_all_read(store: Any, key: str, ranks: Ranks, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while store.add(f"{key}/read", 0) < ranks.size - len(ranks.watchdog.gone):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.01)
    return True
