"""Starting ranks on this machine, for `--nproc` and `spawn`.

torch's elastic launcher would do, but it answers a user's mistake with a traceback of its own,
turns every exit status into 1, and kills ranks that are still saving.
"""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from dstrain.core.distributed.environment import EXIT_RANK_LOST, SUPERVISED

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_GRACE_SECONDS = 15  # for the other ranks to report, once one has failed
_GRACE_OF_THE_LOST = 3  # the ranks that can still hear of a loss end within this


def supervise(arguments: Sequence[str], nproc: int) -> int:
    """Run `dstrain <arguments>` as `nproc` ranks."""
    return run_ranks([sys.executable, "-m", "dstrain", *arguments], nproc, None, {})


def run_ranks(
    command: Sequence[str], nproc: int, port: int | None, variables: Mapping[str, str]
) -> int:
    """Return the status of the first rank that fails, or 0."""
    with reserved_port() as spare_port:
        common = {
            **os.environ,
            **variables,
            SUPERVISED: "1",
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(port or spare_port),
            "WORLD_SIZE": str(nproc),
            "LOCAL_WORLD_SIZE": str(nproc),
        }
        seats = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc))
        return _see_through([subprocess.Popen(command, env=common | local) for local in seats])


def _see_through(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    def pass_on(number: int, _frame: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    with handling_preemption(pass_on):
        while not any(statuses := [rank.poll() for rank in ranks]) and None in statuses:
            time.sleep(0.1)
        _reap(ranks, _GRACE_OF_THE_LOST if EXIT_RANK_LOST in statuses else _GRACE_SECONDS)
    status = next(filter(None, statuses), 0)
    return status if status >= 0 else 128 - status


@contextmanager
def handling_preemption(handler: Callable[[int, Any], None]) -> Iterator[None]:
    is_possible = threading.current_thread() is threading.main_thread()
    earlier = {
        number: signal.signal(number, handler) for number in PREEMPTION_SIGNALS if is_possible
    }
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, signal.SIG_DFL if own is None else own)


def _reap(ranks: Sequence[subprocess.Popen[bytes]], seconds: float) -> None:
    deadline = time.monotonic() + seconds
    for rank in ranks:
        try:
            rank.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            rank.kill()
            rank.wait()


@contextmanager
def reserved_port() -> Iterator[int]:
    """A port that rank 0 can listen on, and that the system gives to nobody while it starts."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # elsewhere it would keep rank 0 out too
            holder.close()
        yield port
