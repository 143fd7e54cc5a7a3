"""Read CSV and TSV as spreadsheets save them. Every cell stays the text that was typed."""

import csv
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrain.core import limits
from dstrain.core.errors import UserError
from dstrain.data.formats.lines import Lines, row_lines
from dstrain.data.rows import BadRow, Bookmark, Row

_DELIMITERS = ",;\t|"
_LINES_TO_FIND_A_HEADER = 20


@dataclass(frozen=True)
class _Header:
    columns: list[str]
    delimiter: str
    end: Bookmark
    is_spaced: bool  # A space follows each delimiter, and is not part of the next cell.


def delimited_rows(path: Path, start: Bookmark, is_row: Callable[[Any], bool]) -> Iterator[Row]:
    header = _find_header(path, is_row)
    if header is None:
        return
    csv.field_size_limit(limits.LINE_CHARACTERS)
    lines = Lines(path, max(start, header.end))
    text = row_lines(lines, path)
    records = csv.reader(
        text, delimiter=header.delimiter, skipinitialspace=header.is_spaced, strict=True
    )
    while True:
        place = f"{path}, line {lines.bookmark.line + 1}"
        try:
            cells = next(records)
        except StopIteration:
            return
        except csv.Error as error:
            # This row cannot be skipped, since a stray quote may have swallowed the rows after it.
            raise UserError(
                f"{place}: a quote is not closed properly ({error})\n"
                "Put the cell in double quotes, and double each quote inside it."
            ) from None
        stripped = [cell.strip() for cell in cells]
        if any(stripped) and stripped != header.columns:  # Joined files repeat the header.
            yield Row(place, _fields(cells, header), lines.bookmark)


def _fields(cells: list[str], header: _Header) -> dict[str, Any] | BadRow:
    named = [column for column in header.columns if column]
    if any(map(str.strip, cells[len(header.columns) :])):
        return BadRow(
            f"{len(cells)} cells, but the header has {len(named)}\n"
            f"Put cells that hold {header.delimiter!r} in double quotes."
        )
    return {column: cell for column, cell in zip(header.columns, cells, strict=False) if column}


def _find_header(path: Path, is_row: Callable[[Any], bool]) -> _Header | None:
    """Return the first line that names known columns, even after a title, or else the widest."""
    usual = "\t" if ".tsv" in map(str.lower, path.suffixes) else ","
    lines = Lines(path, Bookmark())
    candidates: list[_Header] = []
    for line in itertools.islice(row_lines(lines, path), _LINES_TO_FIND_A_HEADER):
        readings = [
            _Header(_cells(line, delimiter), delimiter, lines.bookmark, f"{delimiter} " in line)
            for delimiter in dict.fromkeys(usual + _DELIMITERS)
        ]
        known = [header for header in readings if is_row(dict.fromkeys(header.columns, ""))]
        if known and not _is_under_a_header(best := max(known, key=_width), candidates):
            return _without_repeats(best, path)
        candidates += filter(_width, readings)
    return max(candidates[: 3 * len(_DELIMITERS)], key=_width, default=None)


def _is_under_a_header(line: _Header, above: list[_Header]) -> bool:
    """Tell a row with a cell such as "text" from a header, by a line of one-word cells above it."""
    return any(
        other.delimiter == line.delimiter
        and _width(other) == _width(line) > 1
        and not any(" " in cell for cell in other.columns)
        for other in above
    )


def _cells(line: str, delimiter: str) -> list[str]:
    record = next(csv.reader([line[: 2**16]], delimiter=delimiter, skipinitialspace=True), [])
    return [cell.strip() for cell in record]


def _width(header: _Header) -> int:
    return sum(map(bool, header.columns))


def _without_repeats(header: _Header, path: Path) -> _Header:
    folded = [column.lower() for column in header.columns if column]
    if repeated := [column for column in folded if folded.count(column) > 1]:
        where = f"{path}, line {header.end.line}"
        raise UserError(f"{where}: two columns are named {repeated[0]}\nRename one.")
    return header
