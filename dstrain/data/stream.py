"""Stream corpora, which are read and tokenised as training goes.

Every rank reads the same rows in the same order, so the steps are the same on any world size.
"""

import itertools
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import xxhash

from dstrain.config.planning.facts import Position
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice
from dstrain.data.counts import nothing_to_train_on, template_remarks
from dstrain.data.encoders.base import Encoder
from dstrain.data.examples import unpacked
from dstrain.data.order import WHOLE, Draw, permutation
from dstrain.data.parallel import in_chunks
from dstrain.data.rows import Bookmark, Row, Text
from dstrain.data.sources import Shard, Source

_WINDOW_BYTES = 2**24
_ROWS_SAMPLED = 100


class Cursor(NamedTuple):
    """A cursor locates the shuffle window of a stream's next example, and the offset in it."""

    epoch: int = 0
    shard: int = 0  # in this epoch's order
    line: int = 0
    byte: int = 0
    taken: int = 0
    sample: str = ""  # a checksum of the window's first rows, which a resume verifies


def sample_checksum(rows: Iterable[Row]) -> str:
    """Return a checksum of the first few rows, whatever their source is called."""
    sample = [row.fields for row in itertools.islice(rows, _ROWS_SAMPLED)]
    text = json.dumps(sample, default=_as_text, skipkeys=True)
    return xxhash.xxh3_64_hexdigest(text.encode())


def _as_text(value: Any) -> str:
    """Return text that is the same in every run. Most objects' own text holds their address."""
    return str(value) if isinstance(value, Text | bytes) else type(value).__name__


class Stream:
    """A stream repeats one source for ever: shards in shuffled order, each in shuffled windows."""

    def __init__(self, source: Source, encoder: Encoder, seed: int | None) -> None:
        self.source, self._encoder, self._seed = source, encoder, seed
        self._reported: set[str] = set()

    def examples(self, start: Cursor) -> Iterator[tuple[Cursor, Any]]:
        """Yield each example, with the cursor from which it would be the first."""
        for epoch in itertools.count(start.epoch):
            counts: Counter[str] = Counter()
            yield from self._epoch(start, counts)
            if not counts["examples"] and start == Cursor(epoch):
                raise nothing_to_train_on(self.source.name, counts, self._encoder.max_length)
            start = Cursor(epoch + 1)

    def _epoch(self, cursor: Cursor, counts: Counter[str]) -> Iterator[tuple[Cursor, Any]]:
        shards = permutation(len(self.source.shards), self._seed, cursor.epoch)
        for shard in shards[cursor.shard :]:
            for window in self._windows(self.source.shards[shard], cursor):
                cursor = cursor._replace(sample=sample_checksum(window))
                encoded = self._encoder.encode(window)
                counts.update(encoded.counts, examples=len(encoded.examples))
                self._report(encoded.counts, encoded.first_skipped)
                order = permutation(len(encoded.examples), self._seed, *cursor[:3])
                for taken in range(cursor.taken, len(order)):
                    yield cursor._replace(taken=taken), encoded.examples[order[taken]]
                cursor = Cursor(cursor.epoch, cursor.shard, *window[-1].after)
            cursor = Cursor(cursor.epoch, cursor.shard + 1)

    def _windows(self, shard: Shard, start: Cursor) -> Iterator[list[Row]]:
        rows, expected = shard.rows(Bookmark(start.line, start.byte)), start.sample
        windows = in_chunks(rows, self._encoder.options.shuffle_window, _WINDOW_BYTES)
        while True:
            with Source(self.source.name, [shard]).unchanging():
                window = next(windows, [])
            if expected and expected != sample_checksum(window):
                raise UserError(
                    f"{self.source.name} has other rows where the run left off than it had then\n"
                    "Restore the data, or start a new run with --load_weights_from."
                )
            if not window:
                return
            expected = ""
            yield window

    def _report(self, counts: Counter[str], first_skipped: str | None) -> None:
        """Report each kind of lost data when it first occurs, since a stream has no totals."""
        for kind in ("skipped", "truncated", "dropped"):
            if counts[kind] and kind not in self._reported:
                self._reported.add(kind)
                remark = f"{counts[kind]} of {counts['rows']} rows in a window were {kind}"
                if first_skipped and kind == "skipped":
                    remark += f", such as {first_skipped.splitlines()[0]}"
                notice(f"{self.source.name}: {remark}")
        for kind, remark in template_remarks(counts, self._encoder).items():
            if kind not in self._reported:
                self._reported.add(kind)
                notice(f"{self.source.name}: in a window of {counts['rows']:,} rows, {remark}")


@dataclass(frozen=True)
class Streams:
    """This sampler mixes streams by weight. With only one, the end of an epoch ends the step."""

    streams: Sequence[Stream]
    weights: Sequence[float]

    def draws(self, start: Position, batch_size: int, part: slice = WHOLE) -> Iterator[Draw]:
        saved = start.streams or [(0, *Cursor())] * len(self.streams)
        drawn = [entry[0] for entry in saved]
        cursors = [Cursor(*entry[1:]) for entry in saved]
        readers = [one.examples(cursor) for one, cursor in zip(self.streams, cursors, strict=True)]
        # One example is always read ahead: its cursor is where a resume starts.
        ahead = [next(reader) for reader in readers]
        is_alone, weights = len(readers) == 1, self.weights or [1.0]
        for step in itertools.count(start.step + 1):
            examples: list[Any] = []
            ends_epoch = False
            while len(examples) < batch_size and not ends_epoch:
                # Draw from the stream that is furthest behind its share.
                index = min(range(len(drawn)), key=lambda i: (drawn[i] + 0.5) / weights[i])
                (cursor, example), ahead[index] = ahead[index], next(readers[index])
                examples.append(example)
                drawn[index] += 1
                ends_epoch = is_alone and ahead[index][0].epoch > cursor.epoch
            cursors = [cursor for cursor, _ in ahead]
            epoch = min(
                cursor.epoch + cursor.shard / len(stream.source.shards)
                for cursor, stream in zip(cursors, self.streams, strict=True)
            )
            saved = [(count, *cursor) for count, cursor in zip(drawn, cursors, strict=True)]
            yield Draw(unpacked(examples[part]), Position(step, streams=saved), epoch, ends_epoch)
