"""Ending the job, and naming the rank, when one dies, falls silent or keeps the others waiting.

A thread on each rank tells rank 0 twice a second how far the rank has got, and hears its verdict.
The thread goes on while its rank downloads or tokenises, so that work may take any time.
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
_BEAT = 0.5  # seconds
_LONGEST_BEAT = 2.0  # in a longer one this process was suspended, as its peers may have been
_MOST_SECONDS_TO_END = 30
_NAMES_SHOWN = 4
_REPORTED = ("collectives", "is_armed", "is_patient", "has_failed")
_SHOW_CURSOR = b"\x1b[?25h"
_GO_ON = "Run the same command, here or on other machines, to go on from the last checkpoint."


@dataclass
class Peer:
    """What was last heard of a rank."""

    collectives: int = 0
    is_armed: bool = False
    is_patient: bool = False  # in work or a wait that may take any time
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
    """Why the job cannot go on. `still_for` is the time since any rank began a collective."""

    def those(is_at_fault: Callable[[Peer], bool]) -> str | None:
        ranks = sorted(rank for rank, peer in peers.items() if is_at_fault(peer))
        return name_ranks(ranks, hosts) if ranks else None

    if names := those(lambda peer: peer.is_gone and peer.is_armed):
        return f"{names} died\nIf it left no error, it was killed, most often for lack of memory."
    # Only gloo can be made to wake the ranks that wait for one that has raised.
    is_awaited = any(peer.is_armed and not peer.has_failed for peer in peers.values())
    if is_awaited and (names := those(lambda peer: peer.is_gone and peer.has_failed)):
        return f"{names} failed\nIts error is in its output, and in its log."
    if names := those(lambda peer: not peer.is_gone and peer.silent_for >= limit):
        return (
            f"{names} sent no sign of life for {limit:.0f} s\n"
            "Its machine or the link to it is down, or the process is frozen."
        )
    # Until a silence is long enough to judge, the silent rank's count may be out of date.
    is_known = all(peer.is_gone or peer.silent_for < limit / 2 for peer in peers.values())
    if still_for < limit or not is_known:
        return None
    # A user's sends count too, and leave counts apart for good: patient ranks show nothing by them.
    timed = [peer for peer in peers.values() if not (peer.is_patient or peer.has_failed)]
    ahead = max((peer.collectives for peer in timed if peer.is_armed), default=0)
    last = min((peer.collectives for peer in timed), default=0)
    if last < ahead:
        names = those(lambda peer: peer.collectives == last and peer in timed)
        return (
            f"{names} kept the others waiting for {limit:.0f} s\n"
            "If it was slow and not stuck, raise --ddp_timeout."
        )
    return None


class Watchdog:
    """It ends a process only while that is on duty: working for dstrain, or waiting in it."""

    def __init__(self, rank: int, local_rank: int) -> None:
        self.timeout = DEFAULT_TIMEOUT
        self.hosts: Sequence[str] = ()
        self.gone: list[int] = []  # the ranks whose processes have ended
        self._rank, self._local_rank = rank, local_rank
        self._lines: Mapping[int, HeartbeatSocket] = {}
        self.own = Peer()
        self._peers = {rank: self.own}
        self._worker = threading.get_ident()
        self._duties, self._counting = 0, threading.Lock()
        self._verdict: str | None = None
        self._has_waited = False
        self.is_broken = False  # This rank has closed its connections after a failure.

    def start(self, lines: Mapping[int, HeartbeatSocket]) -> Callable[[], None]:
        """Start the heartbeat thread, and return the function that stops it."""
        self._lines = lines
        self._peers |= {rank: Peer() for rank in lines}
        stop = threading.Event()
        # Its own copy of stderr, which a run may point at a log file later.
        thread = threading.Thread(
            target=self._keep, args=(stop, os.dup(2)), name="dstrain-watch", daemon=True
        )
        thread.start()

        @atexit.register
        def end() -> None:
            stop.set()
            thread.join()

        return end

    @property
    def backstop(self) -> timedelta:
        """For torch's own time-outs, which name no rank and so should come second."""
        return timedelta(seconds=self.timeout + 4 * _BEAT)

    @contextmanager
    def armed(self) -> Iterator[None]:
        self._count_duty(+1)
        try:
            yield
        finally:
            self._count_duty(-1)

    @contextmanager
    def patiently(self) -> Iterator[None]:
        was_patient, self.own.is_patient = self.own.is_patient, True
        try:
            with self.armed():
                yield
        finally:
            self.own.is_patient = was_patient

    @contextmanager
    def naming_the_lost(self) -> Iterator[None]:
        """gloo notices a closed connection first, but knows only its address."""
        try:
            yield
        except RuntimeError as error:
            if not self._lines or "gloo/transport" not in str(error):
                raise
            if not self._has_waited:
                self._has_waited = True
                time.sleep(3 * _BEAT)
            if self._verdict:
                time.sleep(10 * _BEAT)  # the thread is ending the process
            if not self.gone:
                raise
            names = name_ranks(self.gone, self.hosts)
            raise RankLost(f"{names} left the job before its end\n{_GO_ON}") from error

    def _count_duty(self, change: int) -> None:
        with self._counting:
            self._duties += change
            if self.own.is_armed != bool(self._duties):
                self.own.is_armed = bool(self._duties)
                self._report()  # at once, so that an exit right after this is not taken for a death

    def _report(self) -> None:
        state = {name: getattr(self.own, name) for name in _REPORTED}
        for line in self._lines.values():
            line.send(state | {"verdict": self._verdict, "gone": self.gone})

    def _keep(self, stop: threading.Event, stderr: int) -> None:
        own, clock = self.own, time.monotonic()
        counts: list[int] = []
        told: dict[str, Any] = {}
        still_for = 0.0
        while not stop.wait(_BEAT):
            elapsed, clock = min(time.monotonic() - clock, _LONGEST_BEAT), time.monotonic()
            own.collectives = groups.collectives_begun()
            told = self._listen(elapsed) or told
            before, counts = counts, [peer.collectives for peer in self._peers.values()]
            is_still = counts == before and any(peer.is_armed for peer in self._peers.values())
            still_for = still_for + elapsed if is_still else 0.0
            # Early enough that every process has ended when the time-out is up.
            limit = self.timeout - min(self.timeout / 4, _MOST_SECONDS_TO_END)
            # Only rank 0 sees every count.
            found = judge(self._peers, self.hosts, still_for if self._rank == 0 else 0, limit)
            with self._counting:
                self._verdict = told.get("verdict") or found
                self.gone = told.get("gone") or [r for r, p in self._peers.items() if p.is_gone]
                self._report()
            if self._verdict and own.is_armed:
                # Each machine says it once. Where rank 0 is the one lost, rank 1 stands in.
                stands_in = self._rank == 1 and not told.get("verdict")
                self._end(stderr, speaks=self._local_rank == 0 or stands_in)
        for line in self._lines.values():  # an exit can be slow, and would pass for a silence
            line.close()

    def _listen(self, elapsed: float) -> dict[str, Any] | None:
        """Take in the news, and return rank 0's if there is any."""
        from_main = None
        for rank, line in self._lines.items():
            peer, state = self._peers[rank], line.receive()
            peer.silent_for = 0.0 if state else peer.silent_for + elapsed
            peer.is_gone = line.is_closed
            if state:
                vars(peer).update({name: state[name] for name in _REPORTED})
                from_main = state if rank == 0 else None
        return from_main

    def _end(self, stderr: int, speaks: bool) -> None:
        """Nothing can wake a rank from every kind of wait. Checkpoints are safe from an exit."""
        if speaks:
            with suppress(OSError):
                start = b"\n" + _SHOW_CURSOR if os.isatty(stderr) else b""
                os.write(stderr, start + printable(f"error: {self._verdict}\n{_GO_ON}\n").encode())
        with suppress(Exception):  # the exit must follow whatever happens
            stack = "".join(traceback.format_stack(sys._current_frames()[self._worker]))
            log_file.write(f"error: {self._verdict}\nThis rank was at:\n{stack}")
        time.sleep(2 * _BEAT)  # for the others to hear it, before a launcher kills them
        os._exit(EXIT_RANK_LOST)
