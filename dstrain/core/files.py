"""Reads config files, writes files atomically, and computes checksums."""

import contextlib
import hashlib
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
    """Return the text of a small config file, whatever its Unicode encoding and line endings."""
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
    draft.unlink(missing_ok=True)  # A symlink of that name would redirect the write.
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
    """Return whether a JSON object matches the checksum that `sealed` added."""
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


def first_unsafe_path(names: Iterable[str]) -> str | None:
    """Return the first of these relative paths that could point outside its folder."""
    for name in names:
        if not name.isprintable() or {"", ".", ".."} & set(name.replace("\\", "/").split("/")):
            return name or "an empty name"
    return None


def remove(path: Path) -> None:
    """Remove a folder, a file or a symlink (never its target), ignoring errors."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path, ignore_errors=True)
    else:
        with contextlib.suppress(OSError):
            path.unlink()


def append_if_possible(path: Path, line: Any) -> None:
    """Append a JSON line, ignoring errors: writing the metrics file reports a full disk."""
    with contextlib.suppress(OSError), path.open("a") as file:
        file.write(json.dumps(line) + "\n")


def flush_to_disk(path: Path) -> None:
    """Call fsync on a file or a folder, so that it survives a power cut."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def checksum(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, xxhash.xxh3_64).hexdigest()


def sampled_checksum(path: Path, samples: int) -> str:
    """Hash a large file cheaply, by its size and evenly spaced blocks of 64 KB."""
    size = path.stat().st_size
    digest = xxhash.xxh3_64(str(size).encode())
    with path.open("rb") as file:
        for start in range(0, size, max(2**16, size // samples)):
            file.seek(start)
            digest.update(file.read(2**16))
    return digest.hexdigest()


def fingerprint(content: Any) -> str:
    """Return a short hash of JSON content, whatever the order of its keys."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())


def cache_folder() -> Path:
    """Return the folder of tokenised data and compiled kernels. It may be deleted between runs."""
    if folder := os.environ.get("DSTRAIN_CACHE"):
        return Path(folder).absolute()
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "dstrain"


def share_like_other_files(path: Path) -> None:
    """Give a file its folder's permissions, since safetensors lets only the owner read it."""
    with contextlib.suppress(OSError):  # Some network file systems have no modes.
        path.chmod(path.parent.stat().st_mode & 0o666)
