"""Examples laid end to end in one row, and who may attend to whom."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.core.tensors import to_device
from dstrain.data.balancing import group_by_length

# torch's CPU kernel computes masked scores too, so a document's queries go in blocks that each
# stop at their own last key. Smaller blocks lose more in calls than they save.
_BLOCK_QUERIES = 128
_MOST_BLOCKS = 4  # for a document, since each keeps a copy of its keys
_TOO_LONG_TO_MASK = 1024


@dataclass(frozen=True)
class LocalRule:
    """Stands in for the mask of a layer that sees only a window."""

    window: int
    allows: Callable[..., Tensor] = field(compare=False)  # (batch, head, query, key) -> visible

    def __getitem__(self, _: Any) -> Self:
        """Gemma 4 slices its masks on the way to the layers that share keys."""
        return self


class Block(NamedTuple):
    """One call of the attention kernel."""

    queries: int  # how many; they follow those of the block before
    keys: int
    mask: Tensor | None  # to add to the scores; None is plainly causal


class Blocks(NamedTuple):
    key_rows: Tensor  # each block's keys in turn
    each: Sequence[Block]


class Spans(NamedTuple):
    """The row as variable-length flash attention is told of it."""

    key_rows: Tensor | None  # each document's keys in turn, if any borrows
    query_bounds: Tensor
    key_bounds: Tensor
    most_queries: int
    most_keys: int


class Padded(NamedTuple):
    """The row's documents as batches that are padded on the right."""

    batches: Sequence[Tensor]  # each is [documents, width], and holds indices into the row
    packed_order: Tensor  # where each token of the row is, counted through all the batches


class _Piece(NamedTuple):
    """Some queries of one document."""

    rows: Any  # of its tokens, up to the last of these queries
    queries: int
    is_masked: bool


@dataclass(frozen=True)
class PackedSequences:
    """How a row is made up. A document leaves out the tokens that it shares with the one before."""

    lengths: Sequence[int]  # as laid out
    shared_prefixes: Sequence[int]
    _made: dict[Any, Any] = field(default_factory=dict, compare=False)  # once, for all layers

    @functools.cached_property
    def rows(self) -> list[Any]:
        """Where in the row each document's tokens are, the borrowed ones too."""
        rows, start = [np.zeros(0, np.int64)], 0
        for length, shared_prefixes in zip(self.lengths, self.shared_prefixes, strict=True):
            rows.append(np.append(rows[-1][:shared_prefixes], np.arange(start, start + length)))
            start += length
        return rows[1:]

    @functools.cached_property
    def positions(self) -> Any:
        spans = zip(self.shared_prefixes, self.lengths, strict=True)
        return np.concatenate([np.arange(start, start + length) for start, length in spans])

    def positions_on(self, device: torch.device) -> Tensor:
        if (key := ("positions", device)) not in self._made:
            self._made[key] = to_device(self.positions, device)
        return self._made[key]

    def padded(self, device: torch.device) -> Padded:
        if (key := ("padded", device)) not in self._made:
            batches, start = [], 0
            packed_order = np.empty(len(self.positions), np.int64)
            for group in group_by_length(list(map(len, self.rows))):
                members = [self.rows[index] for index in group]
                width = len(members[0])
                for rows in members:  # any copy of a shared token will do, since all are equal
                    packed_order[rows] = start + np.arange(len(rows))
                    start += width
                batch = np.stack([np.pad(rows, (0, width - len(rows)), "edge") for rows in members])
                batches.append(to_device(batch, device))
            self._made[key] = Padded(batches, to_device(packed_order, device))
        return self._made[key]

    def spans(self, device: torch.device) -> Spans:
        if device not in self._made:
            wholes = list(map(len, self.rows))
            query_bounds, key_bounds = (
                to_device(np.cumsum([0, *lengths], dtype=np.int32), device)
                for lengths in (self.lengths, wholes)
            )
            key_rows = (
                to_device(np.concatenate(self.rows), device) if any(self.shared_prefixes) else None
            )
            self._made[device] = Spans(
                key_rows, query_bounds, key_bounds, max(self.lengths), max(wholes)
            )
        return self._made[device]

    def blocks(
        self, rule: LocalRule | None, repeats: int, like: Tensor, has_sink: bool = False
    ) -> Blocks:
        """A mask has its rows `repeats` times, for the query heads that share a key head.

        A sink is one more key after the row's last, which every query sees.
        """
        key = rule, repeats, like.dtype, has_sink
        if key not in self._made:
            key_rows, each = [], []
            for pieces in _grouped(self._pieces(rule)):
                keys = _keys_of(pieces, rule)
                mask = self._mask(pieces, keys, rule, like) if pieces[0].is_masked else None
                if has_sink:  # it goes first, where a causal kernel shows it to all
                    keys = np.append(len(self.positions), keys)
                    mask = None if mask is None else F.pad(mask, (1, 0))
                queries = sum(piece.queries for piece in pieces)
                key_rows.append(keys)
                each.append(
                    Block(queries, len(keys), None if mask is None else mask.tile(repeats, 1))
                )
            self._made[key] = Blocks(to_device(np.concatenate(key_rows), like.device), each)
        return self._made[key]

    def _pieces(self, rule: LocalRule | None) -> Iterator[_Piece]:
        for rows, own in zip(self.rows, self.lengths, strict=True):
            seen = min(len(rows), rule.window) if rule else len(rows)
            if own > max(_TOO_LONG_TO_MASK, len(rows) // 2) and seen == len(rows):
                yield _Piece(rows, own, is_masked=False)
                continue
            count = max(1, round(own / max(_BLOCK_QUERIES, seen / _MOST_BLOCKS)))
            ends = np.linspace(len(rows) - own, len(rows), count + 1, dtype=int).tolist()
            for start, end in itertools.pairwise(ends):
                yield _Piece(rows[:end], end - start, is_masked=True)

    def _mask(
        self, pieces: list[_Piece], keys: Any, rule: LocalRule | None, like: Tensor
    ) -> Tensor:
        queries = np.concatenate([piece.rows[-piece.queries :] for piece in pieces])
        is_own = np.stack([np.isin(keys, piece.rows) for piece in pieces])
        is_own = is_own.repeat([piece.queries for piece in pieces], axis=0)
        visible = to_device(is_own & (keys <= queries[:, None]), like.device)
        if rule:
            asking, asked = (
                to_device(self.positions[rows], like.device) for rows in (queries, keys)
            )
            first = asking.new_zeros(1, 1)  # indexing with a scalar would wait for the device
            visible &= rule.allows(first, first, asking[:, None], asked[None, :])
        return like.new_full(visible.shape, -torch.inf).masked_fill_(visible, 0)


def _grouped(pieces: Iterator[_Piece]) -> Iterator[list[_Piece]]:
    """Short documents share a block."""
    group: list[_Piece] = []
    for piece in pieces:
        if group and sum(one.queries for one in (*group, piece)) > _BLOCK_QUERIES:
            yield group
            group = []
        group.append(piece)
    yield group


def _keys_of(pieces: list[_Piece], rule: LocalRule | None) -> Any:
    reach = rule.window if rule else max(len(piece.rows) for piece in pieces)
    return np.unique(np.concatenate([piece.rows[-piece.queries - reach :] for piece in pieces]))
