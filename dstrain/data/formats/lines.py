"""Read the lines of a text file, whatever its compression, encoding and line ends."""

import codecs
import gzip
import io
import json
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

from dstrain.core import limits
from dstrain.core.errors import UserError, first_line
from dstrain.data.rows import Bookmark, Row, Text

COMPRESSED = (".gz", ".zst", ".zstd")
_PIECE_CHARACTERS = 2**21  # of plain text to tokenise at a time


class Lines:
    """This yields lines that end in "\\n". `bookmark` is the end of the last one yielded."""

    def __init__(self, path: Path, start: Bookmark, longest: int = limits.LINE_CHARACTERS) -> None:
        self.bookmark = start
        self._path, self._longest = path, longest

    @classmethod
    def of_plain_text(cls, path: Path, start: Bookmark) -> "Lines":
        """Return lines in which one that is too long to tokenise at once is cut into several."""
        return cls(path, start, _PIECE_CHARACTERS)

    def __iter__(self) -> Iterator[str]:
        try:
            yield from self._read()
        except (OSError, EOFError, zlib.error, UnicodeError) as error:
            raise UserError(
                f"cannot read {self._path} beyond line {self.bookmark.line}: {first_line(error)}\n"
                "Check that the file is complete."
            ) from None

    def _read(self) -> Iterator[str]:
        with _open(self._path) as file:
            encoding = _with_byte_order(file.read(4))
        with _open(self._path) as file:
            _skip(file, self.bookmark.byte)
            text = io.TextIOWrapper(file, encoding, errors="surrogateescape", newline="")
            while line := text.readline(self._longest):
                try:
                    size = len(line.encode(encoding))
                except UnicodeEncodeError:
                    raise UserError(
                        f"{self._path}, line {self.bookmark.line + 1}: not UTF-8 text\n"
                        "Save the file as UTF-8."
                    ) from None
                self.bookmark = Bookmark(self.bookmark.line + 1, self.bookmark.byte + size)
                # Any line may start with a byte order mark, since joined files keep theirs.
                content = line.removeprefix("\ufeff").rstrip("\r\n")
                yield content + "\n" if line.endswith(("\r", "\n")) else content


def row_lines(lines: Lines, path: Path) -> Iterator[str]:
    """Yield the lines, and refuse one that is too long for a row before reading the rest of it."""
    for line in lines:
        if len(line) >= limits.LINE_CHARACTERS - 1:
            raise UserError(
                f"{path}, line {lines.bookmark.line}: over {limits.LINE_CHARACTERS:,} characters\n"
                "Split the row, or put the text in a .txt file."
            )
        yield line


def line_rows(path: Path, start: Bookmark, column: str) -> Iterator[Row]:
    """Yield a row for each line that is not blank."""
    lines = Lines(path, start)
    for line in row_lines(lines, path):
        if line.strip():
            fields = {column: line.removesuffix("\n")}
            yield Row(f"{path}, line {lines.bookmark.line}", fields, lines.bookmark)


def text_rows(path: Path, start: Bookmark, end: Bookmark | None = None) -> Iterator[Row]:
    """Yield a plain text file as one document, in pieces that end at line ends if there are any."""
    lines = Lines.of_plain_text(path, start)
    piece: list[str] = []
    size, before, after = 0, start, start

    def row(closes: bool) -> Row:
        text = Text("".join(piece), opens=before.byte == 0, closes=closes)
        return Row(f"{path}, line {before.line + 1}", {"text": text}, after)

    for line in lines:
        if end and after >= end:
            break
        if size >= _PIECE_CHARACTERS:
            yield row(closes=False)
            piece, size, before = [], 0, after
        piece.append(line)
        size, after = size + len(line), lines.bookmark
    if size:
        yield row(closes=True)


def _open(path: Path) -> Any:
    suffix = path.suffix.lower()
    if suffix in (".zst", ".zstd"):
        import pyarrow

        return io.BufferedReader(pyarrow.input_stream(path, compression="zstd"))
    return gzip.open(path) if suffix == ".gz" else path.open("rb")


def _skip(file: IO[bytes], count: int) -> None:
    if file.seekable():
        file.seek(count)
        return
    while count and (skipped := file.read(min(count, 2**20))):
        count -= len(skipped)


def _with_byte_order(head: bytes) -> str:
    """Return the encoding with an explicit byte order, so that reading can start anywhere."""
    encoding = json.detect_encoding(head).removesuffix("-sig")
    if encoding not in ("utf-16", "utf-32"):
        return encoding
    return f"{encoding}-le" if head.startswith(codecs.BOM_UTF16_LE) else f"{encoding}-be"
