"""The model class and config that a task needs of a source, settled before any weight is read."""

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

_IMAGE_SIZES = ("image_size", "patch_size")


@dataclass(frozen=True)
class ModelSpec:
    source: ModelSource
    options: RunConfig  # Its task has been inferred by now.
    classes: Classes | None = None
    token_ids: frozenset[int] = frozenset()  # LoRA trains the untrained ones of the data's tokens.
    lora_targets: LoraTargets | None = None  # They come from the checkpoint that the run resumes.
    reads_images: bool = False  # Some of its examples have images, if only those for evaluation.
    trains_on_images: bool = False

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
        if source.quantisation and source.adapter and source.adapter.rewrites_base:
            raise UserError(
                f"the adapter in {source.name} changes its base's weights as it loads "
                f"({source.adapter.config['init_lora_weights']}), so they cannot be quantised\n"
                "Merge it into the unquantised model, and name that."
            )
        self.task.check_model(self, is_trained=False)
        if options.eval_samples or options.eval_metrics:
            source.generation_limits(options)

    def check_trainable(self) -> None:
        source, options = self.source, self.options
        self.task.check_trainable(self)
        if not source.quantisation or options.use_peft or source.adapter:
            return
        flag = "--load_in_8bit" if options.load_in_8bit else "--load_in_4bit"
        cause, other = f"{flag} quantises the model", f"leave {flag} out"
        if source.is_prequantised:
            cause, other = f"{source.name} is quantised", "name the model that it was made from"
        raise UserError(
            f"{cause}, and quantised weights cannot be trained themselves\n"
            f"Pass --use_peft to train a LoRA adapter on them, or {other}."
        )

    def beside(self, other: "ModelSpec") -> "ModelSpec":
        """Return this model, ready for the examples that were made for the other."""
        if not other.reads_images:
            return self

        def tower(spec: ModelSpec) -> list[Any]:
            vision = getattr(config := spec.source.config, "vision_config", None)
            return [config.model_type, *(getattr(vision, key, 0) for key in _IMAGE_SIZES)]

        if tower(self) != tower(other):
            raise UserError(
                f"{self.source.name} does not take images as {other.source.name} does\n"
                "Name a model of the same family."
            )
        source = replace(self.source, processor=other.source.processor)
        return replace(self, source=source, reads_images=True)

    @functools.cached_property
    def auto_class(self) -> Any:
        config, task = self.source.config, self.task
        for name in task.model_classes(config):
            auto = getattr(transformers, f"AutoModelFor{name}")
            remote_classes = getattr(config, "auto_map", {})
            if type(config) in auto._model_mapping or auto.__name__ in remote_classes:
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

    def meta_model(self, dtype: torch.dtype = torch.float32) -> Any:
        """Return the model on the meta device, where it takes no memory."""
        with torch.device("meta"):
            return self.auto_class.from_config(
                self.config(), dtype=dtype, trust_remote_code=self.source.trust_remote_code
            )

    def shape(self) -> ModelShape:
        shape = ModelShape.from_config(self.source.config.to_dict())
        return shape or ModelShape.from_parameters(p.shape for p in self.meta_model().parameters())

    def _pad_token_id(self, text_config: Any) -> int:
        if (tokenizer := self.source.tokenizer) is None:  # The model is only planned, not run.
            return 0
        candidates = [tokenizer.pad_token_id, tokenizer.eos_token_id]
        if self.source.is_encoder or self.source.classes:  # It was trained with its own.
            candidates.insert(0, getattr(text_config, "pad_token_id", None))
        pad = next((token for token in candidates if token is not None), None)
        if pad is None:
            raise UserError(
                f"the tokenizer of {self.source.name} has neither a padding nor a stop token\n"
                "Give it one, and name it with --tokenizer_name_or_path."
            )
        return int(pad)
