"""A run's JSON Lines logs, in which each step appears once however often the run was resumed."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dstrain.core.errors import UserError
from dstrain.core.files import write_atomically
from dstrain.core.logs.messages import notice
from dstrain.core.run_files import METRICS, RECORD


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the lines that are whole."""
    return filter(None, (_parsed(text, path.name) for text in _ended_lines(path)))


def forget_steps_after(step: int, path: Path) -> str:
    """Drop the steps that are about to be taken again, and damaged lines. Return what is left."""
    lines = [_parsed(text, path.name) for text in _ended_lines(path)]
    place = _place_of(path, is_log=any(lines))
    if (damaged := lines.count(None)) and (place != path or not path.is_symlink()):
        notice(f"{damaged} damaged line(s) of {path} are dropped")
    kept = (line for line in lines if line and step and line["step"] <= step)
    text = "".join(json.dumps(line) + "\n" for line in kept)
    try:
        write_atomically(place, text)
    except OSError as error:
        raise UserError(
            f"cannot write {place}: {error.strerror}\nFree some space or fix the permissions."
        ) from None
    return text


def _place_of(path: Path, is_log: bool) -> Path:
    """Follow a user's link, unless that would overwrite another run's log or some other file."""
    if not path.is_symlink():
        return path
    target = path.resolve()
    is_anothers = target.parent != path.parent.resolve() and (target.parent / RECORD).exists()
    is_blank = not target.exists() or (target.is_file() and not target.stat().st_size)
    if not is_anothers and (is_blank or is_log):
        return target
    notice(f"{path} leads to {target}, which is not this run's; a file takes the link's place")
    return path


def _ended_lines(path: Path) -> list[bytes]:
    """The last line may be torn by a kill, or still being written."""
    try:
        return path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}\nCheck its permissions.") from None


def _parsed(text: bytes, name: str) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(line, dict) or type(line.get("step")) is not int:
        return None
    are_numbers = all(value is None or isinstance(value, int | float) for value in line.values())
    return line if are_numbers or name != METRICS else None
