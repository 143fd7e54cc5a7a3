"""Presents a Hugging Face Trainer's checkpoint as one of dstrain's, for a resume or an export."""

import fnmatch
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, NonNegativeFloat, PositiveInt, ValidationError
from safetensors import SafetensorError

from dstrain.checkpoint.adapter import ADAPTER_CONFIG, ADAPTER_WEIGHTS, KEY_PREFIX
from dstrain.checkpoint.base.files import weights_in
from dstrain.checkpoint.hf_trainer import adapters
from dstrain.checkpoint.hf_trainer.pickles import load_pickle
from dstrain.checkpoint.hf_trainer.tensors import Pieced
from dstrain.checkpoint.hf_trainer.zero import ZeroState, read_zero
from dstrain.checkpoint.manifest import Damaged, optimizer_of
from dstrain.checkpoint.naming import as_loaded
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.store import TRAINER_STATE
from dstrain.checkpoint.stored import LazyTensor
from dstrain.checkpoint.weights import meta_model
from dstrain.core.errors import UserError, first_line
from dstrain.core.files import first_unsafe_path
from dstrain.core.logs.messages import say
from dstrain.core.protocols import MODEL

_ASSETS = ("*.json", "*.txt", "*.jinja", "*.model", "*.tiktoken", "*.py")
_NOT_ASSETS = (TRAINER_STATE, "*.index.json", "zero_to_*.py")
_PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class TrainerState(BaseModel):
    global_step: PositiveInt
    max_steps: PositiveInt
    epoch: NonNegativeFloat
    train_batch_size: PositiveInt | None = None  # of one process


class TrainerCheckpoint(Checkpoint):
    """Its weights are read lazily. `fitting.py` completes it for the model of a run."""

    is_imported = True

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._base: Path | None = None
        try:
            self._read()
        except ValidationError as error:
            where = "".join(map(str, error.errors()[0]["loc"])) or "JSON"
            raise Damaged(f"{TRAINER_STATE} has no valid {where}") from None
        except (AttributeError, LookupError, TypeError, ValueError, SafetensorError) as error:
            problem = f"{type(error).__name__}: {first_line(error)}"
            raise Damaged(f"its files are not as the Trainer writes them ({problem})") from None

    def _read(self) -> None:
        folder = self.folder
        self.progress = TrainerState.model_validate_json((folder / TRAINER_STATE).read_bytes())
        self.step = self.progress.global_step
        file = folder / ADAPTER_CONFIG
        self.lora: dict[str, Any] | None = json.loads(file.read_bytes()) if file.exists() else None
        if self.lora and self.lora.get("peft_type") != "LORA":
            raise UserError(
                f"the adapter in {folder} is not LoRA\nMerge it with peft, and name that."
            )
        ranks = next(iter(sorted(folder.glob("global_step*"))), None)
        self.zero: ZeroState | None = read_zero(ranks) if ranks else None
        model = self._model_in_rank_files(self.zero) if self.zero else self._model_in_own_files()
        if self.lora:
            model["adapter"] = adapters.describe_adapter(model["parameters"], self.lora)
        self._tree = {
            "models": {MODEL: model},
            "optimizers": {optimizer_of(MODEL): {}},
            "state": {},
        }
        self.run = {"options": {}, "precision": self._precision()}

    def _model_in_rank_files(self, zero: ZeroState) -> dict[str, Any]:
        if not self.lora:
            return {"parameters": zero.weights, "buffers": zero.buffers, "aliases": zero.aliases}
        trained = {name.removeprefix(KEY_PREFIX): zero.weights[name] for name in zero.moments}
        return {"parameters": trained}

    def _model_in_own_files(self) -> dict[str, Any]:
        if not self.lora:
            return {"parameters": _weights_of(self.folder)}
        if not (self.folder / ADAPTER_WEIGHTS).is_file():
            raise Damaged(f"{ADAPTER_WEIGHTS} is missing")
        stored = weights_in([self.folder / ADAPTER_WEIGHTS], None).items()
        return {"parameters": {adapters.name_in_model(key, self.lora): one for key, one in stored}}

    def _precision(self) -> str:
        if self.zero:
            config = self.zero.config
            return next((n for n in ("bf16", "fp16") if config.get(n, {}).get("enabled")), "fp32")
        largest = max(self.model()["parameters"].values(), key=lambda one: one.numel)
        return _PRECISIONS.get(largest.dtype, "fp32")

    def complete(self, model: dict[str, Any], moments: Any, position: dict[str, Any]) -> None:
        """Take the state that depends on the run's model and data."""
        self._tree["models"][MODEL] |= model
        self._tree["optimizers"][optimizer_of(MODEL)] = {"state": moments}
        self._tree["state"]["feed"] = position

    def merge_into(self, folder: Path | None) -> None:
        """Add the weights of the adapter's base model, which is in `folder` if it has moved."""
        assert self.lora is not None
        self._base = base = folder or adapters.base_folder(self.lora)
        if not (base / "config.json").is_file():
            raise UserError(f"{base} is not a folder with a model\nCheck --base_model.")
        if "quantization_config" in json.loads((base / "config.json").read_bytes()):
            raise UserError(f"{base} is quantised\nName the original with --base_model.")
        model, meta = self._tree["models"][MODEL], meta_model({}, base)
        try:
            weights = _weights_of(base)
        except Damaged as damage:
            raise UserError(f"{base} is not a whole model: {damage}\nCheck --base_model.") from None
        weights = as_loaded(meta, weights) if meta else weights
        model["parameters"] = weights | model["parameters"]
        first_names: dict[Any, str] = {}
        for name, one in meta.named_parameters(remove_duplicate=False) if meta else ():
            if (first := first_names.setdefault(one, name)) != name and name not in weights:
                model.setdefault("aliases", {})[name] = first
        say(f"The adapter is merged into the weights of {base}, as its files have them.")

    def verify(self, share: int = 0, shares: int = 1) -> None:
        """Do nothing, since the Trainer writes no checksums."""

    @property
    def has_source_model(self) -> bool:
        """Return whether the weights have their names in memory, which an export must convert."""
        return bool(self.zero or self._base) and "config.json" in dict(self.assets())

    @property
    def lacks_source(self) -> bool:
        return True

    def assets(self) -> Iterator[tuple[str, bytes]]:
        def is_in(name: str, patterns: tuple[str, ...]) -> bool:
            return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)

        folders = filter(None, (self._base, self.folder))
        files = {file.name: file for folder in folders for file in folder.iterdir()}
        for name, file in sorted(files.items()):
            if file.is_file() and is_in(name, _ASSETS) and not is_in(name, _NOT_ASSETS):
                yield name, file.read_bytes()


def _weights_of(folder: Path) -> dict[str, LazyTensor]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        index, names = folder / f"{name}.index.json", [name]
        if index.is_file():
            names = sorted(set(json.loads(index.read_bytes())["weight_map"].values()))
        elif not (folder / name).is_file():
            continue
        absent = (one for one in names if not (folder / one).is_file())
        if missing := first_unsafe_path(names) or next(absent, None):
            raise Damaged(f"{missing} is missing")
        if name.endswith(".bin"):
            return {k: Pieced.of(v) for one in names for k, v in load_pickle(folder / one).items()}
        return weights_in([folder / one for one in names], None)
    raise Damaged("it has neither model.safetensors nor DeepSpeed's global_step folder")
