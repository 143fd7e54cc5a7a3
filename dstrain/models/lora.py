"""Putting a LoRA adapter into a model, and describing it so that an export needs no model."""

import copy
import json
import warnings
from collections.abc import Collection
from typing import Any

import peft
import torch
from peft.tuners import lora
from torch import nn
from transformers.pytorch_utils import Conv1D

from dstrain.checkpoint.adapter import plain_name
from dstrain.config.options import RunConfig
from dstrain.errors import UserError, first_line, suggest
from dstrain.models.adapters import KEY_PREFIX, Adapter
from dstrain.models.source import ModelSource

_TASK_TYPES = {"classification": "SEQ_CLS", "seq2seq": "SEQ_2_SEQ_LM"}
_HEADS = ("classifier", "score")  # which peft trains in full of its own accord
_ADAPTER = "default"


def add_adapter(model: Any, source: ModelSource, options: RunConfig, new: Collection[str]) -> Any:
    """Change `model` in place. `new` names weights that its files lack, which must be saved."""
    torch.manual_seed(options.seed)
    try:
        # Quiet, because it warns of tied weights and transposed layers, which the export handles.
        with warnings.catch_warnings(action="ignore"):
            # Not upcast to fp32, because ZeRO-3 needs every parameter in one dtype.
            if source.adapter:
                wrapped = peft.PeftModel.from_pretrained(
                    model, source.adapter.folder, is_trainable=True, autocast_adapter_dtype=False
                )
                _check_all_loaded(wrapped, source.adapter, source)
                return wrapped
            config = _config(model, options, new)
            return peft.get_peft_model(model, config, autocast_adapter_dtype=False)
    except (ValueError, TypeError, RuntimeError) as error:
        fix = "Check that it was made for" if source.adapter else "Mend the LoRA options for"
        detail = first_line(error).removesuffix(":")
        raise UserError(f"peft refuses the adapter: {detail}\n{fix} {source.base}.") from None


def adapter_config(wrapped: Any, source: ModelSource) -> bytes:
    config = copy.copy(wrapped.peft_config[_ADAPTER])
    config.base_model_name_or_path, config.revision = source.location, source.commit
    config.inference_mode = True
    return json.dumps(config.to_dict(), indent=2, default=sorted).encode()


def describe_adapter(wrapped: Any, carried: Collection[str] = ()) -> dict[str, Any]:
    """Each weight's key in peft's file, and how the layers are merged."""
    names = [name for name, _ in wrapped.named_parameters(remove_duplicate=False)]
    marks = {name: torch.tensor([number]) for number, name in enumerate(names)}
    saved = peft.get_peft_model_state_dict(wrapped, marks, save_embedding_layers=False)
    layers = wrapped.get_base_model().named_modules()
    return {
        "keys": {KEY_PREFIX + name: name for name in carried}
        | {
            key: plain_name(names[int(mark)].removeprefix(KEY_PREFIX))
            for key, mark in saved.items()
        },
        "layers": {
            name: _merge_rule(layer) for name, layer in layers if isinstance(layer, lora.LoraLayer)
        },
    }


def _check_all_loaded(wrapped: Any, adapter: Adapter, source: ModelSource) -> None:
    """peft only warns of a weight that has no place, and would leave the model as it was."""
    places = describe_adapter(wrapped)["keys"]
    if strays := [key for key in adapter.keys - places.keys() if ".lora_" in key]:
        raise UserError(
            f"{source.base} has no place for {min(strays)} of the adapter\n"
            "Merge the adapter into its model with peft, and name that."
        )


def _merge_rule(layer: Any) -> dict[str, Any] | None:
    is_plain = not (layer.lora_bias[_ADAPTER] or (layer.lora_variant and not _is_dora(layer)))
    if type(layer) not in (lora.Linear, lora.Embedding) or not is_plain:
        return None
    is_transposed = isinstance(layer.get_base_layer(), Conv1D | nn.Embedding)
    return {"scale": layer.scaling[_ADAPTER], "transposed": is_transposed}


def _is_dora(layer: Any) -> bool:
    return _ADAPTER in layer.lora_magnitude_vector


def _config(model: Any, options: RunConfig, new: Collection[str]) -> Any:
    task_type = _TASK_TYPES.get(str(options.task), "CAUSAL_LM")
    heads = [name for name, _ in model.named_modules() if name.endswith(_HEADS)]
    heads = heads if task_type == "SEQ_CLS" else []
    saved = _named(model, options.lora_modules_to_save, "--lora_modules_to_save")
    saved += sorted({name.rpartition(".")[0] for name in new})
    saved = [name for name in dict.fromkeys(saved) if not _is_within(name, heads)]
    if options.lora_target_modules in ((), ("all-linear",)):
        targets = [
            name
            for name, module in model.named_modules()
            if isinstance(module, nn.Linear | Conv1D)
            and module is not model.get_output_embeddings()
        ]
    else:
        targets = _named(model, options.lora_target_modules, "--lora_target_modules")
    targets = [
        name
        for name in targets
        if not _is_within(name, heads + saved)
        if all(parameter.requires_grad for parameter in model.get_submodule(name).parameters())
    ]
    if not targets:
        raise UserError("no module is left for LoRA to adapt\nMend --lora_target_modules.")
    return peft.LoraConfig(
        task_type=task_type,
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        target_modules=targets,
        modules_to_save=saved or None,
        use_rslora=options.use_rslora,
        use_dora=options.use_dora,
    )


def _named(model: Any, endings: Collection[str], flag: str) -> list[str]:
    """peft would pass over a misspelt name if any other matched."""
    names = [
        name for name, module in model.named_modules() if any(True for _ in module.parameters())
    ]
    found = []
    for ending in endings:
        if not (matches := [name for name in names if f".{name}".endswith(f".{ending}")]):
            leaves = {name.rpartition(".")[2] for name in names}
            known = sorted(leaf for leaf in leaves if leaf and not leaf.isdigit())
            raise UserError(f"{flag}: the model has no module {ending}; {suggest(ending, known)}")
        found += matches
    return found


def _is_within(name: str, modules: Collection[str]) -> bool:
    return any(f"{name}.".startswith(f"{module}.") for module in modules)
