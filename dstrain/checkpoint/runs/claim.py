"""Locks an output folder, so that only one live run uses it at a time."""

import contextlib
import errno
import fcntl
import os
import secrets
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock, Timeout

from dstrain.core.distributed.ranks import Ranks
from dstrain.core.distributed.watchdog import name_ranks
from dstrain.core.errors import UserError
from dstrain.core.files import remove
from dstrain.core.logs.messages import notice

_LOCK, _MARK = ".lock", ".claim-"
_LOCK_WAIT_SECONDS = 3
# NFS caches a failed lookup for up to a minute.
_SECONDS_TO_APPEAR = 65


@contextlib.contextmanager
def writing() -> Iterator[None]:
    """Turn a failed write to the output folder into a message."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {error.filename or 'to --output_dir'}: {error.strerror}\n"
            "Free some space or fix the permissions, or give another --output_dir."
        ) from None


@contextlib.contextmanager
def claim(folder: Path, ranks: Ranks) -> Iterator[Path]:
    """Lock the folder, and yield a marker file that exists while this run owns it.

    A lock alone would not do, because it moves with the folder and leaves the name free.
    """
    mark = folder / f"{_MARK}{ranks.on_main(secrets.token_hex)[:16]}"
    with contextlib.ExitStack() as stack:
        ranks.on_main(lambda: stack.enter_context(_locked(mark)))
        if ranks.size > 1:
            _check_shared(mark, ranks)
        yield mark


@contextlib.contextmanager
def _locked(mark: Path) -> Iterator[None]:
    folder = mark.parent
    made = [one for one in (folder, *folder.parents) if not one.exists()]
    lock = FileLock(folder / _LOCK, timeout=_LOCK_WAIT_SECONDS)
    with writing():
        folder.mkdir(parents=True, exist_ok=True)
        if (folder / _LOCK).is_symlink():  # as in a copy made of links
            (folder / _LOCK).unlink()
        try:
            if _has_locks(folder / _LOCK):
                lock.acquire()
            else:
                notice(f"the file system of {folder} has no locks; keep other runs out.")
        except Timeout:
            raise UserError(
                f"another live run is using {folder}\n"
                "Wait for it to end, or give another --output_dir."
            ) from None
    try:
        for earlier in folder.glob(f"{_MARK}*"):
            remove(earlier)
        with writing():
            mark.touch()
        yield
    finally:
        with contextlib.suppress(OSError):
            mark.unlink()
            if made and [file.name for file in folder.iterdir()] in ([], [_LOCK]):
                (folder / _LOCK).unlink(missing_ok=True)  # A refused run leaves no empty folder.
                for one in made:
                    one.rmdir()
        lock.release()


def _check_shared(mark: Path, ranks: Ranks) -> None:
    """Check that all ranks see the same folder, since each writes its part of a checkpoint."""
    deadline = time.monotonic() + min(_SECONDS_TO_APPEAR, ranks.watchdog.timeout / 4)
    while not os.access(mark, os.F_OK) and time.monotonic() < deadline:
        time.sleep(0.2)
    seen, folders = zip(*ranks.gather([os.access(mark, os.F_OK), str(mark.parent)]), strict=True)
    if cut_off := [rank for rank, has_seen in enumerate(seen) if not has_seen]:
        raise UserError(
            f"{folders[0]} is not shared: {name_ranks(cut_off, ranks.watchdog.hosts)} cannot see "
            f"what rank 0 on {ranks.watchdog.hosts[0]} writes there\n"
            "Give an --output_dir that is on a shared file system, by the same path everywhere."
        )


def _has_locks(file: Path) -> bool:
    """Return whether flock works. filelock's fallback would stay locked after a killed run."""
    with file.open("a") as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True
