"""Define a row as it was read, and read its cells as text or as lists."""

import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

Fields = dict[str, Any]


class BadRow(Exception):
    """This error says what is wrong with a row, and the fix. The catcher adds where the row is."""


class BadColumns(BadRow):
    """This is a fault that the source's other rows will share, so skipping rows is no fix."""


class Bookmark(NamedTuple):
    """A bookmark is a position in a shard to resume from. Each format uses what lets it seek."""

    line: int = 0  # lines or rows before it
    byte: int = 0


@dataclass(frozen=True)
class Row:
    place: str  # such as "rows.jsonl, line 7"
    fields: dict[str, Any] | BadRow  # the latter if it could not be read
    after: Bookmark
    folder: Path = Path()  # that the paths of its images start from


@dataclass(frozen=True)
class Text:
    """This is a document of plain text, or one piece of a long one."""

    text: str
    opens: bool = True
    closes: bool = True

    @property
    def is_whole(self) -> bool:
        return self.opens and self.closes


def without_columns(rows: Iterator[Row], columns: Iterable[str]) -> Iterator[Row]:
    """Leave the given columns, in any letter case, out of every row."""
    unwanted = {column.strip().lower() for column in columns}

    def narrowed(row: Row) -> Row:
        if isinstance(row.fields, BadRow):
            return row
        kept = {key: row.fields[key] for key in row.fields if key.strip().lower() not in unwanted}
        return replace(row, fields=kept)

    return map(narrowed, rows) if unwanted else rows


def folded(fields: dict[Any, Any]) -> Fields:
    """Return the fields with lower-case keys, and without the nulls that Arrow fills in."""
    present = {str(key): value for key, value in fields.items() if value is not None}
    by_folded_key = {key.strip().lower(): value for key, value in present.items()}
    return by_folded_key | {key: value for key, value in present.items() if key in by_folded_key}


def as_text(value: Any, field: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        refuse_plain_text(value)
        raise BadRow(f"{field} is {kind_of(value)}, not text\nFix the row.")
    text = str(value)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow(f"{field} holds half of a surrogate pair\nFix the text.") from None
    return text


def as_list(value: Any, field: str) -> list[Any]:
    """Return a cell as a list, which a CSV file or an export may hold as JSON text."""
    value = from_json(value)
    if not isinstance(value, list):
        raise BadRow(f"{field} is {kind_of(value)}, not a list\nFix the row.")
    return value


def listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def from_json(value: Any) -> Any:
    """Return what JSON text stands for, and any other value as it is."""
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def is_empty(value: Any) -> bool:
    """Tell whether a cell holds nothing, in any of the ways that exports write that."""
    if isinstance(value, str):
        return value.strip() in ("", "[]", "{}", "null")
    if isinstance(value, list | dict):
        return all(map(is_empty, value.values() if isinstance(value, dict) else value))
    return value is None or (isinstance(value, float) and math.isnan(value))


def refuse_plain_text(value: Any) -> None:
    """Raise if the value is a piece of a .txt file, on which only a language model trains."""
    if isinstance(value, Text):
        raise BadColumns(
            "a file of plain text has no rows or columns, and this task needs them\n"
            "Put the rows in JSONL or CSV. Plain text is for training with --task causal_lm, "
            "and for a classifier's predictions."
        )


def kind_of(value: Any) -> str:
    kinds = {
        dict: "an object",
        list: "a list",
        str: "text",
        bytes: "binary",
        bool: "true or false",
        int: "a number",
        float: "a number",
        type(None): "null",
    }
    return kinds.get(type(value), f"of the type {type(value).__name__}")
