"""Read data files as the shards of a source, and slice ranges of rows across them."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dstrain.core.errors import UserError
from dstrain.core.files import checksum, sampled_checksum
from dstrain.data.formats.delimited import delimited_rows
from dstrain.data.formats.json_rows import json_rows
from dstrain.data.formats.lines import COMPRESSED, Lines, line_rows, text_rows
from dstrain.data.formats.tables import arrow_rows, parquet_length, parquet_rows
from dstrain.data.rows import Bookmark, Row, without_columns

_JSON = (".jsonl", ".json", ".ndjson")
_DELIMITED = (".csv", ".tsv")
TEXT_FORMATS = (".txt", ".text", ".md")
FORMATS = (*_JSON, *_DELIMITED, *TEXT_FORMATS, ".parquet", ".arrow")


def format_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


@dataclass(frozen=True)
class FileShard:
    path: Path
    is_row: Callable[[Any], bool]  # tells a header from a title, and a row from a wrapper
    ignored: tuple[str, ...] = ()  # columns
    line_column: str | None = None  # if set, each line of plain text is a row with this column
    begin: Bookmark = Bookmark()  # noqa: RUF009 - it is immutable
    end: Bookmark | None = None
    stamp: tuple[int, ...] = ()  # the file's size and modification time when it was opened

    def __post_init__(self) -> None:
        object.__setattr__(self, "stamp", self.stamp or _stamp_of(self.path))

    def check_unchanged(self) -> None:
        if _stamp_of(self.path) != self.stamp:
            raise UserError(
                f"{self.path} changed while it was being read\n"
                "Let whatever writes it finish, and run the same command."
            )

    def rows(self, start: Bookmark) -> Iterator[Row]:
        start = max(start, self.begin)
        if self._is_one_document:
            return text_rows(self.path, start, self.end)
        folder = self.path.parent
        rows: Iterator[Row] = (Row(r.place, r.fields, r.after, folder) for r in self._read(start))
        return without_columns(_up_to(rows, start, self.end) if self.end else rows, self.ignored)

    def row_ends(self) -> Iterable[Bookmark]:
        """Return where each row ends. In plain text, slices count lines."""
        if format_of(self.path) == ".parquet" and not self._is_sliced:
            return map(Bookmark, range(1, parquet_length(self.path) + 1))
        if self._is_one_document:
            lines = Lines.of_plain_text(self.path, self.begin)
            ends = (lines.bookmark for _ in lines)
            return itertools.takewhile(lambda end: not self.end or end <= self.end, ends)
        return (row.after for row in self.rows(Bookmark()))

    def fingerprint(self, thorough: bool) -> str:
        try:
            content = checksum(self.path) if thorough else sampled_checksum(self.path, samples=4)
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}\nCheck the file.") from None
        if self._is_sliced:
            content += f"[{self.begin.line}:{self.end.line if self.end else ''}]"
        # Only the cache needs the ignored columns: a resume compares the option itself.
        return ",".join([format_of(self.path) + content, *(self.ignored if thorough else ())])

    @property
    def _is_sliced(self) -> bool:
        return self.begin != Bookmark() or self.end is not None

    @property
    def _is_one_document(self) -> bool:
        return format_of(self.path) in TEXT_FORMATS and not self.line_column

    def _read(self, start: Bookmark) -> Iterator[Row]:
        kind = format_of(self.path)
        if kind in _JSON:
            return json_rows(self.path, start, self.is_row)
        if kind in _DELIMITED:
            return delimited_rows(self.path, start, self.is_row)
        if kind in TEXT_FORMATS:
            return line_rows(self.path, start, str(self.line_column))
        return (parquet_rows if kind == ".parquet" else arrow_rows)(self.path, start)


def _stamp_of(path: Path) -> tuple[int, ...]:
    try:
        status = path.stat()
    except OSError:  # Reading it will say why.
        return (-1,)
    return status.st_size, status.st_mtime_ns


def _up_to(rows: Iterator[Row], start: Bookmark, end: Bookmark) -> Iterator[Row]:
    """Stop without reading the row after the last, which may be where the file is damaged."""
    if start >= end:
        return
    for row in rows:
        yield row
        if row.after >= end:
            return


def count_rows(shards: Iterable[FileShard]) -> int:
    return sum(1 for shard in shards for _ in shard.row_ends())


def slice_shards(shards: Iterable[FileShard], start: int, stop: int | None) -> list[FileShard]:
    """Return shards with only the rows from `start` to `stop`, reading no further than needed.

    Each keeps bookmarks into its file, so a stream still seeks when it resumes.
    """
    kept, seen = [], 0
    for shard in shards:
        if stop is not None and seen >= stop:
            break
        if stop is None and seen >= start:
            kept.append(shard)
            continue
        begin, end = shard.begin, shard.end
        for bookmark in shard.row_ends():
            seen += 1
            if seen <= start:
                begin = bookmark
            if seen == stop:
                end = bookmark
                break
            if stop is None and seen > start:
                break
        if seen > start:
            kept.append(replace(shard, begin=begin, end=end))
    return kept
