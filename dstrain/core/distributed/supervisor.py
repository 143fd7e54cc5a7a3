"""Starts and supervises ranks on this machine, for `--nproc` and `spawn`.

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
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from dstrain.core.distributed.environment import EXIT_RANK_LOST, SUPERVISED

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_GRACE_SECONDS = 15  # Once a rank has failed, the others get this long to report.
_GRACE_SECONDS_AFTER_LOSS = 3  # Ranks that still get heartbeats exit within this time.


def run_ranks(command: Sequence[str], nproc: int, port: int | None = None, **variables: str) -> int:
    """Run `command` as `nproc` ranks. Return the status of the first that fails, or 0."""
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
        own = ({"RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(nproc))
        return _supervise([subprocess.Popen(command, env=common | local) for local in own])


def _supervise(ranks: Sequence[subprocess.Popen[bytes]]) -> int:
    def forward_signal(number: int, _frame: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    with handling_preemption(forward_signal):
        while not any(statuses := [rank.poll() for rank in ranks]) and None in statuses:
            time.sleep(0.1)
        grace = _GRACE_SECONDS_AFTER_LOSS if EXIT_RANK_LOST in statuses else _GRACE_SECONDS
        deadline = time.monotonic() + grace
        for rank in ranks:
            try:
                rank.wait(max(0, deadline - time.monotonic()))
            except subprocess.TimeoutExpired:
                rank.kill()
                rank.wait()
    status = next(filter(None, statuses), 0)
    return status if status >= 0 else 128 - status


@contextmanager
def handling_preemption(handler: Callable[[int, Any], None]) -> Iterator[None]:
    """Send the preemption signals to `handler`. Outside the main thread, Python cannot do so."""
    earlier = {}
    if threading.current_thread() is threading.main_thread():
        earlier = {number: signal.signal(number, handler) for number in PREEMPTION_SIGNALS}
    try:
        yield
    finally:
        for number, own in earlier.items():
            signal.signal(number, signal.SIG_DFL if own is None else own)


@contextmanager
def reserved_port() -> Iterator[int]:
    """Yield a free port for rank 0, and keep the system from handing it out meanwhile."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        if sys.platform != "linux":  # Elsewhere, the bound socket would block rank 0 too.
            holder.close()
        yield port
