"""A model on the hub or on disk, before its weights are loaded."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub import errors as hub_errors
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from dstrain.config.options import RunConfig
from dstrain.errors import UserError, first_line
from dstrain.files import fingerprint, sampled_checksum
from dstrain.models.tokenizer import adapt_tokenizer
from dstrain.planning.facts import ModelShape

DEFAULT_MAX_LENGTH = 4096
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class ModelSource:
    name: str
    commit: str | None  # None for a folder
    trust_remote_code: bool
    config_file: Path
    config: Any
    tokenizer: Any

    @classmethod
    def open(cls, options: RunConfig) -> "ModelSource":
        """Read the config and the tokenizer, downloading them if need be."""
        name = str(options.model_name_or_path)
        _check_name(name, options.model_revision)
        with _explained(name):
            config_file = cached_file(name, "config.json", revision=options.model_revision)
            if config_file is None:
                raise UserError(f"{name} has no config.json\nName a model in transformers' format.")
            # The hub's cache keeps each commit's files in a folder named after it.
            commit = None if Path(name).is_dir() else Path(config_file).parent.name
            where = {"revision": commit, "trust_remote_code": options.trust_remote_code}
            config = transformers.AutoConfig.from_pretrained(name, **where)
            _check_trainable(name, config)
            tokenizer = transformers.AutoTokenizer.from_pretrained(name, **where)
        if len(tokenizer) <= len(tokenizer.all_special_tokens):
            raise UserError(
                f"{name} has no tokenizer files\nSave its tokenizer into the same folder."
            )
        adapt_tokenizer(tokenizer, options)
        return cls(name, commit, options.trust_remote_code, Path(config_file), config, tokenizer)

    def vocabulary_size(self, options: RunConfig) -> int:
        """The rows that the embedding will have, once tokens that the options add are in it."""
        rows = int(self.config.get_text_config().vocab_size)
        adds_tokens = options.added_tokens or options.chat_template_path
        return max(rows, len(self.tokenizer)) if adds_tokens else rows

    def shape(self) -> ModelShape:
        if shape := ModelShape.from_config(self.config.to_dict()):
            return shape
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                self.config, trust_remote_code=self.trust_remote_code
            )
        return ModelShape.from_parameters(parameter.shape for parameter in model.parameters())

    def max_length(self, asked: int | None) -> int:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if not limit or limit < 0:
            return asked or DEFAULT_MAX_LENGTH
        if asked and asked > limit:
            raise UserError(
                f"--max_length is {asked}, but {self.name} has {limit} positions\n"
                f"Give {limit} or less."
            )
        return asked or min(limit, DEFAULT_MAX_LENGTH)

    def fetch_weights(self) -> list[Path]:
        """The weight files, downloaded if need be, and checked to be readable."""
        with _explained(self.name):
            files = self._weight_files()
        for file in files:
            if file.suffix == ".safetensors":
                try:
                    safe_open(file, "pt")
                except SafetensorError as error:
                    raise UserError(f"{file} is damaged: {error}\nFetch it again.") from None
        return files

    def fingerprint(self, weight_files: list[Path]) -> str:
        """Tells this model from another, wherever it is kept, without reading all of it."""
        samples = [sampled_checksum(file, samples=256) for file in weight_files]
        return fingerprint([json.loads(self.config_file.read_bytes()), samples])

    def _weight_files(self) -> list[Path]:
        def fetch(file: str, required: bool = False) -> Any:
            return cached_file(
                self.name,
                file,
                revision=self.commit,
                _raise_exceptions_for_missing_entries=required,
            )

        for name in _WEIGHT_FILES:
            if single := fetch(name):
                return [Path(single)]
            if index := fetch(f"{name}.index.json"):
                shards = set(json.loads(Path(index).read_text())["weight_map"].values())
                return [Path(fetch(shard, required=True)) for shard in sorted(shards)]
        raise UserError(f"{self.name} has no weights\nName a model that has {_WEIGHT_FILES[0]}.")


def is_hub_unreachable(error: BaseException) -> bool:
    offline = (hub_errors.LocalEntryNotFoundError, hub_errors.OfflineModeIsEnabled)
    return any(isinstance(cause, offline) for cause in _causes(error))


def _check_name(name: str, revision: str | None) -> None:
    if Path(name).is_dir():
        if revision:
            raise UserError(
                f"--model_revision is for the hub, but {name} is a folder\nLeave it out."
            )
        if (Path(name) / "manifest.json").exists():
            raise UserError(
                f"{name} is a checkpoint, not a model\n"
                "Pass it as --load_weights_from, or make a model of it with `dstrain export`."
            )
    elif Path(name).exists() or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"the model folder {name} does not exist\nCheck --model_name_or_path.")


def _check_trainable(name: str, config: Any) -> None:
    if getattr(config, "quantization_config", None):
        raise UserError(
            f"{name} is quantised, and quantised weights cannot be trained\n"
            "Use the full-precision model that it was made from."
        )
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING or has_own_code
    if config.is_encoder_decoder or not is_causal:
        raise UserError(
            f"{name} is a {config.model_type} model, not a causal language model\n"
            "Name a decoder-only model."
        )


@contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # transformers raises many kinds for a malformed folder
        raise UserError(_explain(name, error)) from error


def _explain(name: str, error: BaseException) -> str:
    def caused_by(kind: type[BaseException]) -> bool:
        return any(isinstance(cause, kind) for cause in _causes(error))

    if caused_by(hub_errors.GatedRepoError):
        return (
            f"{name} is gated, and this account has no access to it\n"
            f"Ask for access at https://huggingface.co/{name}, then run `hf auth login`."
        )
    if caused_by(hub_errors.RevisionNotFoundError):
        return f"{name} has no such revision\nCheck --model_revision."
    if caused_by(hub_errors.RepositoryNotFoundError):
        return (
            f"{name} is neither a folder nor a model on the hub\n"
            "Check --model_name_or_path; for a private model, run `hf auth login`."
        )
    if is_hub_unreachable(error):
        return (
            f"{name} is not a folder, is not in the cache, and could not be had from the hub\n"
            "Check --model_name_or_path and the connection."
        )
    if "trust_remote_code" in str(error):
        return (
            f"{name} comes with Python code of its own\nIf you trust it, pass --trust_remote_code."
        )
    return f"cannot read the model {name}: {first_line(error)}\nCheck --model_name_or_path."


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    while error:
        yield error
        error = error.__cause__
