"""Starts or joins the process group, and offers the collectives that coordinate its ranks."""

import atexit
import functools
import itertools
import json
import os
import socket
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast
from urllib.parse import urlsplit

import torch
import torch.distributed as dist
from filelock import FileLock

from dstrain.core.distributed import groups, heartbeat, xla
from dstrain.core.distributed.environment import LocalRankInfo, RankLost, is_launched
from dstrain.core.distributed.hardware import claim_device, only_gpu
from dstrain.core.distributed.mesh import Axis, Mesh
from dstrain.core.distributed.watchdog import DEFAULT_TIMEOUT, Watchdog
from dstrain.core.errors import UserError, first_line
from dstrain.core.files import cache_folder, fingerprint
from dstrain.core.logs import messages

if TYPE_CHECKING:
    from dstrain.config.options import RunConfig

T = TypeVar("T")

_SHORTEST_TIMEOUT = 10
_SECONDS_TO_SETTLE = 0.2
_on_shutdown, _generations = ExitStack(), itertools.count()
_init_method: str | None = None  # It is set only if this module started the process group.


@dataclass(frozen=True)
class Ranks:
    """Represents the job as one rank sees it. Every rank must call each method."""

    rank: int
    size: int
    local: LocalRankInfo
    device: torch.device
    mesh: Mesh
    on_shutdown: ExitStack  # `shutdown` closes it.
    watchdog: Watchdog
    _control_group: Any
    _is_background: bool = False
    _by_degrees: dict[Any, "Ranks"] = field(default_factory=dict, compare=False)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def is_shut_down(self) -> bool:
        return not groups.exists(self._control_group)

    @functools.cached_property
    def for_background(self) -> "Ranks":
        """Return these ranks with a control group of their own, for a background thread."""
        group = groups.new_control_group(self.on_shutdown)
        return replace(self, _control_group=group, _is_background=True)

    def on(self, mesh: Mesh) -> "Ranks":
        """Return these ranks laid out with the sizes of a plan's mesh."""
        degrees = tuple(mesh.degrees.items())
        if not degrees:
            return self
        if degrees not in self._by_degrees:
            own = groups.with_groups(
                Mesh.of(self.size, self.rank, **mesh.degrees), self.on_shutdown
            )
            self._by_degrees[degrees] = replace(self, mesh=own)
        return self._by_degrees[degrees]

    def all_reduce(self, values: Sequence[Any], axis: Axis | None = None) -> list[float]:
        """Sum each number, or one-element tensor, over a mesh axis or else all ranks."""
        if (axis or self).size == 1:
            return list(map(float, values))
        scalars = [torch.as_tensor(v, dtype=torch.float64, device=self.device) for v in values]
        totals = torch.stack(scalars)
        dist.all_reduce(totals, group=axis and axis.group)
        return totals.tolist()

    def reduce_on_host(self, values: Sequence[float], op: Any = dist.ReduceOp.SUM) -> list[float]:
        """All-reduce numbers without the device, waiting as long as the slowest rank takes."""
        totals = torch.tensor(values, dtype=torch.float64)
        if self.size > 1:
            with self._untimed(), self.watchdog.naming_lost_ranks():
                dist.all_reduce(totals, op, self._control_group)
        return totals.tolist()

    def barrier(self) -> None:
        """Wait for every rank, up to --ddp_timeout. After slow work, use `gather` instead."""
        self.all_reduce([0])

    def gather(self, value: Any) -> list[Any]:
        """All-gather a JSON value, waiting as long as the slowest rank takes."""
        if self.size == 1:
            return [json.loads(json.dumps(value))]
        return list(map(_decoded, self._all_gather(self._encoded(value))))

    def gather_to_main(self, value: Any) -> list[Any]:
        """Return every rank's JSON value on rank 0, and an empty list on the others."""
        if self.size == 1:
            return self.gather(value)
        text = self._encoded(value)
        texts = [text.clone() for _ in range(self.size * self.is_main)]
        with self._untimed(), self.watchdog.naming_lost_ranks():
            dist.gather(text, texts or None, 0, self._control_group)
        return list(map(_decoded, texts))

    def gather_objects(self, value: T) -> list[T]:
        """All-gather a picklable object, waiting as long as the slowest rank takes."""
        gathered: list[Any] = [None] * self.size
        with self._untimed(), self.watchdog.naming_lost_ranks():
            dist.all_gather_object(gathered, value, group=self._control_group)
        return gathered

    @contextmanager
    def sync_errors(self) -> Iterator[None]:
        """Leave the block together; if it fails on any rank, it fails on all.

        The block must hold no collective, since a rank that failed would never join it.
        """
        failure = None
        try:
            with self._untimed():
                yield
        except UserError as error:
            failure = str(error)
        except Exception as error:
            self._first_of(f"rank {self.rank} failed: {type(error).__name__}: {first_line(error)}")
            raise
        if first := self._first_of(failure):
            raise UserError(first)

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give every rank its JSON result."""
        with self.sync_errors():
            result = work() if self.is_main else None
        return cast(T, self._broadcast(result, 0))

    def one_first(self, work: Callable[[], T]) -> T:
        """Run `work` on one rank of each machine, to fill a cache, and then on the others."""
        for turn in (True, False):
            with self.sync_errors():
                if turn == (self.local.local_rank == 0):
                    result = work()
        return result

    def in_turn(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0, then on the others, under a file lock that other jobs share."""
        place = f"{Path.cwd()} {getattr(work, '__qualname__', type(work).__name__)}"
        lock = cache_folder() / "locks" / fingerprint(place)
        if not self.is_main:
            self.gather(None)
        with FileLock(lock):
            result = work()
        if self.is_main:
            self.gather(None)
        self.gather(None)
        return result

    def all_arrive(self, within: timedelta) -> bool:
        """Wait at a barrier, and return whether every rank reached it in time."""
        try:
            dist.monitored_barrier(self._control_group, timeout=within)
        except RuntimeError:
            return False
        return True

    def _first_of(self, failure: str | None) -> str | None:
        """Return the failure of the lowest rank that has one."""
        (first,) = self.reduce_on_host([self.rank if failure else self.size], dist.ReduceOp.MIN)
        return self._broadcast(failure, int(first)) if first < self.size else None

    def _broadcast(self, value: Any, source: int) -> Any:
        text = self._encoded(value if self.rank == source else None)
        if self.size > 1:
            with self._untimed(), self.watchdog.naming_lost_ranks():
                dist.broadcast(text, source, self._control_group)
        return _decoded(text)

    def _encoded(self, value: Any) -> torch.Tensor:
        """Return the value as JSON, padded to the same length on every rank."""
        text = json.dumps(value).encode()
        (size,) = self.reduce_on_host([len(text)], dist.ReduceOp.MAX)
        return torch.frombuffer(bytearray(text.ljust(int(size))), dtype=torch.uint8)

    def _untimed(self) -> AbstractContextManager[None]:
        return self.watchdog.armed() if self._is_background else self.watchdog.untimed()

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        with self._untimed(), self.watchdog.naming_lost_ranks():
            dist.all_gather(gathered, tensor, group=self._control_group)
        return gathered


def _decoded(text: torch.Tensor) -> Any:
    return json.loads(text.numpy().tobytes())


def join() -> Ranks:
    """Return this job's ranks: an existing process group, the launcher's, or only this process."""
    if not dist.is_initialized():
        _start_process_group(None, None, DEFAULT_TIMEOUT)
    return _ranks_of(dist.group.WORLD)


def shutdown() -> None:
    """End the process group that dstrain started, with its watchdog. Call it on every rank.

    The group is all that outlives a call to dstrain, and it also ends with the process. A group
    that your own code started is left running. A later call starts a new group, but a Trainer that
    was made before cannot be used again.

    Example:
        >>> dstrain.train("run.yaml")
        >>> dstrain.shutdown()
    """
    _on_shutdown.close()


def join_as_asked(options: "RunConfig") -> Ranks:
    """Join the process group with the backend, init method and time-out of these options."""
    backend, method = options.ddp_backend, options.ddp_init_method
    if backend == "nccl" and not torch.cuda.is_available():
        raise UserError("nccl needs a GPU, and there is none\nLeave --ddp_backend out.")
    if options.ddp_timeout < _SHORTEST_TIMEOUT:
        raise UserError(
            f"--ddp_timeout is {options.ddp_timeout:g} s, which a healthy rank may be late by\n"
            f"Give {_SHORTEST_TIMEOUT}s or more."
        )
    if not dist.is_initialized():
        _start_process_group(backend, method, options.ddp_timeout)
    elif (backend and backend not in dist.get_backend()) or method not in (None, _init_method):
        raise UserError(
            f"a {dist.get_backend()} process group exists already\n"
            "Leave --ddp_backend and --ddp_init_method out, or let dstrain start it."
        )
    ranks = join()
    ranks.watchdog.timeout = options.ddp_timeout
    return ranks


def _start_process_group(backend: str | None, method: str | None, seconds: float) -> None:
    global _init_method
    is_multi_rank = bool(method) or is_launched()
    place = os.environ if is_multi_rank else {}
    if method and not method.startswith(("env://", "tcp://", "file://")):
        raise UserError(f"--ddp_init_method is {method}\nStart it with env://, tcp:// or file://.")
    rank, size = int(place.get("RANK", 0)), int(place.get("WORLD_SIZE", 1))
    timeout = timedelta(seconds=seconds)
    try:
        store = dist.HashStore() if not is_multi_rank else _store(method, rank, size, timeout)
        dist.init_process_group(
            backend or ("nccl" if torch.cuda.is_available() else "gloo"),
            store=dist.PrefixStore(f"dstrain/{next(_generations)}", store),
            rank=rank,
            world_size=size,
            timeout=timeout,
        )
        if dist.get_backend() != "gloo":  # NCCL connects lazily; gloo detects a missing rank now.
            dist.destroy_process_group(dist.new_group(backend="gloo", timeout=timeout))
    except RuntimeError as error:
        if dist.is_initialized():
            dist.destroy_process_group()
        where = method or f"{place.get('MASTER_ADDR')}:{place.get('MASTER_PORT')}"
        raise RankLost(
            f"rank {rank} of {size} could not meet the others at {where}: {first_line(error)}\n"
            "Check that all have started, that the port is free, and that GLOO_SOCKET_IFNAME names "
            "the network between the machines."
        ) from None
    _init_method = method
    _on_shutdown.callback(groups.destroy, dist.group.WORLD)


@functools.cache
def _store(method: str | None, rank: int, size: int, timeout: timedelta) -> dist.Store:
    """Keep the store past a shutdown, or a rank that starts again could reach a closing one."""
    store: dist.Store = next(dist.rendezvous(method or "env://", rank, size, timeout=timeout))[0]
    store.set_timeout(timeout)
    return store


@functools.cache
def _ranks_of(world: dist.ProcessGroup) -> Ranks:
    rank, size = world.rank(), world.size()
    _on_shutdown.callback(_ranks_of.cache_clear)
    if rank:
        messages.set_speaking(False)
        _on_shutdown.callback(messages.set_speaking, True)
    # gloo's threads need the GIL to let go of the last collective's tensors. One that gets it only
    # once Python is shutting down aborts the process, after a run that went well.
    atexit.register(time.sleep, _SECONDS_TO_SETTLE)
    control_group = groups.new_control_group(_on_shutdown)
    places: list[Any] = [(socket.gethostname(), only_gpu())] * size
    if size > 1:
        dist.all_gather_object(places, places[rank], group=control_group)
    hosts, gpus = map(list, zip(*places, strict=True))
    local = LocalRankInfo.of(rank, hosts)
    watchdog = Watchdog(rank, local.local_rank)
    watchdog.hosts = hosts
    if size > 1 and xla.device():
        raise UserError(
            f"{size} ranks were started, but dstrain uses one XLA device, in one process\n"
            "Start it without a launcher, or set USE_TORCH_XLA=0 to train on the CPU."
        )
    device = claim_device(local, has_own_gpu=bool(gpus[rank]) and gpus.count(gpus[rank]) == 1)
    mesh = Mesh.of(size, rank)
    ranks = Ranks(rank, size, local, device, mesh, _on_shutdown, watchdog, control_group)
    if size > 1 and not groups.is_fake():
        _start_watchdog(ranks)
    if device.type == "cuda":  # NCCL can hang or warn at exit if its group is still there.
        atexit.register(_shut_down_at_exit, watchdog)
    return ranks


def _shut_down_at_exit(watchdog: Watchdog) -> None:
    # After a failure, NCCL would wait for a collective that this rank never joined.
    if not (hasattr(sys, "last_value") or watchdog.own.has_failed):
        shutdown()


def _start_watchdog(ranks: Ranks) -> None:
    given = urlsplit(_init_method or "").hostname, os.environ.get("MASTER_ADDR")
    addresses = [*filter(None, given), ranks.watchdog.hosts[0]]
    if connected := heartbeat.connect(ranks.rank, addresses, ranks.gather):
        _on_shutdown.callback(ranks.watchdog.start(connected))
    else:
        messages.notice(
            f"not every rank can connect to rank 0 at {addresses[0]}, so a lost rank will not be "
            "named, and is missed only in a training step. Set MASTER_ADDR to rank 0's machine."
        )
