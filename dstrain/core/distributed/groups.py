"""Manages this rank's process groups, whoever made them. torch has only private APIs for this."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d as c10d

from dstrain.core.distributed.mesh import Mesh

# Control groups wait out downloads, tokenisation and disks. The watchdog detects a lost rank.
_CONTROL_TIMEOUT = timedelta(days=7)
_UNUSED_TAG = 7357
_control_groups: set[Any] = set()


def new_control_group(on_shutdown: ExitStack) -> Any:
    """Return a new gloo group with a long time-out, which `on_shutdown` destroys."""
    group = dist.new_group(backend=None if is_fake() else "gloo", timeout=_CONTROL_TIMEOUT)
    _control_groups.add(group)
    on_shutdown.callback(destroy, group)
    return group


def is_fake() -> bool:
    """Return whether this is torch's fake process group, in which no other rank exists."""
    return bool(dist.get_backend() == "fake")


def with_groups(mesh: Mesh, on_shutdown: ExitStack) -> Mesh:
    """Return the mesh with the groups of its data and sequence axes. Every rank must call this."""
    grid = torch.arange(mesh.world_size).view(mesh.data.size, mesh.sequence.size, mesh.tensor.size)
    axes = {}
    for dimension, name in enumerate(("data", "sequence")):
        if 1 < (axis := getattr(mesh, name)).size < mesh.world_size:
            members = grid.movedim(dimension, -1).reshape(-1, axis.size).tolist()
            group, _ = dist.new_subgroups_by_enumeration(members)
            on_shutdown.callback(destroy, group)
            axes[name] = replace(axis, group=group)
    return replace(mesh, **axes)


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
        for group in set(c10d._world.pg_map) - _control_groups:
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
    for group in list(c10d._world.pg_map):
        if dist.get_backend(group) != "gloo":
            continue
        for peer in set(dist.get_process_group_ranks(group)) - {dist.get_rank()}:
            with suppress(RuntimeError):
                request: Any = dist.irecv(torch.zeros(1), peer, group, tag=_UNUSED_TAG)
                request.wait(timedelta(milliseconds=1))


def _world_sized_groups() -> set[Any]:
    sizes = {group: group.size() for group in list(c10d._world.pg_map)}
    largest = max(sizes.values(), default=0)
    return {group for group, size in sizes.items() if size == largest}
