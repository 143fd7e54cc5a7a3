"""Reading text as editors save it, and writing files that a crash cannot tear."""

import contextlib
import json
import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import xxhash

from dstrain.core import limits
from dstrain.core.errors import UserError

_CHECKSUM = "checksum"


def read_config_text(path: Path) -> str:
    """The text of a small hand-edited file, whatever its encoding and line ends."""
    try:
        with path.open("rb") as file:
            content = file.read(limits.CONFIG_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}\nCheck the path.") from None
    if len(content) > limits.CONFIG_BYTES:
        raise UserError(f"{path} is over 1 MB, too large for a config\nCheck the path.")
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise UserError(f"{path}, line {line}: not UTF-8 text\nSave the file as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def write_atomically(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}.partial")
    draft.unlink(missing_ok=True)  # a link of that name would lead elsewhere
    draft.write_text(text, encoding="utf-8")
    flush_to_disk(draft)
    draft.replace(path)


def write_json(path: Path, content: Any) -> None:
    write_atomically(path, json.dumps(content, indent=2) + "\n")


def sealed(content: dict[str, Any]) -> dict[str, Any]:
    """Return a JSON object with a checksum of itself added."""
    content = {key: value for key, value in content.items() if key != _CHECKSUM}
    return content | {_CHECKSUM: fingerprint(json.loads(json.dumps(content)))}


def is_intact(content: dict[str, Any]) -> bool:
    """Return whether a JSON object is as `sealed` made it."""
    return bool(content.get(_CHECKSUM) == sealed(content)[_CHECKSUM])


def describe_file(path: Path) -> dict[str, Any]:
    return {"bytes": path.stat().st_size, "xxh3_64": checksum(path)}


def damage_to(path: Path, described: dict[str, Any]) -> str | None:
    """Return how a file differs from what `describe_file` gave, as the end of a sentence."""
    try:
        if not path.is_file():
            return "is missing"
        if (size := path.stat().st_size) != described["bytes"]:
            return f"has {size} of its {described['bytes']} bytes"
        return None if checksum(path) == described["xxh3_64"] else "does not match its checksum"
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}\nCheck its permissions.") from None


def leading_outside(names: Iterable[str]) -> str | None:
    """Return the first of these file names that would not stay inside the folder that it is in."""
    for name in names:
        if not name.isprintable() or {"", ".", ".."} & set(name.replace("\\", "/").split("/")):
            return name or "an empty name"
    return None


def remove(path: Path) -> None:
    """Remove a folder or a file as far as possible. Of a link, remove only the link."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def append_if_possible(path: Path, line: Any) -> None:
    """To a JSON Lines file that a run can do without. The metrics file reports a full disk."""
    with contextlib.suppress(OSError), path.open("a") as file:
        file.write(json.dumps(line) + "\n")


def flush_to_disk(path: Path) -> None:
    """Make a file's content, or a folder's list of names, survive a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    digest = xxhash.xxh3_64()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def sampled_checksum(path: Path, samples: int) -> str:
    """Tells one large file from another by its size and evenly spaced blocks of 64 KB."""
    size = path.stat().st_size
    digest = xxhash.xxh3_64(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(2**16, size // samples)):
            file.seek(start)
            digest.update(file.read(2**16))
    return digest.hexdigest()


def fingerprint(content: Any) -> str:
    """A short hash of JSON content, whatever the order of its keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def cache_folder() -> Path:
    """Where tokenised data and compiled kernels are kept. It is safe to delete between runs."""
    if folder := os.environ.get("DSTRAIN_CACHE"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dstrain"


def share_like_other_files(path: Path) -> None:
    """safetensors makes files that only their owner can read; open them as far as their folder."""
    with contextlib.suppress(OSError):  # some network file systems have no modes
        path.chmod(path.parent.stat().st_mode & 0o666)
