"""Model converters: the ordered steps that prepare a freshly loaded model for training.

The loader applies them to the real model, and the memory tracer to a copy on the meta device.
Fused kernels and packed attention come later, in `ForwardPath.install`, because the probe has to
try them on the engine and may take them out again.
"""

import contextlib
import fnmatch
import json
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.dynamic_module_utils import custom_object_save

from dstrain.checkpoint.adapter import ADAPTER_CONFIG, plain_name
from dstrain.config.quantisation import QUANTISATION_CONFIG
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice
from dstrain.core.tensors import LEAF_MODULE, Gather, autocast_dtype
from dstrain.models.dropout import disable_dropout
from dstrain.models.mixers import mixers_of
from dstrain.models.model_spec import ModelSpec
from dstrain.models.quantised import weight as quantised
from dstrain.models.tokenizer import GREW
from dstrain.models.vision.attention import TOWER_ATTENTION
from dstrain.models.vision.tower import trained_for_images


@dataclass
class Conversion:
    """What the converters are told, and what they record for checkpoints and the export."""

    spec: ModelSpec
    gather: Gather = contextlib.nullcontext  # It unshards a parameter under ZeRO-3.
    is_meta: bool = False
    new: set[str] = field(default_factory=set)  # The weights that differ from the model's files.
    assets: dict[str, bytes] = field(default_factory=dict)  # The export's files besides weights.
    adapter: dict[str, Any] | None = None
    base: dict[str, Any] | None = None  # Where a streamed model's weights came from.


def resize_embeddings(model: Any, conversion: Conversion) -> Any:
    """Give added tokens rows of their own, which start at the mean of the old rows."""
    source, options = conversion.spec.source, conversion.spec.options
    rows = source.vocabulary_size(options)
    if rows > model.config.get_text_config().vocab_size:
        torch.manual_seed(options.seed)
        model.resize_token_embeddings(rows, mean_resizing=not conversion.is_meta)
    elif not getattr(source.tokenizer, GREW, False):
        return model
    layers = filter(None, (model.get_input_embeddings(), model.get_output_embeddings()))
    grown = {parameter for module in layers for parameter in module.parameters()}
    named = model.named_parameters(remove_duplicate=False)
    conversion.new |= {name for name, parameter in named if parameter in grown}
    return model


def untie_head(model: Any, conversion: Conversion) -> Any:
    """Restore a head that transformers tied under ZeRO-3, or because the vocabulary grew."""
    head = None if conversion.is_meta else model.get_output_embeddings()
    is_tied = head is not None and head.weight is model.get_input_embeddings().weight
    if head and is_tied and (own := conversion.spec.source.untied_head()) is not None:
        added = own.mean(0).expand(model.config.vocab_size - len(own), -1)
        head.weight = nn.Parameter(torch.cat([own, added]).to(head.weight))
    return model


def record_assets(model: Any, conversion: Conversion) -> Any:
    """Save the config and the tokenizer for the export, before training changes the config."""
    if conversion.is_meta:
        return model
    tokenizer = conversion.spec.source.tokenizer
    if conversion.spec.classes and tokenizer.pad_token is None:
        tokenizer.pad_token_id = model.config.pad_token_id
    with tempfile.TemporaryDirectory() as folder:
        model.config.architectures = [type(model).__name__]
        model.config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        if model.can_generate():
            # save_pretrained would refuse settings that published models do have.
            model.generation_config.to_json_file(Path(folder, "generation_config.json"))
        if model.is_remote_code():
            custom_object_save(model, folder)
        for file in filter(Path.is_file, Path(folder).rglob("*")):
            conversion.assets[file.relative_to(folder).as_posix()] = file.read_bytes()
    return model


def freeze_all_but_text(model: Any, conversion: Conversion) -> Any:
    """Freeze vision and audio towers, but for what is trained on images.

    DDP would wait for the gradients of a part that no example runs, and ZeRO would decay it.
    """
    if model.config.get_text_config() is model.config or model.config.is_encoder_decoder:
        return model
    heads = (model.get_output_embeddings(), getattr(model, "score", None))
    parts = filter(None, (model.get_decoder(), *heads))
    used = {parameter for part in parts for parameter in part.parameters()}
    for parameter in set(model.parameters()) - used - trained_for_images(model, conversion.spec):
        parameter.requires_grad_(False)
    return model


def speed_up_tower(model: Any, conversion: Conversion) -> Any:
    is_wanted = conversion.spec.reads_images and conversion.spec.options.fused_kernels
    if is_wanted and model.config.vision_config._attn_implementation == "sdpa":
        model.set_attn_implementation({"vision_config": TOWER_ATTENTION})
    return model


def keep_ranks_in_step(model: Any, _: Conversion) -> Any:
    """Stop ranks from asking for different weights, which would hang their collectives."""
    for mixer in mixers_of(model):  # Ranks call a mixer's submodules different numbers of times.
        setattr(mixer, LEAF_MODULE, True)
    if dropping := [module for module in model.modules() if getattr(module, "layerdrop", 0)]:
        notice("LayerDrop is turned off: ranks that skipped different layers would hang")
        for module in dropping:
            module.layerdrop = 0.0
    return model


def autocast_experts(model: Any, _: Conversion) -> Any:
    """Make fused experts obey autocast, which has no rule for torch's grouped matrix product."""
    for module in model.modules():
        if hasattr(module, "has_gate") and hasattr(module, "down_proj"):
            module.register_forward_pre_hook(_shadow_with_casts, with_kwargs=True)
            module.register_forward_hook(_drop_casts, always_call=True)
    return model


def _shadow_with_casts(experts: nn.Module, arguments: Any, keywords: Any) -> None:
    if dtype := autocast_dtype(next(iter((*arguments, *keywords.values())))):
        named = experts.named_parameters(recurse=False)
        vars(experts).update({name: weight.to(dtype) for name, weight in named if weight.ndim == 3})


def _drop_casts(experts: nn.Module, *_: Any) -> None:
    for name, _weight in experts.named_parameters(recurse=False):
        vars(experts).pop(name, None)


def turn_off_dropout(model: Any, conversion: Conversion) -> Any:
    if conversion.spec.options.disable_dropout:
        disable_dropout(model)
    return model


def add_lora(model: Any, conversion: Conversion) -> Any:
    spec, saved = conversion.spec, conversion.spec.source.adapter
    if not (spec.options.use_peft or saved):
        return model
    from dstrain.models import lora  # peft is slow to import.

    names = dict(model.named_parameters(remove_duplicate=False))
    wrapped = lora.add_adapter(model, spec, conversion.new, conversion.gather)
    if not conversion.is_meta:
        conversion.assets[ADAPTER_CONFIG] = lora.adapter_config(wrapped, spec.source)
        # peft stores resized embeddings even where it does not train them.
        carried = {name for name in names if saved and saved.holds(name)}
        conversion.adapter = lora.describe_adapter(wrapped, carried)
        rewritten = lora.adapted_weights(wrapped) if saved and saved.rewrites_base else set()
        conversion.new |= carried | rewritten
    # --disable_dropout also applies to a saved adapter, but a new one keeps its --lora_dropout.
    return freeze_all_but_text(turn_off_dropout(model, conversion) if saved else model, conversion)


def freeze_as_asked(model: Any, conversion: Conversion) -> Any:
    freeze(model, conversion.spec.options.freeze)
    return model


def unregister_quantised(model: Any, conversion: Conversion) -> Any:
    """Leave the engines only the packed bytes of quantised weights, and record their format."""
    if scheme := conversion.spec.source.quantisation:
        quantised.unregister(model)
        conversion.assets[QUANTISATION_CONFIG] = json.dumps(scheme.as_config(), indent=2).encode()
    return model


CONVERTERS: list[Callable[[Any, Conversion], Any]] = [
    resize_embeddings,
    untie_head,
    record_assets,
    freeze_all_but_text,
    speed_up_tower,
    keep_ranks_in_step,
    autocast_experts,
    turn_off_dropout,
    add_lora,
    freeze_as_asked,
    unregister_quantised,
]


def convert(model: Any, conversion: Conversion) -> Any:
    for converter in CONVERTERS:
        model = converter(model, conversion)
    return model


def freeze(model: nn.Module, patterns: Sequence[str]) -> None:
    """Freeze each parameter whose full name, or that of a parent module, matches a pattern."""
    named = model.named_parameters(remove_duplicate=False)
    parameters = {plain_name(name): parameter for name, parameter in named}
    for pattern in patterns:
        names = fnmatch.filter(parameters, pattern) + fnmatch.filter(parameters, f"{pattern}.*")
        if not names:
            raise UserError(
                f"--freeze {pattern} matches no parameter\n"
                f"Names look like {next(iter(parameters))}; * stands for any text."
            )
        for name in names:
            parameters[name].requires_grad_(False)
    if not any(parameter.requires_grad for parameter in parameters.values()):
        raise UserError("--freeze leaves nothing to train\nNarrow the patterns.")
