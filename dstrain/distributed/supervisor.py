"""Starting ranks on this machine, for `--nproc`.

torch's elastic launcher would do, but it answers a user's mistake with a traceback of its own,
turns every exit status into 1, and kills ranks that are still saving.
"""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Sequence

from dstrain.distributed.environment import SUPERVISED

PREEMPTION_SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_GRACE_SECONDS = 15  # for the other ranks to report, once one has failed


def supervise(arguments: Sequence[str], nproc: int) -> int:
    """Run `dstrain <arguments>` as `nproc` ranks. Return the status of the first that fails."""
    common = os.environ | {
        SUPERVISED: "1",
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(free_port()),
        "WORLD_SIZE": str(nproc),
        "LOCAL_WORLD_SIZE": str(nproc),
    }
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "dstrain", *arguments],
            env=common | {"RANK": str(rank), "LOCAL_RANK": str(rank)},
        )
        for rank in range(nproc)
    ]

    def pass_on(number: int, _frame: object) -> None:
        for rank in ranks:
            rank.send_signal(number)

    for number in PREEMPTION_SIGNALS:
        signal.signal(number, pass_on)

    while True:
        statuses = [rank.poll() for rank in ranks]
        if any(statuses) or None not in statuses:
            break
        time.sleep(0.1)
    _reap(ranks)
    status = next(filter(None, statuses), 0)
    return status if status >= 0 else 128 - status


def _reap(ranks: Sequence[subprocess.Popen[bytes]]) -> None:
    deadline = time.monotonic() + _GRACE_SECONDS
    for rank in ranks:
        try:
            rank.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            rank.kill()
            rank.wait()


def free_port() -> int:
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return int(listener.getsockname()[1])
