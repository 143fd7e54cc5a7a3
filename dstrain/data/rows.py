"""A row as it was read."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple


class BadRow(Exception):
    """What is wrong with one row, and the fix. Whoever catches it adds where the row is."""


class BadColumns(BadRow):
    """A fault that the other rows of the source will share, so that skipping rows is no fix."""


class Bookmark(NamedTuple):
    """A place in a shard to read on from. A format uses what lets it seek."""

    line: int = 0  # lines or rows behind it
    byte: int = 0


@dataclass(frozen=True)
class Row:
    place: str  # such as "rows.jsonl, line 7"
    fields: dict[str, Any] | BadRow  # the latter if it could not be read
    after: Bookmark


@dataclass(frozen=True)
class Text:
    """A document, or one piece of a long one."""

    text: str
    opens: bool = True
    closes: bool = True


def without_columns(rows: Iterator[Row], columns: Iterable[str]) -> Iterator[Row]:
    """Leave the given columns, in any letter case, out of every row."""
    unwanted = {column.strip().lower() for column in columns}

    def narrowed(row: Row) -> Row:
        if isinstance(row.fields, BadRow):
            return row
        kept = {key: row.fields[key] for key in row.fields if key.strip().lower() not in unwanted}
        return replace(row, fields=kept)

    return map(narrowed, rows) if unwanted else rows
