"""Collectives for gloo that exchange parts directly. Its own go through a copy of the whole."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def reduce_scatter(
    output: Tensor, whole: Tensor, op: Any, group: Any = None, async_op: bool = False
) -> Any:
    """Each rank sends every other its part, and adds up what it gets."""
    if async_op or op != dist.ReduceOp.SUM:
        return dist.reduce_scatter_tensor(output, whole, op, group, async_op)
    own, others = _parts(whole, group)
    received = {peer: torch.empty_like(part) for peer, part in others.items()}
    _Exchange(others, received, group).wait()
    total = output.view(-1).copy_(own)
    for part in received.values():
        total += part
    return None


def all_gather(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Any:
    """Each rank's part goes straight to its place."""
    own, others = _parts(output_tensor, group)
    if own.data_ptr() != input_tensor.data_ptr():
        own.copy_(input_tensor.detach().flatten())
    exchange = _Exchange(dict.fromkeys(others, own), others, group)
    return exchange if async_op else exchange.wait()


def _parts(whole: Tensor, group: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """This rank's, and the others' by rank."""
    size = dist.get_world_size(group)
    parts = dict(enumerate(whole.detach().view(size, whole.numel() // size)))
    return parts.pop(dist.get_rank(group)), parts


class _Exchange:
    """Several may be under way: gloo pairs sends and receives in the order that they began."""

    def __init__(
        self, sent: Mapping[int, Tensor], received: Mapping[int, Tensor], group: Any
    ) -> None:
        self._transfers: list[Any] = [
            *(dist.irecv(part, group=group, group_src=peer) for peer, part in received.items()),
            *(dist.isend(part, group=group, group_dst=peer) for peer, part in sent.items()),
        ]

    def wait(self) -> None:
        with torch.profiler.record_function("gloo:exchange"):
            while self._transfers:  # a second wait for the same one would never end
                self._transfers.pop().wait()
