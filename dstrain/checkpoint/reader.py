"""Opens a checkpoint, and verifies that it is intact."""

import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from safetensors import SafetensorError, safe_open

from dstrain.checkpoint.adapter import plain_name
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
from dstrain.checkpoint.store import is_hf_trainers
from dstrain.checkpoint.stored import StoredSlice, materialise, slices_in
from dstrain.checkpoint.validation import CHECKPOINT
from dstrain.core.errors import UserError, first_line
from dstrain.core.files import damage_to
from dstrain.core.protocols import MODEL


class Checkpoint:
    is_imported = False  # Another trainer wrote it.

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
        """Check the files against the manifest. Each rank can check one of `shares` subsets."""
        slices = defaultdict(list)
        for part in slices_in(self._tree):
            slices[part.file].append(part)
        for name, expected in list(self.manifest["files"].items())[share::shares]:
            if damage := damage_to(self.folder / name, expected):
                raise Damaged(f"{name} {damage}")
            if not _has_slices(self.folder / name, slices[self.folder / name]):
                raise Damaged(f"{name} does not hold the tensors that {MANIFEST} says it does")

    def engine_state(self, name: str = MODEL) -> dict[str, Any]:
        """Return the state that a resume loads. It omits frozen weights left on the hub."""
        optimizers, average = self._tree["optimizers"], self._tree["models"].get(name + AVERAGE)
        state = {"model": self.model(name), "optimizer": optimizers[optimizer_of(name)]}
        return state | {"average": average} if average else state

    def full_model(self, name: str = MODEL) -> dict[str, Any]:
        """Return the model to export, with any frozen weights that were left on the hub."""
        model = self.averaged_model(name)
        return model | {"parameters": model["parameters"] | tensors_on_hub(model.get("pinned"))}

    def without_base(self, name: str = MODEL) -> dict[str, Any]:
        """Return the model with only its adapter's weights, and any others that were trained."""
        model = self.averaged_model(name)
        in_adapter = set(map(plain_name, model["adapter"]["keys"].values()))
        kept = {
            k: one for k, one in model["parameters"].items() if one.was_trained or k in in_adapter
        }
        return model | {"parameters": kept}

    def merge_into(self, folder: Path | None) -> None:
        """Get ready to merge the adapter. dstrain's checkpoints hold or describe their base."""

    def averaged_model(self, name: str = MODEL) -> dict[str, Any]:
        model, average = self.model(name), self._tree["models"].get(name + AVERAGE, {})
        return model | {"parameters": model["parameters"] | average.get("parameters", {})}

    def all_models(self) -> dict[str, Any]:
        """Return all models as one, with each key prefixed by its model's name as in ModuleDict."""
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
        """Return whether the run began from a named Hugging Face model, not a Trainer's module."""
        return bool(self.run.get("options", {}).get("model_name_or_path"))

    @property
    def lacks_source(self) -> bool:
        """Return whether the checkpoint is too old to describe its source's weight files."""
        return self.has_source_model and "source" not in self.model()

    @property
    def refers_to_base(self) -> bool:
        """Return whether it says where a quantised base is, instead of storing its weights."""
        return "base" in self._tree["models"].get(MODEL, {})

    def all_state(self) -> dict[str, Any]:
        return dict(materialise(self._tree["state"]))

    def state(self, name: str) -> dict[str, Any] | None:
        return materialise(self._tree["state"].get(name))

    def assets(self) -> Iterator[tuple[str, bytes]]:
        for name in self.manifest["files"]:
            if name.startswith(f"{ASSETS}/"):
                yield name.removeprefix(f"{ASSETS}/"), (self.folder / name).read_bytes()

    def model(self, name: str = MODEL) -> dict[str, Any]:
        if name not in self._tree["models"]:
            raise UserError(f"{self.folder} has no model named {name}\nName another checkpoint.")
        return {"buffers": {}, "aliases": {}, **self._tree["models"][name]}


def open_checkpoint(folder: Path) -> Checkpoint:
    if not is_hf_trainers(folder):
        return Checkpoint(folder)
    from dstrain.checkpoint.hf_trainer.reader import TrainerCheckpoint  # It imports transformers.

    return TrainerCheckpoint(folder)


def _has_slices(path: Path, slices: list[StoredSlice]) -> bool:
    if not slices:
        return True
    try:
        with safe_open(path, "pt") as file:
            return all(math.prod(file.get_slice(s.key).get_shape()) == s.length for s in slices)
    except (SafetensorError, TypeError, UnicodeError):
        return False
