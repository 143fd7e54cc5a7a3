"""Pins the progress bar to the terminal's last lines, while other text scrolls above it.

rich's Live would do, but it folds stderr into stdout and breaks long lines, commands among them.
"""

import contextlib
import os
import sys
from typing import TextIO

_ERASE, _UP = "\r\x1b[K", "\x1b[A"

_screen: TextIO | None = None  # It is set while a line is pinned.
_line = ""
_breaks_drawn = 0
_is_mid_line = False  # Other text has begun a line, so the pinned one waits for its end.


def is_terminal() -> bool:
    return sys.stdout.isatty() and os.environ.get("TERM") != "dumb"


def pin(line: str) -> None:
    """Pin `line` to the bottom of the terminal, in place of any earlier one."""
    global _screen, _line
    _screen, _line = getattr(sys.stdout, "unfiltered", sys.stdout), line
    _draw(_line)


def unpin() -> None:
    global _screen, _is_mid_line
    _draw("")
    _screen, _is_mid_line = None, False


def write_above(text: str, stream: TextIO) -> None:
    global _is_mid_line
    if not (_screen and text and stream.isatty()):
        stream.write(text)
        return
    _draw("")
    stream.write(text)
    stream.flush()
    _is_mid_line = not text.endswith("\n")
    _draw(_line)


def _draw(line: str) -> None:
    global _breaks_drawn
    with contextlib.suppress(OSError):  # The terminal may be gone, and the run must still save.
        if (screen := _screen) and not _is_mid_line:
            screen.write(_ERASE + (_UP + _ERASE) * _breaks_drawn + line)
            _breaks_drawn = line.count("\n")
            screen.flush()
