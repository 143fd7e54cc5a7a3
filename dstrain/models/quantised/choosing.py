"""Choosing the weights to quantise: those that transformers would, and fused experts too."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.base import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from dstrain.checkpoint.base.packing import Packing
from dstrain.models.model_spec import ModelSpec


def choose_packings(model: Any, spec: ModelSpec) -> dict[str, Packing]:
    """Return the layout of each weight to quantise, by name. `model` has no adapter yet."""
    source = spec.source
    if not source.quantisation:
        return {}
    from dstrain.models.lora_targets import fused_experts  # peft is slow to import.

    skipped = _skipped_modules(model, (source.stored_as or {}).get("llm_int8_skip_modules"))
    names = [
        f"{name}.weight"
        for name, module in model.named_modules()
        if type(module) is nn.Linear or isinstance(module, Conv1D)
    ]
    names += [] if source.is_prequantised else fused_experts(model)
    names = [name for name in names if should_convert_module(name.rpartition(".")[0], skipped)]
    return {
        name: Packing(source.quantisation, stored_shape(model, name))
        for name in frozen_among(names, model, spec)
    }


def _skipped_modules(model: Any, asked: list[str] | None) -> list[str]:
    skipped = HfQuantizer.get_modules_to_not_convert(model, asked, model._keep_in_fp32_modules)
    if asked is not None:
        return skipped
    # transformers takes the last parameter for the head, and looks before the head is tied.
    untied, tied = (list(model.named_parameters(remove_duplicate=r))[-1][0] for r in (False, True))
    return [name for name in skipped if tied == untied or name != tied.removesuffix(".weight")]


def frozen_among(names: list[str], model: Any, spec: ModelSpec) -> list[str]:
    """Leave out the weights that an adapter trains in full, or has its own values for."""
    from dstrain.models.lora import trained_in_full
    from dstrain.models.lora_targets import is_within

    heads, saved = trained_in_full(model, spec)
    in_full, adapter = heads + saved, spec.source.adapter
    return [
        name
        for name in names
        if not (is_within(name, in_full) or (adapter and adapter.holds(name)))
    ]


def is_transposed(model: Any, name: str) -> bool:
    """Return whether the weight is [in, out], as GPT-2's are. It is quantised as [out, in]."""
    return isinstance(model.get_submodule(name.rpartition(".")[0]), Conv1D)


def stored_shape(model: Any, name: str) -> tuple[int, ...]:
    shape = tuple(model.get_parameter(name).shape)
    return shape[::-1] if is_transposed(model, name) else shape
