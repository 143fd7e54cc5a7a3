"""Reading and checking a saved LoRA adapter, without loading its weights."""

import functools
import json
import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from transformers.utils import cached_file

from dstrain.checkpoint.adapter import (
    ADAPTED_CONFIG,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    KEY_PREFIX,
    plain_name,
)
from dstrain.checkpoint.reader import Checkpoint
from dstrain.config.options import RunConfig, options_in
from dstrain.config.quantisation import QUANTISATION_CONFIG
from dstrain.core.errors import UserError
from dstrain.data.classes import Classes
from dstrain.models.hub import check_absent

PEFTS_DEFAULT = "peft-default"  # As a target, it means what peft adapts when none is named.
_OTHER_FILES = (
    *(ADAPTED_CONFIG, "tokenizer_config.json", "tokenizer.json", "tokenizer.model"),
    *("special_tokens_map.json", "chat_template.jinja", QUANTISATION_CONFIG),
)
# Every other named initialisation, such as PiSSA, subtracts the adapter from the base weight.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")
_UNTRAINABLE = {
    "alora_invocation_tokens": "which dstrain cannot apply\nUse peft itself for this adapter.",
    "layer_replication": "which changes the model's layers\n"
    "Merge it into its model with peft, and name that.",
}
_KEYS = {
    "lora_r": "r",
    "lora_target_modules": "target_modules",
    "lora_target_parameters": "target_parameters",
    "lora_modules_to_save": "modules_to_save",
}
# Before transformers fused the experts, these layers made up each of the weights.
_FUSED_FROM = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


def whole_patterns(words: Sequence[str]) -> list[str]:
    """Rejoin regular expressions such as `a{1,2}`, which the option parser split at commas."""
    patterns: list[str] = []
    for word in words:
        last = re.sub(r"\\.", "", patterns[-1]) if patterns else ""
        if sum(map(last.count, "([{")) > sum(map(last.count, ")]}")):
            patterns[-1] += f",{word}"
        else:
            patterns.append(word)
    return patterns


def is_plain_name(word: str) -> bool:
    return re.fullmatch(r"[\w.-]+", word) is not None


def matches(word: str, name: str) -> bool:
    """Match as peft does: a plain word against the name's suffix, a regex against all of it."""
    if is_plain_name(word):
        return f".{name}".endswith(f".{word}")
    return re.fullmatch(word, name) is not None


@dataclass(frozen=True)
class LoraTargets:
    """The full names of what a LoRA adapter trains. The fields are arguments of `LoraConfig`."""

    target_modules: list[str]
    target_parameters: list[str] = field(default_factory=list)
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, int] = field(default_factory=dict)
    trainable_token_indices: dict[str, list[int]] | None = None

    @classmethod
    def of_checkpoint(cls, checkpoint: Checkpoint) -> "LoraTargets":
        """Return the targets that the run began with; another version might choose others."""
        config = json.loads(dict(checkpoint.assets())[ADAPTER_CONFIG])
        parameters = config.get("target_parameters") or []
        # peft shortens the config's target_modules, so they can match more than was adapted.
        layers = {plain_name(name) for name in checkpoint.model()["adapter"]["layers"]}
        modules = sorted(layers - {name.rpartition(".")[0] for name in parameters})
        patterns = config.get("rank_pattern") or {}, config.get("alpha_pattern") or {}
        return cls(modules, parameters, *patterns, config.get("trainable_token_indices"))


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]

    @classmethod
    def find(cls, name: str, revision: str | None) -> "Adapter | None":
        """Return the adapter at this path or hub id, or None if it is not an adapter."""
        fetch = functools.partial(
            cached_file, name, revision=revision, _raise_exceptions_for_missing_entries=False
        )
        file = transformers.utils.find_adapter_config_file(name, revision=revision)
        if not file:
            return None
        adapter = cls(Path(file).parent, json.loads(Path(file).read_bytes()))
        if not Path(name).exists() and not fetch(ADAPTER_WEIGHTS):
            check_absent(name, adapter.folder.name, [ADAPTER_WEIGHTS], "weights")
        if adapter.config.get("peft_type") != "LORA" or not fetch(ADAPTER_WEIGHTS):
            raise UserError(
                f"{name} is not a LoRA adapter with an {ADAPTER_WEIGHTS}\n"
                "Merge it into its model with peft, and name that."
            )
        base = adapter.base
        if not base or (Path(base).is_absolute() and not Path(base).exists()):
            raise UserError(
                f"{name} is an adapter for {base or 'no model'}, which does not exist\n"
                f"Fix base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
        for key, why in _UNTRAINABLE.items():
            if adapter.config.get(key):
                raise UserError(f"the adapter in {name} has {key}, {why}")
        for other in _OTHER_FILES:
            fetch(other)
        return adapter

    @property
    def base(self) -> str:
        return str(self.config.get("base_model_name_or_path") or "")

    @property
    def revision(self) -> str | None:
        return self.config.get("revision")

    @property
    def weights(self) -> Path:
        return self.folder / ADAPTER_WEIGHTS

    @property
    def is_classifier(self) -> bool:
        return self.config.get("task_type") == "SEQ_CLS"

    @property
    def rewrites_base(self) -> bool:
        return self.config.get("init_lora_weights", True) not in _INITS_THAT_KEEP_THE_BASE

    def classes(self) -> Classes:
        if (self.folder / ADAPTED_CONFIG).exists():
            config = transformers.PreTrainedConfig.from_json_file(self.folder / ADAPTED_CONFIG)
            return Classes.of_model(config)
        count = min(self._rows_of("classifier.", "score."), default=2)
        return Classes.of_model(transformers.PreTrainedConfig(num_labels=count))

    def vocabulary_size(self) -> int:
        """Return the number of rows of the embedding saved in the adapter, or 0 if it has none."""
        embeddings = ("embed_tokens.", "word_embeddings.", "wte.", "shared.", "embed_in.")
        return max(self._rows_of(*embeddings), default=0)

    def holds(self, name: str) -> bool:
        """Return whether the adapter stores its own value for this weight of the base model."""
        return KEY_PREFIX + name in self._plain_keys

    @functools.cached_property
    def keys(self) -> set[str]:
        with safe_open(self.weights, "pt") as file:
            return set(file.keys())

    def check_agrees(self, options: RunConfig, name: object = None) -> None:
        """Refuse LoRA options that differ from the adapter's own settings, which always apply."""
        problems = []
        for option in set(options_in("LoRA")) - {"use_peft"}:
            own, asked = self.config.get(_KEYS.get(option, option)), getattr(options, option)
            if not options.is_given(option) or not (own or asked):
                continue
            if isinstance(asked, tuple):
                asked = whole_patterns(asked)
                agrees = asked in ([own], ["all-linear"], [PEFTS_DEFAULT]) or self._is_named_by(
                    asked, option
                )
                own = own if isinstance(own, str) else sorted(_leaves(own or ()))
            else:
                agrees = asked == own
            if not agrees:
                problems.append(f"--{option} is {asked}, but the adapter has {own}")
        if options.is_given("use_peft") and not options.use_peft:
            problems.append("--use_peft is false; to train in full, first `dstrain export --merge`")
        if problems:
            heading = (
                f"the options disagree with the adapter in {name or options.model_name_or_path}"
            )
            raise UserError.listing(heading, sorted(problems), "Leave them out.")

    @functools.cached_property
    def _plain_keys(self) -> set[str]:
        return set(map(plain_name, self.keys))

    def _is_named_by(self, words: Sequence[str], option: str) -> bool:
        """Return whether the words select the adapter's targets, as in the run that made it."""
        own = self.config.get(_KEYS[option]) or ()
        if option != "lora_target_modules":
            return _leaves(words) == _leaves(own) or _covers(words, own)
        layers = {key.removeprefix(KEY_PREFIX).partition(".lora_")[0] for key in self.keys}
        patterns = [own] if isinstance(own, str) else own
        layers = {name for name in layers if any(matches(one, name) for one in patterns)}
        fused = _leaves(self.config.get("target_parameters") or ())
        known = _leaves(layers) | fused | {n for one in fused for n in _FUSED_FROM.get(one, ())}
        unknown = _leaves(filter(is_plain_name, words)) - known
        return _leaves(words) == _leaves(own) or (_covers(words, layers) and not unknown)

    def _rows_of(self, *modules: str) -> list[int]:
        with safe_open(self.weights, "pt") as file:
            keys = [key for key in self.keys if any(map(key.__contains__, modules))]
            return [file.get_slice(key).get_shape()[0] for key in keys if "lora_" not in key]


def _leaves(names: Iterable[str]) -> set[str]:
    return {name.rpartition(".")[2] for name in names}


def _covers(words: Sequence[str], names: Collection[str]) -> bool:
    return bool(names) and all(any(matches(word, name) for word in words) for name in names)
