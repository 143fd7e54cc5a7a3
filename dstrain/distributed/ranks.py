"""The group of ranks, and ways for it to fail as one."""

import functools
import json
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from dstrain import messages
from dstrain.distributed.environment import Seat, is_launched
from dstrain.distributed.hardware import claim_device
from dstrain.errors import UserError, first_line

T = TypeVar("T")

COLLECTIVE_TIMEOUT = timedelta(minutes=30)
# For waiting on a download, a tokenisation or a disk. A dead rank still ends the wait at once,
# because its sockets close.
_PATIENCE = timedelta(days=7)


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    seat: Seat
    device: torch.device
    _patient_group: Any

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @functools.cached_property
    def for_background(self) -> "Ranks":
        """The same ranks on a channel of their own, for a thread that runs beside the loop."""
        return replace(self, _patient_group=_new_patient_group())

    def sum(self, values: Sequence[Any]) -> list[float]:
        """Total each number, or one-element tensor, over all ranks."""
        scalars = [torch.as_tensor(v, dtype=torch.float64, device=self.device) for v in values]
        totals = torch.stack(scalars)
        dist.all_reduce(totals)
        return totals.tolist()

    def gather(self, value: Any) -> list[Any]:
        """Every rank's JSON value, on every rank. Waits as long as the slowest one takes."""
        encoded = torch.frombuffer(bytearray(json.dumps(value).encode()), dtype=torch.uint8)
        sizes = [int(size) for size in self._all_gather(torch.tensor([len(encoded)]))]
        padded = torch.nn.functional.pad(encoded, (0, max(sizes) - len(encoded)), value=ord(" "))
        return [json.loads(text.numpy().tobytes()) for text in self._all_gather(padded)]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Leave the block together; if it fails on any rank, it fails on all.

        The block must hold no collective, since a rank that failed would never join it.
        """
        failure = None
        try:
            yield
        except UserError as error:
            failure = str(error)
        except Exception as error:
            self.gather(f"rank {self.rank} failed: {type(error).__name__}: {first_line(error)}")
            raise
        if failures := list(filter(None, self.gather(failure))):
            raise UserError(failures[0])

    def on_main(self, work: Callable[[], T]) -> T:
        """Run `work` on rank 0 alone, and give every rank its JSON result."""
        with self.together():
            result = work() if self.is_main else None
        return self.gather(result)[0]

    def one_first(self, work: Callable[[], T]) -> T:
        """Run `work` on one rank of each machine, to fill a cache, and then on the others."""
        for turn in (True, False):
            with self.together():
                if turn == (self.seat.local_rank == 0):
                    result = work()
        return result

    def all_arrive(self, within: timedelta) -> bool:
        """A barrier that gives up."""
        try:
            dist.monitored_barrier(self._patient_group, timeout=within)
        except RuntimeError:
            return False
        return True

    def _all_gather(self, tensor: torch.Tensor) -> list[torch.Tensor]:
        gathered = [torch.empty_like(tensor) for _ in range(self.size)]
        dist.all_gather(gathered, tensor, group=self._patient_group)
        return gathered


def join() -> Ranks:
    """The ranks of this job: an existing process group, the launcher's, or this process alone."""
    if not dist.is_initialized():
        _start_process_group()
    return _ranks_of(dist.group.WORLD)


def _start_process_group() -> None:
    launched = is_launched()
    rank, size = (int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])) if launched else (0, 1)
    dist.init_process_group(
        "nccl" if torch.cuda.is_available() else "gloo",
        store=None if launched else dist.HashStore(),
        rank=rank,
        world_size=size,
        timeout=COLLECTIVE_TIMEOUT,
    )


@functools.cache
def _ranks_of(world: dist.ProcessGroup) -> Ranks:
    rank, size = world.rank(), world.size()
    if rank:
        messages.mute()
    seat = Seat.of(rank, size)
    return Ranks(rank, size, seat, claim_device(seat), _new_patient_group())


def _new_patient_group() -> Any:
    return dist.new_group(backend="gloo", timeout=_PATIENCE)
