"""Finds, publishes, prunes and sets aside the checkpoints in an output folder."""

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
TRAINER_STATE = "trainer_state.json"  # It marks a checkpoint of the Hugging Face Trainer.
_NAME = re.compile(r"checkpoint-(0|[1-9][0-9]*)")


@dataclass(frozen=True)
class CheckpointStore:
    """Manages a folder's checkpoints, and leaves symlinks alone. Only one rank may change it."""

    folder: Path
    mark: Path | None = None  # a marker file that exists while this run owns the folder

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def draft(self, step: int) -> Path:
        return self.folder / f".checkpoint-{step}.partial"

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, newest first."""
        names = (_NAME.fullmatch(path.name) for path in self.folder.glob("checkpoint-*"))
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def holds(self, checkpoint: Path) -> bool:
        """Return whether a checkpoint is in this folder, itself or behind a link."""
        real = os.path.realpath(checkpoint)
        own = (os.path.realpath(self.path(step)) for step in self.steps())
        return Path(real).parent == self.folder.resolve() or real in own

    def newest_manifest(self) -> dict[str, Any]:
        """Return the newest intact manifest, or an empty dict."""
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
        """Turn the step's draft into a checkpoint with one atomic rename."""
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
        """Keep the newest `limit` checkpoints, the best one, and any that a symlink reaches."""
        linked = {os.path.realpath(path) for path in self.folder.iterdir() if path.is_symlink()}
        for step in self.steps()[limit:]:
            if step != best and os.path.realpath(self.path(step)) not in linked:
                self.check_claim()
                # Rename it first, so that a kill cannot leave half a checkpoint under its name.
                remove(self.path(step).rename(self.draft(step)))

    def sweep(self) -> None:
        """Remove the drafts that a killed save or prune left behind."""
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
        if path.is_symlink():  # A relative link would break if it were moved.
            place.symlink_to(os.path.realpath(path))
            path.unlink()
        else:
            shutil.move(path, place)
        return place


def locate(path: Path) -> Path:
    """Return the checkpoint that a path means: itself, a pointer's target, or a run's newest."""
    if path.name in (LATEST, BEST) and not path.is_dir():
        path = _pointed_at(path)
    if not path.is_dir():
        raise UserError(f"the checkpoint {path} does not exist\nCheck the path.")
    store = CheckpointStore(path)
    steps = store.steps()
    return store.path(steps[0]) if steps and not (path / MANIFEST).exists() else path


def is_hf_trainers(folder: Path) -> bool:
    return (folder / TRAINER_STATE).is_file() and not (folder / MANIFEST).exists()


def _pointed_at(pointer: Path) -> Path:
    """Resolve `latest` or `best` from the checkpoints, since a pointer file has no checksum."""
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
