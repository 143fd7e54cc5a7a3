"""These gloo collectives exchange shards directly, where gloo's own copy the full tensor."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


def reduce_scatter(
    output: Tensor, full: Tensor, op: Any, group: Any = None, async_op: bool = False
) -> Any:
    """Send every other rank its shard of `full`, and sum the received shards into `output`."""
    if async_op or op != dist.ReduceOp.SUM:
        return dist.reduce_scatter_tensor(output, full, op, group, async_op)
    own, others = _parts(full, group)
    received = {peer: torch.empty_like(part) for peer, part in others.items()}
    _Exchange(others, received, group).wait()
    # The sum goes into `full` too. On a GPU, `output` is a view of it, and DeepSpeed copies both
    # back from the host, `full` last.
    for part in received.values():
        own += part
    output.view(-1).copy_(own)
    return None


def all_gather(
    output_tensor: Tensor, input_tensor: Tensor, group: Any = None, async_op: bool = False
) -> Any:
    """Receive each rank's shard directly into its place in `output_tensor`."""
    own, others = _parts(output_tensor, group)
    if own.data_ptr() != input_tensor.data_ptr():
        own.copy_(input_tensor.detach().flatten())
    exchange = _Exchange(dict.fromkeys(others, own), others, group)
    return exchange if async_op else exchange.wait()


def _parts(full: Tensor, group: Any) -> tuple[Tensor, dict[int, Tensor]]:
    """Return views of this rank's shard, and of the other ranks' shards by rank."""
    size = dist.get_world_size(group)
    parts = dict(enumerate(full.detach().view(size, full.numel() // size)))  # [ranks, shard]
    return parts.pop(dist.get_rank(group)), parts


class _Exchange:
    """Exchanges may overlap, since gloo pairs sends and receives in the order that they began."""

    def __init__(self, sent: dict[int, Tensor], received: dict[int, Tensor], group: Any) -> None:
        self._transfers: list[Any] = [
            *(dist.irecv(part, group=group, group_src=peer) for peer, part in received.items()),
            *(dist.isend(part, group=group, group_dst=peer) for peer, part in sent.items()),
        ]

    def wait(self) -> None:
        with torch.profiler.record_function("gloo:exchange"):
            while self._transfers:  # Waiting twice for one transfer would hang.
                self._transfers.pop().wait()
