"""Writes this rank's log file. Like stdout and stderr, it is global to the process."""

import contextlib
import re
import time
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dstrain.core.logs.redaction import redact

_ESCAPES = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_MOST_HELD_LINES = 1000

_file: BinaryIO | None = None
_held: deque[bytes] | None = None


def is_kept() -> bool:
    return _file is not None


def write(text: str) -> None:
    """Add lines to the log, if one is kept."""
    if _file is None and _held is None:
        return
    stamp = time.strftime("%Y-%m-%d %H:%M:%S")
    lines = redact(_ESCAPES.sub("", text)).splitlines()
    entry = "".join(f"{stamp}  {line}\n" for line in lines if line.strip())
    _append(entry.encode(errors="backslashreplace"))


@contextlib.contextmanager
def held() -> Iterator[None]:
    """Buffer log lines in memory until the run has a folder for the log file."""
    global _held
    outer, _held = _held, deque(maxlen=_MOST_HELD_LINES) if _held is None else _held
    try:
        yield
    finally:
        _held = outer


@contextlib.contextmanager
def kept_in(path: Path) -> Iterator[None]:
    """Append the log to `path` for the block, starting with any buffered lines."""
    global _file
    with contextlib.ExitStack() as stack:
        outer = _file
        with contextlib.suppress(OSError):  # Writing the run's other files reports a full disk.
            path.parent.mkdir(exist_ok=True)
            if path.is_symlink() and not _is_log(path):
                path.unlink()
            # Unbuffered, so that a kill loses nothing and a forked worker repeats nothing.
            _file = stack.enter_context(path.open("ab", buffering=0))
            while _held:
                _append(_held.popleft())
        try:
            yield
        finally:
            _file = outer


def _is_log(link: Path) -> bool:
    """Return whether a symlink may be followed: its target is no other run's log or other text."""
    target = link.resolve()
    if not target.is_file():
        return True
    with target.open("rb") as file:
        head = file.read(32)
    is_other_runs = (target.parent.parent / "run.json").exists()
    return not is_other_runs and bool(re.match(rb"$|\d{4}-\d\d-\d\d \d\d:\d\d:\d\d  ", head))


def _append(entry: bytes) -> None:
    if _file:
        with contextlib.suppress(OSError, ValueError):  # A thread may write as the file closes.
            _file.write(entry)
    elif _held is not None:
        _held.append(entry)
