"""Manages this rank's process groups, whoever made them. torch has only private APIs for this."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

# Control groups wait out downloads, tokenisation and disks. The watchdog detects a lost rank.
_CONTROL_TIMEOUT = timedelta(days=7)
_UNUSED_TAG = 7357
_control_groups: set[Any] = set()


def new_control_group(on_shutdown: ExitStack) -> Any:
    """Return a new gloo group with a long time-out, which `on_shutdown` destroys."""
    _control_groups.add(group := dist.new_group(backend="gloo", timeout=_CONTROL_TIMEOUT))
    on_shutdown.callback(destroy, group)
    return group


def exists(group: Any) -> bool:
    return group in c10d._world.pg_map


def destroy(group: Any) -> None:
    _control_groups.discard(group)
    if exists(group):  # The user may have destroyed it already.
        dist.destroy_process_group(group)


@contextmanager
def timing_out(timeout: timedelta) -> Iterator[None]:
    """Set the time-out of all but the control groups. DeepSpeed's would keep torch's default."""
    with ExitStack() as stack:
        for group in _world_sized_groups() - _control_groups:
            for backend in map(group._get_backend, group._device_types):
                with suppress(AttributeError):  # The backend is neither gloo nor NCCL.
                    stack.callback(backend._set_default_timeout, backend.options._timeout)
                    backend._set_default_timeout(timeout)
        yield


def collectives_begun() -> int:
    """Count the collectives begun outside control groups. A straggler has begun the fewest."""
    count = 0
    for group in _world_sized_groups() - _control_groups:
        with suppress(RuntimeError):  # Not every backend counts them.
            count += group._get_sequence_number_for_group()
    return count


def close_connections() -> None:
    """Make the other ranks' collectives fail: gloo closes a connection when a wait times out."""
    peers = set(range(dist.get_world_size())) - {dist.get_rank()}
    for group in _world_sized_groups():
        if dist.get_backend(group) != "gloo":
            continue
        for peer in peers:
            with suppress(RuntimeError):
                request: Any = dist.irecv(torch.zeros(1), peer, group, tag=_UNUSED_TAG)
                request.wait(timedelta(milliseconds=1))


def _world_sized_groups() -> set[Any]:
    sizes = {group: group.size() for group in list(c10d._world.pg_map)}
    largest = max(sizes.values(), default=0)
    return {group for group, size in sizes.items() if size == largest}
