"""A saved LoRA adapter, before it is loaded."""

import functools
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import transformers
from safetensors import safe_open
from transformers.utils import cached_file

from dstrain.checkpoint.adapter import ADAPTED_CONFIG, ADAPTER_CONFIG, ADAPTER_WEIGHTS
from dstrain.config.options import RunConfig, options_where
from dstrain.data.classes import Classes
from dstrain.errors import UserError

KEY_PREFIX = "base_model.model."
_OTHER_FILES = (
    *(ADAPTED_CONFIG, "tokenizer_config.json", "tokenizer.json", "tokenizer.model"),
    *("special_tokens_map.json", "chat_template.jinja"),
)
_KEYS = {
    "lora_r": "r",
    "lora_target_modules": "target_modules",
    "lora_modules_to_save": "modules_to_save",
}


@dataclass(frozen=True)
class LoraTargets:
    """What a LoRA adapter trains, by full names. The fields are arguments of peft's LoraConfig."""

    target_modules: list[str]
    target_parameters: list[str] = field(default_factory=list)
    rank_pattern: dict[str, int] = field(default_factory=dict)
    alpha_pattern: dict[str, int] = field(default_factory=dict)
    trainable_token_indices: dict[str, list[int]] | None = None


@dataclass(frozen=True)
class Adapter:
    folder: Path
    config: dict[str, Any]

    @classmethod
    def find(cls, name: str, revision: str | None) -> "Adapter | None":
        """The adapter, if the name is one's."""

        def fetch(file: str) -> Any:
            return cached_file(
                name, file, revision=revision, _raise_exceptions_for_missing_entries=False
            )

        file = transformers.utils.find_adapter_config_file(name, revision=revision)
        if not file:
            return None
        adapter = cls(Path(file).parent, json.loads(Path(file).read_bytes()))
        if adapter.config.get("peft_type") != "LORA" or not fetch(ADAPTER_WEIGHTS):
            raise UserError(
                f"{name} is not a LoRA adapter with an {ADAPTER_WEIGHTS}\n"
                "Merge it into its model with peft, and name that."
            )
        if not adapter.base or (
            Path(adapter.base).is_absolute() and not Path(adapter.base).exists()
        ):
            raise UserError(
                f"{name} is an adapter for {adapter.base or 'no model'}, which does not exist\n"
                f"Mend base_model_name_or_path in its {ADAPTER_CONFIG}."
            )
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

    def classes(self) -> Classes:
        if (self.folder / ADAPTED_CONFIG).exists():
            config = transformers.PreTrainedConfig.from_json_file(self.folder / ADAPTED_CONFIG)
            return Classes.of_model(config)
        count = min(self._rows_of("classifier.", "score."), default=2)
        return Classes.of_model(transformers.PreTrainedConfig(num_labels=count))

    def vocabulary_size(self) -> int:
        """The rows of the embedding that it brings, if it brings one."""
        return max(
            self._rows_of("embed_tokens.", "word_embeddings.", "wte.", "shared.", "embed_in."),
            default=0,
        )

    def holds(self, name: str) -> bool:
        """Whether it brings its own value for this weight of the model."""
        module, _, leaf = name.rpartition(".")
        spellings = {f"{KEY_PREFIX}{name}", f"{KEY_PREFIX}{module}.base_layer.{leaf}"}
        return not spellings.isdisjoint(self.keys)

    @functools.cached_property
    def keys(self) -> set[str]:
        with safe_open(self.weights, "pt") as file:
            return set(file.keys())

    def check_agrees(self, options: RunConfig) -> None:
        """Its own settings hold, so an option may only repeat them."""
        problems = []
        for option in set(options_where("group", "LoRA")) - {"use_peft"}:
            own, asked = self.config.get(_KEYS.get(option, option)), getattr(options, option)
            if isinstance(asked, tuple):
                own, asked = (
                    sorted({name.rpartition(".")[2] for name in names or ()})
                    for names in (own, asked)
                )
            if options.is_given(option) and asked not in (own, ["all-linear"]) and (own or asked):
                problems.append(f"--{option} is {asked}, but the adapter has {own}")
        if options.is_given("use_peft") and not options.use_peft:
            problems.append("--use_peft is false; to train in full, first `dstrain export --merge`")
        if problems:
            heading = f"the options disagree with the adapter in {options.model_name_or_path}"
            raise UserError.listing(heading, sorted(problems), "Leave them out.")

    def _rows_of(self, *modules: str) -> list[int]:
        with safe_open(self.weights, "pt") as file:
            keys = [key for key in self.keys if any(map(key.__contains__, modules))]
            return [file.get_slice(key).get_shape()[0] for key in keys if "lora_" not in key]
