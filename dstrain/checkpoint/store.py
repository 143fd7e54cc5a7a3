"""The checkpoints in an output folder: finding, publishing, pruning and setting aside."""

import contextlib
import itertools
import os
import re
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrain.checkpoint.manifest import MANIFEST, Damaged, read_manifest
from dstrain.core.errors import UserError
from dstrain.core.files import flush_to_disk, remove, write_atomically
from dstrain.core.logs.messages import notice

LATEST, BEST = "latest", "best"
SET_ASIDE = "set-aside"


@dataclass(frozen=True)
class CheckpointStore:
    """Only one rank may change it. Links in it are the user's, and are left as they are."""

    folder: Path
    mark: Path | None = None  # a file that is there for as long as the folder is this run's

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def draft(self, step: int) -> Path:
        return self.folder / f".checkpoint-{step}.partial"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (
            re.fullmatch(r"checkpoint-(0|[1-9][0-9]*)", path.name)
            for path in self.folder.glob("checkpoint-*")
        )
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def holds(self, checkpoint: Path) -> bool:
        """Return whether a checkpoint is in this folder, itself or behind a link."""
        real = os.path.realpath(checkpoint)
        own = (os.path.realpath(self.path(step)) for step in self.steps())
        return Path(real).parent == self.folder.resolve() or real in own

    def newest_manifest(self) -> dict[str, Any]:
        """Return the newest that is whole, or else an empty dict."""
        for step in self.steps():
            with contextlib.suppress(Damaged):
                return read_manifest(self.path(step))
        return {}

    def best_step(self) -> int | None:
        best = self.newest_manifest().get("state", {}).get("best")
        step = best.get("step") if isinstance(best, dict) else None
        return step if isinstance(step, int) else None

    @property
    def is_claimed(self) -> bool:
        return self.mark is None or os.access(self.mark, os.F_OK)

    def check_claim(self) -> None:
        if not self.is_claimed:
            raise UserError(
                f"{self.folder} was moved, removed or taken over while this run was using it\n"
                "To go on from the last checkpoint, give the folder's new place as --output_dir."
            )

    def publish(self, step: int) -> None:
        """The rename is the moment at which the checkpoint comes to exist."""
        self.check_claim()
        flush_to_disk(self.draft(step))
        self.draft(step).rename(self.path(step))
        flush_to_disk(self.folder)

    def point(self, best: int | None) -> None:
        self.check_claim()
        steps = self.steps()
        for name, step in ((LATEST, next(iter(steps), None)), (BEST, best)):
            pointer = self.folder / name
            if pointer.is_symlink() or pointer.is_dir():
                continue
            if step in steps:
                write_atomically(pointer, f"checkpoint-{step}\n")
            else:
                pointer.unlink(missing_ok=True)

    def prune(self, limit: int, best: int | None) -> None:
        """A checkpoint that is a link, or that a link here leads to, stays."""
        linked = {os.path.realpath(path) for path in self.folder.iterdir() if path.is_symlink()}
        for step in self.steps()[limit:]:
            if step != best and os.path.realpath(self.path(step)) not in linked:
                self.check_claim()
                # Renamed first, so that a kill cannot leave half a checkpoint under its name.
                remove(self.path(step).rename(self.draft(step)))

    def sweep(self) -> None:
        """Remove what a killed save or prune left."""
        self.check_claim()
        for draft in self.folder.glob(".checkpoint-*.partial"):
            remove(draft)

    def set_aside(self, path: Path) -> Path:
        """Move a checkpoint or a file to where nothing reads or removes it."""
        self.check_claim()
        (self.folder / SET_ASIDE).mkdir(exist_ok=True)
        suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
        places = (self.folder / SET_ASIDE / f"{path.name}{suffix}" for suffix in suffixes)
        place = next(place for place in places if not os.path.lexists(place))
        if path.is_symlink():  # a relative one would lead elsewhere from its new place
            place.symlink_to(os.path.realpath(path))
            path.unlink()
        else:
            shutil.move(path, place)
        return place


def is_pointer(path: Path) -> bool:
    return path.name in (LATEST, BEST) and not path.is_dir()


def locate(path: Path) -> Path:
    """The checkpoint meant by its own folder, a `latest` or `best` pointer, or an output folder."""
    if is_pointer(path):
        path = _pointed_at(path)
    if not path.is_dir():
        raise UserError(f"the checkpoint {path} does not exist\nCheck the path.")
    store = CheckpointStore(path)
    return (
        store.path(store.steps()[0]) if store.steps() and not (path / MANIFEST).exists() else path
    )


def _pointed_at(pointer: Path) -> Path:
    """A pointer has no checksum, so the checkpoints themselves say what it means."""
    store = CheckpointStore(pointer.parent)
    step = next(iter(store.steps()), None) if pointer.name == LATEST else store.best_step()
    if step is None:
        raise UserError(
            f"{pointer.parent} has no {pointer.name} checkpoint\nName a checkpoint's own folder."
        )
    name = store.path(step).name
    if pointer.is_file() and pointer.read_bytes().strip() != name.encode():
        notice(f"{pointer} is damaged or out of date; the {pointer.name} checkpoint is {name}")
    return store.path(step)
