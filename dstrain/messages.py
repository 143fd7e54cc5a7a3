"""What a run tells its user: once, however many ranks there are."""

import contextlib
import sys
from typing import TextIO

_speaking = True


def mute() -> None:
    """Silence this process, because another rank speaks for the run."""
    global _speaking
    _speaking = False


def is_speaking() -> bool:
    return _speaking


def say(text: str) -> None:
    _write(text, sys.stdout)


def notice(text: str) -> None:
    """Report that the run goes on, but not quite as the user may expect."""
    _write(f"notice: {text}", sys.stderr)


def _write(text: str, stream: TextIO) -> None:
    # The reader may be gone with the launcher, and the run must still get to save.
    with contextlib.suppress(OSError):
        if _speaking:
            print(text, file=stream, flush=True)
