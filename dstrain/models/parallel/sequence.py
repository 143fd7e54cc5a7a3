"""Ulysses sequence parallelism (Jacobs et al. 2023) on a packed row.

Each rank of a group has an equal shard of the row's tokens. Around attention, an all-to-all gives
it all of the tokens for some of the heads instead. What a task sees of the result, such as losses,
is the same on every rank of the group. The engine averages gradients over the group, so the
functions here that replicate a value multiply its gradient by the group's size.
"""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from dstrain.core.distributed.mesh import Axis
from dstrain.core.tensors import to_device
from dstrain.models.packed_sequences import PackedSequences


def shard_row(
    arrays: dict[str, Any], documents: PackedSequences, axis: Axis
) -> tuple[dict[str, Any], PackedSequences]:
    """Return this rank's shard of the [1, tokens] arrays, and the layout of the whole row."""
    if padding := -sum(documents.lengths) % axis.size:  # It is a document that nothing reads.
        fills = {"position_ids": np.arange(padding), "attention_mask": np.ones(padding)}
        arrays = {
            name: np.append(array, fills.get(name, np.zeros(padding)).astype(array.dtype))[None]
            for name, array in arrays.items()
        }
        lengths, prefixes = [*documents.lengths, padding], [*documents.shared_prefixes, 0]
        documents = PackedSequences(lengths, prefixes, documents.is_causal)
    documents = replace(documents, sequence=axis)
    return {name: array[:, documents.own] for name, array in arrays.items()}, documents


class OwnRows(NamedTuple):
    """Of some positions in the row, those in this rank's shard. Its methods are collectives."""

    slots: Tensor  # [own], as indices into all of those positions
    everyones: int
    axis: Axis

    def join(self, values: Tensor) -> Tensor:
        """Turn [own, ...] into [everyones, ...], with each rank's values in their places."""
        zeros = values.new_zeros(self.everyones, *values.shape[1:])
        return self.total(zeros.index_copy(0, self.slots, values))

    def total(self, values: Tensor) -> Tensor:
        total: Tensor = _Sum.apply(values, self.axis)
        return total

    def gather(self, values: Tensor) -> Tensor:
        """Turn [shard, features] into [tokens, features]."""
        values, axis = values.flatten(0, -2), self.axis
        margins = axis.rank * len(values), (axis.size - 1 - axis.rank) * len(values)
        return self.total(F.pad(values, (0, 0, *margins)))


def own_rows(
    rows: Any, documents: PackedSequences, device: torch.device
) -> tuple[Any, Any, OwnRows]:
    """Return which of these positions lie in this rank's shard, and where they are in it."""
    rows, own = np.asarray(rows, np.int64), documents.own
    slots = np.flatnonzero((own.start <= rows) & (rows < own.stop))
    return (
        slots,
        rows[slots] - own.start,
        OwnRows(to_device(slots, device), len(rows), documents.sequence),
    )


def attend_to_all_tokens(
    attend: Callable[[list[Tensor], Tensor | None], Tensor],
    states: Sequence[Tensor],  # The queries, keys and values, each [shard, heads, head_dim].
    sinks: Tensor | None,  # [heads]
    axis: Axis,
) -> Tensor:
    """Run attention over the whole row for this rank's heads. Return [shard, heads, value_dim]."""
    query, key, value = states
    heads, group = query.shape[1], query.shape[1] // key.shape[1]
    bounds = [-(-heads * rank // axis.size) for rank in range(axis.size + 1)]
    wanted = list(itertools.starmap(range, itertools.pairwise(bounds)))
    # A rank that has no head repeats the first, so that it takes part in every collective.
    computed = [one or range(1) for one in wanted]
    kv_heads = [range(one[0] // group, one[-1] // group + 1) for one in computed]
    query = _to_heads(query, computed, axis)  # [tokens, own heads, head_dim]
    key, value = (_to_heads(one, kv_heads, axis) for one in (key, value))
    own = computed[axis.rank]
    if key.shape[1] > 1 and (own.start % group or own.stop % group):  # Its groups are unequal.
        rows = [head // group - own.start // group for head in own]
        key, value = (torch.stack([one[:, row] for row in rows], dim=1) for one in (key, value))
    output = attend([query, key, value], None if sinks is None else sinks[own.start : own.stop])

    shard, width = len(output) // axis.size, output.shape[2]
    sizes = [shard * len(one) * width for one in computed]
    received = _AllToAll.apply(output.flatten(), [sizes[axis.rank]] * axis.size, sizes, axis.group)
    parts = zip(received.split(sizes), wanted, strict=True)
    return torch.cat([part.view(shard, -1, width)[:, : len(one)] for part, one in parts], dim=1)


def _to_heads(states: Tensor, heads: Sequence[range], axis: Axis) -> Tensor:
    """Send each rank its heads of [shard, heads, head_dim], and return [tokens, own, head_dim]."""
    parts = [states[:, one.start : one.stop].flatten() for one in heads]
    sizes = list(map(len, parts))
    received = _AllToAll.apply(torch.cat(parts), sizes, [sizes[axis.rank]] * axis.size, axis.group)
    return received.view(-1, len(heads[axis.rank]), states.shape[2])


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, flat: Tensor, sent: list[int], received: list[int], group: Any) -> Tensor:
        ctx.reverse = received, sent, group
        output = flat.new_empty(sum(received))
        dist.all_to_all_single(output, flat.contiguous(), received, sent, group)
        return output

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return _AllToAll.apply(upstream, *ctx.reverse), None, None, None


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, axis: Axis) -> Tensor:
        ctx.size, total = axis.size, values.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=axis.group)
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream * ctx.size, None  # This is the sum of the ranks' equal gradients.
