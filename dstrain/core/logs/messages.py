"""Prints a run's messages to the user once, however many ranks there are."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from typing import TextIO

from dstrain.core.logs import log_file
from dstrain.core.logs.redaction import printable, redact

_speaking = True
_is_muted = False


def set_speaking(is_speaking: bool) -> None:
    """Turn this process's console on or off. Every rank but rank 0 has only its log file."""
    global _speaking
    _speaking = is_speaking


@contextlib.contextmanager
def muted() -> Iterator[None]:
    """Drop all messages, for work that will be repeated and will print them then."""
    global _is_muted
    was_muted, _is_muted = _is_muted, True
    try:
        yield
    finally:
        _is_muted = was_muted


def is_speaking() -> bool:
    return _speaking and not _is_muted


def say(text: str) -> None:
    """Print to rank 0's stdout, and write to this rank's log."""
    _write(text, sys.stdout)


def say_table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = [list(map(one_line, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    say("\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in table))


def notice(text: str) -> None:
    """Report that the run goes on, but not quite as the user may expect."""
    _write(f"notice: {text}", sys.stderr)


def warn(text: str) -> None:
    """Report that the run goes on, though its result is probably of no use."""
    _write(f"warning: {text}", sys.stderr)


def one_line(text: str) -> str:
    """Return the text on one line, without control characters."""
    return " ".join("".join(filter(str.isprintable, word)) for word in text.split())


def _write(text: str, stream: TextIO) -> None:
    if not _is_muted:
        log_file.write(text)
    # The reader may be gone with the launcher, and the run must still get to save.
    with contextlib.suppress(OSError):
        if is_speaking():
            stream.write(f"{printable(redact(text))}\n")
            stream.flush()
