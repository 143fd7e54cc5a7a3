"""The process groups of this rank, whoever made them. torch offers all of this only in private."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

# For waiting on a download, a tokenisation or a disk. The watch ends the wait if a rank is lost.
_PATIENCE = timedelta(days=7)
_UNUSED_TAG = 7357
_patient: set[Any] = set()


def new_control_group(on_shutdown: ExitStack) -> Any:
    _patient.add(group := dist.new_group(backend="gloo", timeout=_PATIENCE))
    on_shutdown.callback(destroy, group)
    return group


def exists(group: Any) -> bool:
    return group in c10d._world.pg_map


def destroy(group: Any) -> None:
    _patient.discard(group)
    if exists(group):  # The user may have destroyed it already.
        dist.destroy_process_group(group)


@contextmanager
def timing_out(timeout: timedelta) -> Iterator[None]:
    """DeepSpeed makes groups of its own, which would keep torch's default: 10 minutes on nccl."""
    with ExitStack() as stack:
        for group in _of_all_ranks() - _patient:
            for backend in map(group._get_backend, group._device_types):
                with suppress(AttributeError):  # neither gloo nor nccl
                    stack.callback(backend._set_default_timeout, backend.options._timeout)
                    backend._set_default_timeout(timeout)
        yield


def collectives_begun() -> int:
    """Those that have a time-out. A rank that the others wait for has begun fewer than they."""
    count = 0
    for group in _of_all_ranks() - _patient:
        with suppress(RuntimeError):  # a backend that does not count
            count += group._get_sequence_number_for_group()
    return count


def hang_up() -> None:
    """Make the other ranks' collectives fail: gloo hangs up when a wait times out."""
    peers = set(range(dist.get_world_size())) - {dist.get_rank()}
    for group in _of_all_ranks():
        for peer in peers if dist.get_backend(group) == "gloo" else ():
            with suppress(RuntimeError):
                request: Any = dist.irecv(torch.zeros(1), peer, group, tag=_UNUSED_TAG)
                request.wait(timedelta(milliseconds=1))


def _of_all_ranks() -> set[Any]:
    sizes = {group: group.size() for group in list(c10d._world.pg_map)}
    largest = max(sizes.values(), default=0)
    return {group for group, size in sizes.items() if size == largest}
