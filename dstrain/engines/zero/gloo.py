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
    _exchange(others, received, group)
    total = output.view(-1).copy_(own)
    for part in received.values():
        total += part
    return None


def all_gather(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Any:
    """Each rank's part goes straight to its place."""
    if async_op:
        return dist.all_gather_into_tensor(output_tensor, input_tensor, group, async_op)
    own, others = _parts(output_tensor, group)
    if own.data_ptr() != input_tensor.data_ptr():
        own.copy_(input_tensor.detach().flatten())
    _exchange(dict.fromkeys(others, own), others, group)
    return None


def _parts(whole: Tensor, group: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """This rank's, and the others' by rank."""
    size = dist.get_world_size(group)
    parts = dict(enumerate(whole.detach().view(size, whole.numel() // size)))
    return parts.pop(dist.get_rank(group)), parts


def _exchange(sent: Mapping[int, Tensor], received: Mapping[int, Tensor], group: Any) -> None:
    transfers = [dist.irecv(part, group=group, group_src=peer) for peer, part in received.items()]
    transfers += [dist.isend(part, group=group, group_dst=peer) for peer, part in sent.items()]
    for transfer in filter(None, transfers):
        transfer.wait()
