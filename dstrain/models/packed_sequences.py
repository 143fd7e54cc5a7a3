"""The layout of examples packed into one row, and which keys each query may attend to."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.core.distributed.mesh import Axis
from dstrain.core.tensors import to_device
from dstrain.data.balancing import group_by_length
from dstrain.data.images.references import outside_images

# torch's CPU kernel computes masked scores too, so a document's queries go in blocks that each
# stop at their own last key. Smaller blocks lose more in calls than they save, above all on a GPU.
_BLOCK_QUERIES = {"cpu": 128, "cuda": 1024}
_MOST_BLOCKS = 4  # This limit is per document, since each block keeps a copy of its keys.
_TOO_LONG_TO_MASK = 1024


@dataclass(frozen=True)
class LocalRule:
    """A stand-in for the mask of a layer with sliding-window or chunked attention."""

    window: int
    allows: Callable[..., Tensor] = field(compare=False)  # (batch, head, query, key) -> visible

    def __getitem__(self, _: Any) -> Self:
        """Ignore slicing, which Gemma 4 applies to the masks of layers that share keys."""
        return self


class Block(NamedTuple):
    """One call of the attention kernel. Its queries follow those of the previous block."""

    queries: int
    keys: int
    mask: Tensor | None  # [repeats * queries, keys], added to the scores. None means causal.


class Blocks(NamedTuple):
    key_rows: Tensor  # [keys of all blocks], as indices into the row
    each: Sequence[Block]


class Spans(NamedTuple):
    """The arguments that describe a packed row to variable-length flash attention."""

    key_rows: Tensor | None  # [keys of all documents], or None if no prefix is shared
    query_bounds: Tensor  # [documents + 1], flash attention's cu_seqlens_q
    key_bounds: Tensor  # [documents + 1]
    most_queries: int
    most_keys: int


class Padded(NamedTuple):
    """The row's documents as batches that are padded on the right."""

    batches: Sequence[Tensor]  # each [documents, width], as indices into the row
    packed_order: Tensor  # [tokens], as indices into the flattened and concatenated batches


class _Piece(NamedTuple):
    rows: Any  # These index one document's tokens, up to the piece's last query.
    queries: int
    is_masked: bool


@dataclass(frozen=True)
class PackedSequences:
    """A packed row's layout. A document omits the prefix that it shares with the previous one."""

    lengths: Sequence[int]  # They exclude the shared prefixes.
    shared_prefixes: Sequence[int]
    is_causal: bool = True
    sequence: Axis = Axis()  # noqa: RUF009 - the ranks that each hold an equal shard of the row
    # [tokens]: those of one image have the same positive number, if they all see each other.
    image_blocks: Any = field(default=None, compare=False)
    # Attention records what it ran: its kernels, and flash attention's (heads, kv_heads, head_dim).
    kernels: set[str] = field(default_factory=set, compare=False)
    flash_heads: set[tuple[int, int, int]] = field(default_factory=set, compare=False)
    _cache: dict[Any, Any] = field(default_factory=dict, compare=False)  # All layers reuse it.

    @functools.cached_property
    def rows(self) -> list[Any]:
        """Return each document's indices into the row, including those of its shared prefix."""
        rows, start = [np.zeros(0, np.int64)], 0
        for length, shared in zip(self.lengths, self.shared_prefixes, strict=True):
            rows.append(np.append(rows[-1][:shared], np.arange(start, start + length)))
            start += length
        return rows[1:]

    @functools.cached_property
    def positions(self) -> Any:
        spans = zip(self.shared_prefixes, self.lengths, strict=True)
        return np.concatenate([np.arange(start, start + length) for start, length in spans])

    @property
    def own(self) -> slice:
        """Return this rank's shard of the row."""
        size = sum(self.lengths) // self.sequence.size
        return slice(self.sequence.rank * size, (self.sequence.rank + 1) * size)

    def positions_on(self, device: torch.device) -> Tensor:
        if (key := ("positions", device)) not in self._cache:
            self._cache[key] = to_device(self.positions[self.own], device)  # [own tokens]
        return self._cache[key]

    def padded(self, device: torch.device) -> Padded:
        if (key := ("padded", device)) not in self._cache:
            batches, start = [], 0
            packed_order = np.empty(len(self.positions), np.int64)
            for group in group_by_length(list(map(len, self.rows))):
                members = [self.rows[index] for index in group]
                width = len(members[0])
                for rows in members:  # Any copy of a shared token will do, since all are equal.
                    packed_order[rows] = start + np.arange(len(rows))
                    start += width
                batch = np.stack([np.pad(rows, (0, width - len(rows)), "edge") for rows in members])
                batches.append(to_device(batch, device))
            self._cache[key] = Padded(batches, to_device(packed_order, device))
        return self._cache[key]

    def spans(self, device: torch.device) -> Spans:
        if device not in self._cache:
            lengths = self.lengths, list(map(len, self.rows))  # These count queries, and keys.
            queries, keys = (to_device(np.cumsum([0, *n], dtype=np.int32), device) for n in lengths)
            is_shared = any(self.shared_prefixes)
            key_rows = to_device(np.concatenate(self.rows), device) if is_shared else None
            self._cache[device] = Spans(key_rows, queries, keys, max(lengths[0]), max(lengths[1]))
        return self._cache[device]

    def blocks(
        self, rule: LocalRule | None, repeats: int, like: Tensor, has_sink: bool = False
    ) -> Blocks:
        """Split the row into kernel calls. `repeats` query heads share each key head.

        A sink is one more key after the row's last, which every query sees.
        """
        key = rule, repeats, like.dtype, has_sink
        if key not in self._cache:
            key_rows, each = [], []
            size = _BLOCK_QUERIES[like.device.type]
            if like.is_cpu and not self.is_causal:  # With dropout, torch keeps all of the scores.
                size = min(size, max(self.lengths))
            for pieces in _grouped(self._pieces(rule, size), size):
                reach = rule.window if rule else max(len(piece.rows) for piece in pieces)
                keys = np.unique(np.concatenate([p.rows[-p.queries - reach :] for p in pieces]))
                mask = self._mask(pieces, keys, rule, like) if pieces[0].is_masked else None
                if has_sink:  # It goes first, where a causal kernel shows it to every query.
                    keys = np.append(len(self.positions), keys)
                    mask = None if mask is None else F.pad(mask, (1, 0))
                queries = sum(piece.queries for piece in pieces)
                key_rows.append(keys)
                mask = None if mask is None else mask.tile(repeats, 1)
                each.append(Block(queries, len(keys), mask))
            self._cache[key] = Blocks(to_device(np.concatenate(key_rows), like.device), each)
        return self._cache[key]

    def _pieces(self, rule: LocalRule | None, size: int) -> Iterator[_Piece]:
        for rows, own in zip(self.rows, self.lengths, strict=True):
            if not self.is_causal:
                yield _Piece(rows, own, is_masked=True)
                continue
            seen = min(len(rows), rule.window) if rule else len(rows)
            blocks = None if self.image_blocks is None else self.image_blocks[rows]
            is_plain = seen == len(rows) and (blocks is None or not blocks.any())
            if is_plain and own > max(_TOO_LONG_TO_MASK, len(rows) // 2):
                yield _Piece(rows, own, is_masked=False)
                continue
            count = max(1, round(own / max(size, seen / _MOST_BLOCKS)))
            ends = np.linspace(len(rows) - own, len(rows), count + 1, dtype=int).tolist()
            if blocks is not None:  # A piece's keys end with its queries, so it has images whole.
                ends = sorted({outside_images(-blocks, end, 1) for end in ends})
            for start, end in itertools.pairwise(ends):
                yield _Piece(rows[:end], end - start, is_masked=True)

    def _mask(
        self, pieces: list[_Piece], keys: Any, rule: LocalRule | None, like: Tensor
    ) -> Tensor:
        queries = np.concatenate([piece.rows[-piece.queries :] for piece in pieces])
        is_own = np.stack([np.isin(keys, piece.rows) for piece in pieces])
        is_own = is_own.repeat([piece.queries for piece in pieces], axis=0)
        is_ahead = None  # [queries, keys], for the later tokens of a query's own image
        if self.image_blocks is not None:
            own, theirs = self.image_blocks[queries, None], self.image_blocks[keys]
            is_ahead = is_own & (own > 0) & (own == theirs) & (keys > queries[:, None])
        if self.is_causal:
            is_own &= keys <= queries[:, None]
        visible = to_device(is_own, like.device)  # [queries, keys]
        if rule:
            q_pos, k_pos = (to_device(self.positions[one], like.device) for one in (queries, keys))
            first = q_pos.new_zeros(1, 1)  # Indexing with a scalar would wait for the device.
            visible &= rule.allows(first, first, q_pos[:, None], k_pos[None, :])
        if is_ahead is not None:
            visible |= to_device(is_ahead, like.device)
        return like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)


def _grouped(pieces: Iterator[_Piece], size: int) -> Iterator[list[_Piece]]:
    """Group consecutive pieces, so that short documents share a block."""
    group: list[_Piece] = []
    for piece in pieces:
        if group and sum(one.queries for one in (*group, piece)) > size:
            yield group
            group = []
        group.append(piece)
    yield group
