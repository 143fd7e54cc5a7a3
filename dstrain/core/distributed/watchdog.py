"""The watchdog ends the job, and names the rank, when one dies, falls silent or hangs.

Twice a second, a thread on each rank sends rank 0 a heartbeat and receives its verdict. The thread
keeps running while its rank downloads or tokenises, so such work may take any time.
"""

import atexit
import os
import sys
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from dstrain.core.distributed import groups
from dstrain.core.distributed.environment import EXIT_RANK_LOST, RankLost
from dstrain.core.distributed.heartbeat import HeartbeatSocket
from dstrain.core.logs import log_file
from dstrain.core.logs.redaction import printable

DEFAULT_TIMEOUT = 1800.0
_INTERVAL = 0.5  # seconds between heartbeats
_MAX_INTERVAL = 2.0  # A longer pause means that this process, and perhaps its peers, was suspended.
_MOST_SECONDS_TO_END = 30
_NAMES_SHOWN = 4
_REPORTED = ("collectives", "is_armed", "is_untimed", "has_failed")
_SHOW_CURSOR = b"\x1b[?25h"
_RESUME = "Run the same command, here or on other machines, to go on from the last checkpoint."


@dataclass
class Peer:
    """Holds a rank's state as of its last heartbeat."""

    collectives: int = 0
    is_armed: bool = False
    is_untimed: bool = False  # It is in work or a wait that may take any time.
    has_failed: bool = False
    is_gone: bool = False
    silent_for: float = 0.0


def name_ranks(ranks: Sequence[int], hosts: Sequence[str]) -> str:
    names = [f"rank {rank} on {hosts[rank]}" for rank in ranks[:_NAMES_SHOWN]]
    more = [f"{len(ranks) - _NAMES_SHOWN} more"] if len(ranks) > _NAMES_SHOWN else []
    *first, last = names + more
    return f"{', '.join(first)} and {last}" if first else last


def judge(
    peers: Mapping[int, Peer], hosts: Sequence[str], still_for: float, limit: float
) -> str | None:
    """Return why the job must end, or None. No rank has begun a collective for `still_for` s."""

    def names_of(is_at_fault: Callable[[Peer], bool]) -> str | None:
        ranks = sorted(rank for rank, peer in peers.items() if is_at_fault(peer))
        return name_ranks(ranks, hosts) if ranks else None

    if names := names_of(lambda peer: peer.is_gone and peer.is_armed):
        return f"{names} died\nIf it left no error, it was killed, most often for lack of memory."
    # Only gloo can be made to wake the ranks that wait for one that has raised.
    is_awaited = any(peer.is_armed and not peer.has_failed for peer in peers.values())
    if is_awaited and (names := names_of(lambda peer: peer.is_gone and peer.has_failed)):
        return f"{names} failed\nIts error is in its output, and in its log."
    if names := names_of(lambda peer: not peer.is_gone and peer.silent_for >= limit):
        return (
            f"{names} sent no sign of life for {limit:.0f} s\n"
            "Its machine or the link to it is down, or the process is frozen."
        )
    # Until a silence is long enough to judge, the silent rank's count may be out of date.
    is_known = all(peer.is_gone or peer.silent_for < limit / 2 for peer in peers.values())
    if still_for < limit or not is_known:
        return None
    # A user's point-to-point sends skew the counts for good, so do not compare untimed ranks.
    timed = [peer for peer in peers.values() if not (peer.is_untimed or peer.has_failed)]
    ahead = max((peer.collectives for peer in timed if peer.is_armed), default=0)
    last = min((peer.collectives for peer in timed), default=0)
    if last < ahead:
        names = names_of(lambda peer: peer.collectives == last and peer in timed)
        return (
            f"{names} kept the others waiting for {limit:.0f} s\n"
            "If it was slow and not stuck, raise --ddp_timeout."
        )
    return None


class Watchdog:
    """Ends this process if a rank is lost, but only while armed: working or waiting in dstrain."""

    def __init__(self, rank: int, local_rank: int) -> None:
        self.timeout = DEFAULT_TIMEOUT
        self.hosts: Sequence[str] = ()
        self.gone: list[int] = []  # the ranks whose processes have ended
        self._rank, self._local_rank = rank, local_rank
        self._sockets: Mapping[int, HeartbeatSocket] = {}
        self.own = Peer()
        self._peers = {rank: self.own}
        self._worker = threading.get_ident()
        self._armed_depth, self._lock = 0, threading.Lock()
        self._verdict: str | None = None
        self._has_waited = False
        self.is_broken = False  # This rank has closed its connections after a failure.

    def start(self, sockets: Mapping[int, HeartbeatSocket]) -> Callable[[], None]:
        """Start the heartbeat thread, and return the function that stops it."""
        self._sockets = sockets
        self._peers |= {rank: Peer() for rank in sockets}
        stop = threading.Event()
        stderr = os.dup(2)  # A run may later redirect the original to a log file.
        thread = threading.Thread(
            target=self._monitor, args=(stop, stderr), name="dstrain-heartbeat", daemon=True
        )
        thread.start()

        @atexit.register
        def end() -> None:
            stop.set()
            thread.join()

        return end

    @property
    def collective_timeout(self) -> timedelta:
        """Return a time-out for torch that fires after the watchdog's, since it names no rank."""
        return timedelta(seconds=self.timeout + 4 * _INTERVAL)

    @contextmanager
    def armed(self) -> Iterator[None]:
        self._change_armed_depth(+1)
        try:
            yield
        finally:
            self._change_armed_depth(-1)

    @contextmanager
    def untimed(self) -> Iterator[None]:
        """Arm the watchdog for work that may take any time. A dead rank is still detected."""
        was_untimed, self.own.is_untimed = self.own.is_untimed, True
        try:
            with self.armed():
                yield
        finally:
            self.own.is_untimed = was_untimed

    @contextmanager
    def naming_lost_ranks(self) -> Iterator[None]:
        """Turn gloo's connection errors, which give only an address, into ones that name a rank."""
        try:
            yield
        except RuntimeError as error:
            if not self._sockets or "gloo/transport" not in str(error):
                raise
            if not self._has_waited:
                self._has_waited = True
                time.sleep(3 * _INTERVAL)
            if self._verdict:
                time.sleep(10 * _INTERVAL)  # The heartbeat thread is ending the process.
            if not self.gone:
                raise
            names = name_ranks(self.gone, self.hosts)
            raise RankLost(f"{names} left the job before its end\n{_RESUME}") from error

    def _change_armed_depth(self, change: int) -> None:
        with self._lock:
            self._armed_depth += change
            if self.own.is_armed != bool(self._armed_depth):
                self.own.is_armed = bool(self._armed_depth)
                self._send_heartbeat()  # Otherwise an exit right after this looks like a crash.

    def _send_heartbeat(self) -> None:
        state = {name: getattr(self.own, name) for name in _REPORTED}
        for socket in self._sockets.values():
            socket.send(state | {"verdict": self._verdict, "gone": self.gone})

    def _monitor(self, stop: threading.Event, stderr: int) -> None:
        own, clock = self.own, time.monotonic()
        counts: list[int] = []
        from_main: dict[str, Any] = {}
        still_for = 0.0
        while not stop.wait(_INTERVAL):
            elapsed, clock = min(time.monotonic() - clock, _MAX_INTERVAL), time.monotonic()
            own.collectives = groups.collectives_begun()
            from_main = self._receive(elapsed) or from_main
            before, counts = counts, [peer.collectives for peer in self._peers.values()]
            is_still = counts == before and any(peer.is_armed for peer in self._peers.values())
            still_for = still_for + elapsed if is_still else 0.0
            # Early enough that every process has ended when the time-out is up.
            limit = self.timeout - min(self.timeout / 4, _MOST_SECONDS_TO_END)
            # Only rank 0 sees every count.
            found = judge(self._peers, self.hosts, still_for if self._rank == 0 else 0, limit)
            with self._lock:
                self._verdict = from_main.get("verdict") or found
                self.gone = from_main.get("gone") or [
                    r for r, p in self._peers.items() if p.is_gone
                ]
                self._send_heartbeat()
            if self._verdict and own.is_armed:
                # One rank on each machine prints it. If rank 0 is lost, rank 1 stands in.
                stands_in = self._rank == 1 and not from_main.get("verdict")
                self._end(stderr, prints=self._local_rank == 0 or stands_in)
        for socket in self._sockets.values():  # A slow exit would look like silence.
            socket.close()

    def _receive(self, elapsed: float) -> dict[str, Any] | None:
        """Update the peers from their heartbeats, and return rank 0's if one has arrived."""
        from_main = None
        for rank, socket in self._sockets.items():
            peer, state = self._peers[rank], socket.receive()
            peer.silent_for = 0.0 if state else peer.silent_for + elapsed
            peer.is_gone = socket.is_closed
            if state:
                vars(peer).update({name: state[name] for name in _REPORTED})
                from_main = state if rank == 0 else None
        return from_main

    def _end(self, stderr: int, prints: bool) -> None:
        """Exit the process, since some waits cannot be interrupted. Checkpoints survive this."""
        if prints:
            with suppress(OSError):
                start = b"\n" + _SHOW_CURSOR if os.isatty(stderr) else b""
                os.write(
                    stderr,
                    start + printable(f"error: {self._verdict}\n{_RESUME}\n").encode(),
                )
        with suppress(Exception):  # Nothing may prevent the exit.
            stack = "".join(traceback.format_stack(sys._current_frames()[self._worker]))
            log_file.write(f"error: {self._verdict}\nThis rank was at:\n{stack}")
        time.sleep(2 * _INTERVAL)  # Let the others get the verdict before a launcher kills them.
        os._exit(EXIT_RANK_LOST)
