"""Opening a checkpoint, and checking that it is whole."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from dstrain.checkpoint.hub_weights import tensors_on_hub
from dstrain.checkpoint.manifest import (
    ASSETS,
    AVERAGE,
    MANIFEST,
    Damaged,
    decode,
    optimizer_of,
    read_manifest,
)
from dstrain.checkpoint.stored import StoredSlice, materialise, slices_in
from dstrain.checkpoint.validation import CHECKPOINT
from dstrain.core.errors import UserError, first_line
from dstrain.core.files import damage_to
from dstrain.core.protocols import MODEL


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder)
        self.step: int = self.manifest["step"]
        self.run: dict[str, Any] = self.manifest["run"]
        described = {key: self.manifest[key] for key in ("models", "optimizers", "state")}
        try:
            self._tree = decode(described, {name: folder / name for name in self.manifest["files"]})
            CHECKPOINT.validate_python(self._tree | {"run": self.run})
        except ValidationError as error:
            where = ".".join(map(str, error.errors()[0]["loc"]))
            raise Damaged(f"{MANIFEST} has no valid `{where}`") from None
        except (AttributeError, LookupError, RecursionError, TypeError, ValueError) as error:
            raise Damaged(f"{MANIFEST} describes a tensor wrongly: {first_line(error)}") from None

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Check the files against the manifest. Ranks can each take a share of them."""
        slices = defaultdict(list)
        for part in slices_in(self._tree):
            slices[part.file].append(part)
        for name, expected in list(self.manifest["files"].items())[share::shares]:
            if damage := damage_to(self.folder / name, expected):
                raise Damaged(f"{name} {damage}")
            if not _has_slices(self.folder / name, slices[self.folder / name]):
                raise Damaged(f"{name} does not hold the tensors that {MANIFEST} says it does")

    def engine_state(self, name: str = MODEL) -> dict[str, Any]:
        """For a resume, whose model already has the frozen weights that were left out."""
        state = {
            "model": self.model(name),
            "optimizer": self._tree["optimizers"][optimizer_of(name)],
        }
        average = self._tree["models"].get(name + AVERAGE)
        return state | {"average": average} if average else state

    def full_model(self, name: str = MODEL) -> dict[str, Any]:
        """As it is exported: with the frozen weights, from the hub if they were left there."""
        model = self.averaged_model(name)
        return model | {"parameters": model["parameters"] | tensors_on_hub(model.get("pinned"))}

    def averaged_model(self, name: str = MODEL) -> dict[str, Any]:
        model, average = self.model(name), self._tree["models"].get(name + AVERAGE, {})
        return model | {"parameters": model["parameters"] | average.get("parameters", {})}

    def all_models(self) -> dict[str, Any]:
        """Several models as one, whose names start with theirs, as a ModuleDict's do."""
        names = [name for name in self._tree["models"] if not name.endswith(AVERAGE)]
        if names == [MODEL]:
            return self.full_model()
        return {
            kind: {
                f"{name}.{key}": f"{name}.{value}" if kind == "aliases" else value
                for name in names
                for key, value in self.full_model(name)[kind].items()
            }
            for kind in ("parameters", "buffers", "aliases")
        }

    @property
    def has_adapter(self) -> bool:
        return "adapter" in self._tree["models"].get(MODEL, {})

    @property
    def has_source_model(self) -> bool:
        """Whether the run began with a Hugging Face model by name, not with a Trainer's module."""
        return bool(self.run.get("options", {}).get("model_name_or_path"))

    @property
    def lacks_source(self) -> bool:
        """Whether it is from before checkpoints described their source's weight files."""
        return self.has_source_model and "source" not in self.model()

    def all_state(self) -> dict[str, Any]:
        return dict(materialise(self._tree["state"]))

    def state(self, name: str) -> dict[str, Any] | None:
        state: dict[str, Any] | None = materialise(self._tree["state"].get(name))
        return state

    def assets(self) -> Iterator[tuple[str, bytes]]:
        for name in self.manifest["files"]:
            if name.startswith(f"{ASSETS}/"):
                yield name.removeprefix(f"{ASSETS}/"), (self.folder / name).read_bytes()

    def model(self, name: str = MODEL) -> dict[str, Any]:
        if name not in self._tree["models"]:
            raise UserError(f"{self.folder} has no model named {name}\nName another checkpoint.")
        return {"buffers": {}, "aliases": {}, **self._tree["models"][name]}


def _has_slices(path: Path, slices: list[StoredSlice]) -> bool:
    if not slices:
        return True
    try:
        with safe_open(path, "pt") as file:
            return all(
                math.prod(file.get_slice(one.key).get_shape()) == one.length for one in slices
            )
    except (SafetensorError, TypeError, UnicodeError):
        return False
