"""A row as it was read."""

from dataclasses import dataclass
from typing import Any, NamedTuple


class BadRow(Exception):
    """What is wrong with one row, and the fix. Whoever catches it adds where the row is."""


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
