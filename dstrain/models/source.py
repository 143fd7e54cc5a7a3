"""A model on the hub or on disk, before its weights are loaded."""

import functools
import json
import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file
from transformers.utils import cached_file

from dstrain.checkpoint.adapter import ADAPTED_CONFIG
from dstrain.config.options import RunConfig, options_in
from dstrain.config.quantisation import BITSANDBYTES, Quantisation
from dstrain.core.errors import UserError
from dstrain.core.extras import bitsandbytes
from dstrain.core.files import fingerprint, first_unsafe_path, sampled_checksum
from dstrain.data.classes import Classes
from dstrain.data.images.processor import Processor
from dstrain.models.adapters import Adapter
from dstrain.models.hub import check_absent, explained
from dstrain.models.quantised.settling import quantisation_of, take_quantization_config
from dstrain.models.rope import scaling_factor_of_limit, with_rope_of, with_scaled_rope
from dstrain.models.tokenizer import adapt_tokenizer

DEFAULT_MAX_LENGTH = 4096
_DEFAULT_NEW_TOKENS = 256
_EMBEDDING_AND_HEAD = {"shared.weight", "lm_head.weight"}
_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


@dataclass(frozen=True)
class ModelSource:
    name: str
    base: str  # It differs from `name` only where that is an adapter.
    commit: str | None  # The base model's resolved revision, or None for a local folder.
    trust_remote_code: bool
    from_scratch: bool
    config_file: Path
    config: Any
    published_config: Any  # It stays as the source has it when `config` is replaced.
    tokenizer: Any  # It is None for a plan that is made without data.
    adapter: Adapter | None
    stored_as: dict[str, Any] | None  # The quantization_config that describes its files, if any.
    quantisation: Quantisation | None  # How its weights are held once they are loaded.
    processor: Processor | None = None  # A model that takes images has one.

    @classmethod
    def open(cls, options: RunConfig, only_config: bool = False) -> "ModelSource":
        """Read the config and the tokenizer, downloading them if need be."""
        name = base = str(options.model_name_or_path)
        revision, trusted = options.model_revision, options.trust_remote_code
        _check_name(name, revision, may_be_config=options.from_scratch or only_config)
        with explained(name):
            adapter = (
                None
                if options.from_scratch or Path(name).is_file()
                else Adapter.find(name, revision)
            )
        if adapter:
            base, revision = adapter.base, adapter.revision
        with explained(base):
            is_config = Path(base).is_file()
            file = base if is_config else cached_file(base, "config.json", revision=revision)
            if file is None:
                raise UserError(f"{base} has no config.json\nName a model in transformers' format.")
            # The hub's cache keeps each commit's files in a folder named after it.
            commit = None if Path(base).exists() else Path(file).parent.name
            config = transformers.AutoConfig.from_pretrained(
                base, revision=commit, trust_remote_code=trusted
            )
        stored_as = take_quantization_config(config, base, is_read=not options.from_scratch)
        quantised = stored_as, quantisation_of(options, stored_as, adapter, base)
        published = config
        if adapter and (adapter.folder / ADAPTED_CONFIG).exists():
            config = with_rope_of(
                config, json.loads((adapter.folder / ADAPTED_CONFIG).read_bytes())
            )
        if options.rope_scaling:
            config = with_scaled_rope(config, options.rope_scaling, base)
        origin = (name, base, commit, trusted, options.from_scratch)
        source = cls(*origin, Path(file), config, published, None, adapter, *quantised)
        if only_config:
            return source
        tokenizer = source._open_tokenizer(options)
        return replace(source, tokenizer=tokenizer, processor=source._open_processor(options))

    @property
    def location(self) -> str:
        """Return the base model's hub id or absolute path."""
        return self.base if self.commit else str(Path(self.base).resolve())

    @property
    def is_prequantised(self) -> bool:
        """Return whether bitsandbytes has quantised its files, which then load as they are."""
        return bool(self.stored_as and self.stored_as["quant_method"] == BITSANDBYTES)

    @property
    def is_streamed(self) -> bool:
        """Return whether its weights are quantised or dequantised, and so load one at a time."""
        return bool(self.stored_as or self.quantisation)

    @property
    def is_encoder(self) -> bool:
        is_masked = type(self.config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
        is_decoder = getattr(self.config, "is_decoder", False) or self.config.is_encoder_decoder
        return is_masked and not is_decoder

    @property
    def classes(self) -> Classes | None:
        """Return the classes of its head, or None if it is not a classifier."""
        if self.adapter and self.adapter.is_classifier:
            return self.adapter.classes()
        is_classifier = "ForSequenceClassification" in "".join(self.config.architectures or ())
        return Classes.of_model(self.config) if is_classifier else None

    @functools.cached_property
    def positions(self) -> int | None:
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
        if not limit or limit < 0:
            return None
        limit *= scaling_factor_of_limit(self.config.get_text_config())
        return int(limit) - _unusable_positions(self.config) if self.is_encoder else int(limit)

    def untied_head(self) -> torch.Tensor | None:
        """Return the head's weight if the files show it untied despite the config, as Flan-T5's."""
        if self.from_scratch or not self.config.is_encoder_decoder:
            return None
        found: dict[str, torch.Tensor] = {}
        with explained(self.base):
            files = self.weight_files()
        for path in files:
            is_safe = path.suffix == ".safetensors"
            mapped = load_file(path) if is_safe else torch.load(path, "cpu", weights_only=True)
            found |= {key: mapped[key] for key in _EMBEDDING_AND_HEAD & mapped.keys()}
        is_untied = len(found) == 2 and not torch.equal(*found.values())
        return found["lm_head.weight"] if is_untied else None

    def vocabulary_size(self, options: RunConfig) -> int:
        """Return the number of embedding rows, including the tokens that the options add."""
        rows = int(self.config.get_text_config().vocab_size)
        if self.adapter:
            rows = max(rows, self.adapter.vocabulary_size())
        if self.tokenizer is None:
            return rows + len(options.added_tokens)
        adds_tokens = options.added_tokens or options.special_tokens or options.chat_template_path
        return max(rows, len(self.tokenizer)) if adds_tokens or self.from_scratch else rows

    def max_length(self, asked: int | None) -> int:
        if not (limit := self.positions):
            has_usual = self.config.is_encoder_decoder and not asked
            usual = self.tokenizer.model_max_length if has_usual else None
            return asked or min(usual or DEFAULT_MAX_LENGTH, DEFAULT_MAX_LENGTH)
        if asked and asked > limit:
            has_rope = bool(getattr(self.config.get_text_config(), "rope_parameters", None))
            raise UserError(
                f"--max_length is {asked}, but {self.name} has {limit} positions\n"
                f"Give {limit} or less{', or pass --rope_scaling' * has_rope}."
            )
        return asked or min(limit, DEFAULT_MAX_LENGTH)

    def generation_limits(self, options: RunConfig) -> tuple[int, int]:
        """Return the token budgets of a prompt and of a reply."""
        prompt, limit = self.max_length(options.max_length), self.positions
        reply = options.max_new_tokens or min(_DEFAULT_NEW_TOKENS, (limit or 2**31) // 2)
        if limit and reply >= limit:
            raise UserError(
                f"--max_new_tokens is {reply}, but {self.name} has {limit} positions\nGive fewer."
            )
        shares_positions = limit and not self.config.is_encoder_decoder
        return min(prompt, limit - reply) if limit and shares_positions else prompt, reply

    def fetch_weights(self) -> list[Path]:
        """Return the weight files, after downloading them if need be and checking their headers."""
        if self.quantisation:
            bitsandbytes()  # Its absence is better reported before the download than after.
        with explained(self.base):
            files = [] if self.from_scratch else self.weight_files()
        files += [self.adapter.weights] if self.adapter else []
        for file in files:
            if file.suffix == ".safetensors":
                try:
                    safe_open(file, "pt")
                except SafetensorError as error:
                    raise UserError(f"{file} is damaged: {error}\nFetch it again.") from None
        return files

    def fingerprint(self, weight_files: list[Path]) -> str:
        """Return a hash of the config and of samples of the weights, wherever they are stored."""
        samples = [sampled_checksum(file, samples=256) for file in weight_files]
        return fingerprint([json.loads(self.config_file.read_bytes()), samples])

    def _open_tokenizer(self, options: RunConfig) -> Any:
        name, where = self.base, {"revision": self.commit, "config": self.config}
        if options.tokenizer_name_or_path:
            name, where = options.tokenizer_name_or_path, {}
        elif self.adapter and (self.adapter.folder / "tokenizer_config.json").exists():
            name = str(self.adapter.folder)
        elif Path(name).is_file():
            name = str(Path(name).parent)
        missing = UserError(
            f"{name} has no tokenizer files\n"
            "Save its tokenizer into the same folder, or name one with --tokenizer_name_or_path."
        )
        patterns = ("tokenizer*", "vocab*", "*.model", "*.tiktoken", "tekken.json")
        if Path(name).is_dir() and not any(any(Path(name).glob(one)) for one in patterns):
            raise missing
        try:
            with explained(name):
                tokenizer = transformers.AutoTokenizer.from_pretrained(
                    name, trust_remote_code=self.trust_remote_code, **where
                )
            if len(tokenizer) <= len(tokenizer.all_special_tokens):
                raise missing
        except UserError:
            if self.commit and name == self.base:
                check_absent(name, self.commit, ["tokenizer.json"], "tokenizer")
            raise
        adapt_tokenizer(tokenizer, options)
        return tokenizer

    def _open_processor(self, options: RunConfig) -> Processor | None:
        has_tower = getattr(self.config, "vision_config", None) is not None
        if not has_tower or getattr(self.config, "image_token_id", None) is None:
            for name in filter(options.is_changed, options_in("Images")):
                raise UserError(f"{self.name} takes no images\nLeave --{name} out.")
            return None
        folder, revision = self.base if self.commit else self.config_file.parent, self.commit
        if self.adapter and any(self.adapter.folder.glob("*processor_config.json")):
            folder, revision = self.adapter.folder, None
        where = str(folder), revision, self.trust_remote_code
        return Processor(*where, self.config, options.image_max_pixels)

    def weight_files(self) -> list[Path]:
        """Return the files of the base model's weights, downloading them if need be."""
        fetch = functools.partial(cached_file, self.base, revision=self.commit)
        find = functools.partial(fetch, _raise_exceptions_for_missing_entries=False)
        for name in _WEIGHT_FILES:
            if single := find(name):
                return [Path(single)]
            if index := find(f"{name}.index.json"):
                shards = set(json.loads(Path(index).read_text())["weight_map"].values())
                if shard := first_unsafe_path(shards):
                    problem = f"{index} names {shard}, which leads out of its folder"
                    raise UserError(f"{problem}\nFix it.")
                return [Path(fetch(shard)) for shard in sorted(shards)]
        if self.commit:
            names = [*_WEIGHT_FILES, f"{_WEIGHT_FILES[0]}.index.json"]
            check_absent(self.base, self.commit, names, "weights")
        raise UserError(
            f"{self.base} has no weights\n"
            f"Name a model that has {_WEIGHT_FILES[0]}, or pass --from_scratch."
        )


def _unusable_positions(config: Any) -> int:
    """Return the position offset of models like RoBERTa, which count from the padding id + 1."""
    if type(config) not in transformers.MODEL_MAPPING:
        return 0
    with torch.device("meta"):
        embeddings = getattr(transformers.AutoModel.from_config(config), "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1


def _check_name(name: str, revision: str | None, may_be_config: bool) -> None:
    path = Path(name)
    if path.exists() and revision:
        raise UserError(f"--model_revision is for the hub, but {name} is on disk\nLeave it out.")
    if (path / "manifest.json").exists():
        raise UserError(
            f"{name} is a checkpoint, not a model\n"
            "Pass it as --load_weights_from, or make a model of it with `dstrain export`."
        )
    if path.is_file() and not may_be_config:
        raise UserError(
            f"{name} is a file, not a model's folder\n"
            "Name the folder, or pass --from_scratch to train from a config."
        )
    if not path.exists() and not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise UserError(f"the model folder {name} does not exist\nCheck --model_name_or_path.")
