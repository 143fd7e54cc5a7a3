"""The checkpoints in an output folder: finding, publishing, pruning and setting aside."""

import itertools
import re
import shutil
from dataclasses import dataclass
from pathlib import Path

from dstrain.checkpoint.manifest import MANIFEST
from dstrain.errors import UserError
from dstrain.files import flush_to_disk, write_atomically

LATEST, BEST = "latest", "best"
SET_ASIDE = "set-aside"


@dataclass(frozen=True)
class Shelf:
    """Only one rank may change it."""

    folder: Path

    def path(self, step: int) -> Path:
        return self.folder / f"checkpoint-{step}"

    def draft(self, step: int) -> Path:
        return self.folder / f".checkpoint-{step}.partial"

    def steps(self) -> list[int]:
        """Newest first."""
        names = (
            re.fullmatch(r"checkpoint-(\d+)", path.name)
            for path in self.folder.glob("checkpoint-*")
        )
        return sorted((int(name[1]) for name in names if name), reverse=True)

    def publish(self, step: int) -> None:
        """The rename is the moment at which the checkpoint comes to exist."""
        flush_to_disk(self.draft(step))
        self.draft(step).rename(self.path(step))
        flush_to_disk(self.folder)

    def point(self, best: int | None) -> None:
        steps = self.steps()
        for pointer, step in ((LATEST, next(iter(steps), None)), (BEST, best)):
            if step in steps:
                write_atomically(self.folder / pointer, f"checkpoint-{step}\n")
            else:
                (self.folder / pointer).unlink(missing_ok=True)

    def prune(self, limit: int, best: int | None) -> None:
        for step in self.steps()[limit:]:
            if step != best:
                # Renamed first, so that a kill cannot leave half a checkpoint under its name.
                shutil.rmtree(self.path(step).rename(self.draft(step)))

    def sweep(self) -> None:
        """Remove what a killed save or prune left."""
        for draft in self.folder.glob(".checkpoint-*.partial"):
            shutil.rmtree(draft, ignore_errors=True)

    def set_aside(self, step: int) -> Path:
        (self.folder / SET_ASIDE).mkdir(exist_ok=True)
        suffixes = itertools.chain([""], (f".{number}" for number in itertools.count(2)))
        places = (self.folder / SET_ASIDE / f"checkpoint-{step}{suffix}" for suffix in suffixes)
        return self.path(step).rename(next(place for place in places if not place.exists()))


def locate(path: Path) -> Path:
    """The checkpoint meant by its own folder, a `latest` or `best` pointer, or an output folder."""
    if path.is_file() and path.name in (LATEST, BEST):
        path = path.parent / path.read_text().strip()
    if not path.is_dir():
        raise UserError(f"the checkpoint {path} does not exist\nCheck the path.")
    shelf = Shelf(path)
    return (
        shelf.path(shelf.steps()[0]) if shelf.steps() and not (path / MANIFEST).exists() else path
    )
