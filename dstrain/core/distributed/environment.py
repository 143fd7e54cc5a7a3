"""Finds the launcher and reads its environment variables. It imports no torch."""

import functools
import os
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import psutil

from dstrain.core.errors import UserError

_RENDEZVOUS = ("RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT")
SUPERVISED = "DSTRAIN_SUPERVISED"
_LAUNCHER_GRACE = 30  # seconds: fixed in deepspeed, and torchrun's default
EXIT_RANK_LOST = 69  # EX_UNAVAILABLE


class RankLost(UserError):
    """Another rank never came, or has gone."""


def is_launched() -> bool:
    """Return whether a launcher started this process as one of its ranks."""
    present = [name for name in _RENDEZVOUS if os.environ.get(name)]
    if len(present) == len(_RENDEZVOUS):
        return True
    # Clusters often export the address to every job; only a rank or a size asks for a group.
    if os.environ.get("WORLD_SIZE", "1") == "1" and os.environ.get("RANK", "0") == "0":
        return False
    missing = [name for name in _RENDEZVOUS if name not in present]
    raise UserError(
        f"the environment sets {', '.join(present)} but not {', '.join(missing)}\n"
        "Start with deepspeed, torchrun or `dstrain train --nproc N`, or unset those variables."
    )


@dataclass(frozen=True)
class LocalRankInfo:
    """Gives this process's position among the ranks of its own machine."""

    local_rank: int
    local_size: int

    @classmethod
    def of(cls, rank: int, hosts: Sequence[str]) -> "LocalRankInfo":
        """Take the launcher's word, or else count the ranks that have this one's host name."""
        neighbours = [other for other, host in enumerate(hosts) if host == hosts[rank]]
        # torchrun sets LOCAL_WORLD_SIZE; the deepspeed launcher sets LOCAL_SIZE.
        said = os.environ.get("LOCAL_WORLD_SIZE") or os.environ.get("LOCAL_SIZE")
        position = rank % int(said) if said else neighbours.index(rank)
        return cls(int(os.environ.get("LOCAL_RANK") or position), int(said or len(neighbours)))


@dataclass(frozen=True)
class Launcher:
    """Holds the processes that started this rank, if they are known to wait for it."""

    processes: tuple[psutil.Process, ...] = ()
    seconds_until_killed: float | None = None  # from when the launcher forwards a signal

    def has_died(self) -> bool:
        try:
            return any(
                not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
                for process in self.processes
            )
        except psutil.NoSuchProcess:
            return True


@functools.cache
def find_launcher() -> Launcher:
    """Return this rank's launcher. Call it early: a launcher that has died leaves no trace."""
    try:
        parents = psutil.Process().parents()[:2]
        commands = [" ".join(parent.cmdline()) for parent in parents]
    except psutil.Error:
        return Launcher()
    if commands and "deepspeed.launcher.launch" in commands[0]:
        # The `deepspeed` command starts that launcher, and passes it no signal when it is killed.
        has_outer = len(commands) == 2 and bool(re.search(r"/(deepspeed|ds) ", commands[1]))
        return Launcher(tuple(parents[: 1 + has_outer]), _LAUNCHER_GRACE)
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return Launcher(tuple(parents[:1]), _LAUNCHER_GRACE)
    return Launcher(tuple(parents[:1]) if SUPERVISED in os.environ else ())


def preemption_check(world_size: int) -> Callable[[], bool]:
    """Return a function that tells whether Ray has announced a preemption.

    Inside a Ray Train worker it is a barrier, so every rank must call it equally often.
    """
    train = sys.modules.get("ray.train")
    if train is None or not hasattr(train, "get_preemption_info"):
        return lambda: False
    try:
        if train.get_context().get_world_size() != world_size:  # The workers are not these ranks.
            return lambda: False
    except (RuntimeError, DeprecationWarning):  # Ray raises these outside a worker, and in Tune.
        return lambda: False
    return lambda: train.get_preemption_info() is not None
