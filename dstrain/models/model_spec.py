"""Which model a task needs of a source: its class and config, settled before any weight is read."""

import copy
import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
import transformers

from dstrain.config.options import RunConfig, options_in
from dstrain.config.planning.facts import ModelShape
from dstrain.core.errors import UserError
from dstrain.data.classes import Classes
from dstrain.models.adapters import LoraTargets
from dstrain.models.source import ModelSource
from dstrain.models.tasks.task_spec import TaskSpec, task_named


@dataclass(frozen=True)
class ModelSpec:
    source: ModelSource
    options: RunConfig  # with the task settled
    classes: Classes | None = None
    token_ids: frozenset[int] = frozenset()  # in the data; LoRA trains their untrained rows
    lora_targets: LoraTargets | None = None  # of the checkpoint that the run goes on from

    @property
    def task(self) -> TaskSpec:
        return task_named(str(self.options.task))

    def check(self) -> None:
        source, options = self.source, self.options
        self.auto_class  # noqa: B018 - raises if the model cannot do the task
        if source.adapter:
            source.adapter.check_agrees(options)
            if source.adapter.is_classifier != (self.task.peft_task_type == "SEQ_CLS"):
                raise UserError(
                    f"the adapter in {source.name} was not made for {options.task}\n"
                    "Merge it with `dstrain export --merge` or peft, and name that model."
                )
        elif not options.use_peft:
            for name in filter(options.is_changed, options_in("LoRA")):
                raise UserError(f"--{name} is for LoRA\nPass --use_peft, or leave it out.")
        self.task.check_model(self, is_trained=False)
        if options.eval_samples:
            source.room_to_generate(options)

    @functools.cached_property
    def auto_class(self) -> Any:
        config, task = self.source.config, self.task
        for name in task.model_classes(config):
            auto = getattr(transformers, f"AutoModelFor{name}")
            if type(config) in auto._model_mapping or auto.__name__ in getattr(
                config, "auto_map", {}
            ):
                return auto
        raise UserError(
            f"{self.source.name} is a {config.model_type} model, not {task.model_kind}, as "
            f"{task.name} needs\nName another model, or set --task."
        )

    @property
    def replaces_head(self) -> bool:
        own = self.source.classes
        return bool(own and self.classes and own != self.classes)

    @property
    def replaces_base_head(self) -> bool:
        own = replace(self.source, adapter=None).classes
        return bool(own and self.classes and own != self.classes)

    def config(self) -> Any:
        config = copy.deepcopy(self.source.config)
        text = config.get_text_config()
        if self.source.from_scratch:
            text.vocab_size = self.source.vocabulary_size(self.options)
        if self.classes:
            config.update(self.classes.as_config())
            # A decoder classifies by its last token that is not padding.
            text.pad_token_id = config.pad_token_id = self._pad_token_id(text)
        return config

    def meta_model(self) -> Any:
        """The model without storage."""
        with torch.device("meta"):
            return self.auto_class.from_config(
                self.config(), dtype=torch.float32, trust_remote_code=self.source.trust_remote_code
            )

    def shape(self) -> ModelShape:
        return ModelShape.from_config(self.source.config.to_dict()) or ModelShape.from_parameters(
            parameter.shape for parameter in self.meta_model().parameters()
        )

    def _pad_token_id(self, text_config: Any) -> int:
        tokenizer = self.source.tokenizer
        own = getattr(text_config, "pad_token_id", None)
        is_trained_with_own = self.source.is_encoder or self.source.classes
        candidates = (
            own if is_trained_with_own else None,
            tokenizer.pad_token_id,
            tokenizer.eos_token_id,
        )
        pad = next((token for token in candidates if token is not None), None)
        if pad is None:
            raise UserError(
                f"the tokenizer of {self.source.name} has neither a padding nor a stop token\n"
                "Give it one, and name it with --tokenizer_name_or_path."
            )
        return int(pad)
