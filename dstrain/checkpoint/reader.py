"""Opening a checkpoint, and checking that it is whole."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from dstrain.checkpoint.manifest import ASSETS, MODEL, OPTIMIZER, Damaged, decode, read_manifest
from dstrain.checkpoint.pinned import pinned_tensors
from dstrain.checkpoint.stored import materialise
from dstrain.files import checksum


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.step: int = self.manifest["step"]
        self.run: dict[str, Any] = self.manifest["run"]
        self._tree = decode(
            {key: self.manifest[key] for key in ("models", "optimizers", "state")}, folder
        )

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Check the files against the manifest. Ranks can each take a share of them."""
        for name, expected in list(self.manifest["files"].items())[share::shares]:
            file = self.folder / name
            if not file.is_file():
                raise Damaged(f"{name} is missing")
            if (size := file.stat().st_size) != expected["bytes"]:
                raise Damaged(f"{name} has {size} of its {expected['bytes']} bytes")
            if checksum(file) != expected["xxh3_64"]:
                raise Damaged(f"{name} does not match its checksum")

    def engine_state(self) -> dict[str, Any]:
        """For a resume, whose model already has the frozen weights that were left out."""
        return {"model": self.model(), "optimizer": self._tree["optimizers"][OPTIMIZER]}

    def whole_model(self) -> dict[str, Any]:
        """With the frozen weights too, from the hub if that is where they were left."""
        model = self.model()
        return model | {"parameters": model["parameters"] | pinned_tensors(model.get("pinned"))}

    def state(self, name: str) -> dict[str, Any] | None:
        state: dict[str, Any] | None = materialise(self._tree["state"].get(name))
        return state

    def assets(self) -> Iterator[tuple[str, bytes]]:
        for name in self.manifest["files"]:
            if name.startswith(f"{ASSETS}/"):
                yield name.removeprefix(f"{ASSETS}/"), (self.folder / name).read_bytes()

    def model(self) -> dict[str, Any]:
        return {"buffers": {}, "aliases": {}, **self._tree["models"][MODEL]}
