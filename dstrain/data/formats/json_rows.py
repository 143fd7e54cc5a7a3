"""Read JSON rows, one to a line or in an array. The content tells which, not the file's name."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from dstrain.core import limits
from dstrain.core.errors import UserError
from dstrain.data.formats.lines import Lines, row_lines
from dstrain.data.rows import BadRow, Bookmark, Row

_TOO_DEEP = f"nested more than {limits.NESTING} levels deep\nFlatten the row."
_BETWEEN_VALUES = re.compile(r"[\s,]*")
_decoder = json.JSONDecoder(strict=False)  # Editors leave real tabs inside strings.


def json_rows(path: Path, start: Bookmark, is_row: Callable[[Any], bool]) -> Iterator[Row]:
    if _has_a_row_to_a_line(path):
        return _line_rows(path, start)
    return itertools.islice(_document_rows(path, is_row), start.line, None)


def _has_a_row_to_a_line(path: Path) -> bool:
    lines = map(str.strip, Lines(path, Bookmark()))
    head = list(itertools.islice(filter(None, lines), 2))
    if not head or head[0].startswith("[") or head[0] == "{":
        return False
    # Alone on its line, an object in a .json file may be a wrapper around all the rows.
    return ".json" not in map(str.lower, path.suffixes) or (len(head) == 2 and head[0][-1] in "},")


def _line_rows(path: Path, start: Bookmark) -> Iterator[Row]:
    lines = Lines(path, start)
    for line in row_lines(lines, path):
        if text := line.strip().removesuffix(","):
            try:
                fields = _checked(_decoder.decode(text), text)
            except ValueError as error:
                fields = BadRow(f"not valid JSON: {_reason(error)}\nWrite one object on each line.")
            except RecursionError:
                fields = BadRow(_TOO_DEEP)
            yield Row(f"{path}, line {lines.bookmark.line}", fields, lines.bookmark)


def _document_rows(path: Path, is_row: Callable[[Any], bool]) -> Iterator[Row]:
    """Read an array, objects that span lines, or an object around an array, all in memory."""
    count = itertools.count(1)
    for line, value, text in _values(_whole_text(path), path):
        place = f"{path}, line {line}"
        if inner := _wrapped_rows(value, is_row):
            for item in inner:
                number, fields = next(count), _checked(item, json.dumps(item))
                yield Row(f"{place}, row {number}", fields, Bookmark(number))
        else:
            number = next(count)
            yield Row(f"{place} (row {number})", _checked(value, text), Bookmark(number))


def _whole_text(path: Path) -> str:
    lines, size = [], 0
    for line in Lines(path, Bookmark()):
        if (size := size + len(line)) > limits.JSON_DOCUMENT_CHARACTERS:
            raise UserError(
                f"{path} has over {limits.JSON_DOCUMENT_CHARACTERS:,} characters, too many to "
                "read as one JSON document\nWrite it with one row on each line."
            )
        lines.append(line)
    return "".join(lines)


def _values(document: str, path: Path) -> Iterator[tuple[int, Any, str]]:
    """Yield each top-level value, or each item of a top-level array, with its line and its text."""
    position, line, counted, in_array = 0, 1, 0, False
    while (position := _BETWEEN_VALUES.match(document, position).end()) < len(document):  # type: ignore[union-attr]
        if document[position] == ("]" if in_array else "["):
            position, in_array = position + 1, not in_array
            continue
        line, counted = line + document.count("\n", counted, position), position
        try:
            value, position = _decoder.raw_decode(document, position)
        except ValueError as error:
            where = f"{path}, line {getattr(error, 'lineno', line)}"
            raise UserError(f"{where}: not valid JSON: {_reason(error)}\nFix the file.") from None
        except RecursionError:
            raise UserError(f"{path}, line {line}: {_TOO_DEEP}") from None
        yield line, value, document[counted:position]
    if in_array:
        raise UserError(f"{path} ends before its array does\nCheck that the file is complete.")


def _wrapped_rows(value: Any, is_row: Callable[[Any], bool]) -> list[Any]:
    if not isinstance(value, dict) or is_row(value):
        return []
    arrays = [v for v in value.values() if isinstance(v, list) and v and isinstance(v[0], dict)]
    return arrays[0] if len(arrays) == 1 and is_row(arrays[0][0]) else []


def _checked(value: Any, text: str) -> dict[str, Any] | BadRow:
    if len(text) > limits.LINE_CHARACTERS:
        return BadRow(f"over {limits.LINE_CHARACTERS:,} characters\nSplit the row.")
    if text.count("[") + text.count("{") > limits.NESTING and _is_deeper(value, limits.NESTING):
        return BadRow(_TOO_DEEP)
    if not isinstance(value, dict):
        return BadRow('not an object\nWrite each row with its columns, such as {"text": "..."}.')
    return value


def _is_deeper(value: Any, levels: int) -> bool:
    if not isinstance(value, dict | list):
        return False
    children = value.values() if isinstance(value, dict) else value
    return levels == 0 or any(_is_deeper(child, levels - 1) for child in children)


def _reason(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return str(error).partition(";")[0]
