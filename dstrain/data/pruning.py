"""Keep the cache of tokenised data within a size limit and an age limit."""

import contextlib
import fcntl
import os
import time
from pathlib import Path
from typing import IO

from filelock import FileLock

from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError
from dstrain.core.files import cache_folder, remove

LIMIT_VARIABLE = "DSTRAIN_CACHE_LIMIT"
_DEFAULT_LIMIT = "100GiB"
_DAYS_KEPT = 30
_DAY = 24 * 3600


def mark_in_use(file: IO[bytes]) -> None:
    """Keep the file's entry from being pruned for as long as the file is open or mapped."""
    with contextlib.suppress(OSError):  # The cache may be read-only, or have no locks.
        fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        os.utime(Path(file.name).parent)


def prune_cache() -> None:
    """Remove the entries that are too old, and the least recently used beyond the size limit."""
    limit, now = _size_limit(), time.time()
    entries = sorted(_entries(cache_folder() / "data"))
    total = sum(size for _, size, _ in entries)
    for last_used, size, folder in entries:
        is_due = total > limit or now - last_used > _DAYS_KEPT * _DAY or folder.suffix == ".partial"
        if is_due and _remove_unless_in_use(folder):
            total -= size
    for last_used, _, folder in _entries(cache_folder() / "exports"):  # left by killed commands
        if now - last_used > _DAYS_KEPT * _DAY:
            remove(folder)


def _size_limit() -> int:
    text = os.environ.get(LIMIT_VARIABLE) or _DEFAULT_LIMIT
    try:
        return RunConfig(memory_limit=text).memory_limit or 0
    except UserError:
        raise UserError(f"{LIMIT_VARIABLE} is {text}\nGive a size such as 50GiB.") from None


def _entries(root: Path) -> list[tuple[float, int, Path]]:
    """Return each entry's time of last use, its size and its folder."""
    entries = []
    for folder in root.glob("*/"):
        with contextlib.suppress(OSError):  # Another job may have pruned it meanwhile.
            size = sum(file.stat().st_size for file in folder.iterdir())
            entries.append((folder.stat().st_mtime, size, folder))
    return entries


def _remove_unless_in_use(folder: Path) -> bool:
    try:
        with FileLock(folder.with_suffix(".lock"), blocking=False), contextlib.ExitStack() as stack:
            for path in folder.iterdir():
                # NFS grants an exclusive lock only on a file that is open for writing.
                fcntl.flock(stack.enter_context(path.open("r+b")), fcntl.LOCK_EX | fcntl.LOCK_NB)
            remove(folder)
    except OSError:  # This includes filelock's Timeout.
        return False
    return True
