"""A reduce-scatter for gloo, whose own all-reduces a copy of the whole input and keeps one part."""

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
    rank, parts = dist.get_rank(group), whole.view(dist.get_world_size(group), -1)
    received = {peer: torch.empty_like(part) for peer, part in enumerate(parts) if peer != rank}
    transfers = [dist.irecv(part, group=group, group_src=peer) for peer, part in received.items()]
    transfers += [dist.isend(parts[peer], group=group, group_dst=peer) for peer in received]
    for transfer in filter(None, transfers):
        transfer.wait()
    total = output.view(-1).copy_(parts[rank])
    for part in received.values():
        total += part
    return None
