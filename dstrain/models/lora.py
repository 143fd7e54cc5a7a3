"""Putting a LoRA adapter into a model, and describing it so that an export needs no model."""

import copy
import json
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import peft
import torch
from peft.tuners import lora
from peft.utils.other import TrainableTokensWrapper
from peft.utils.transformers_weight_conversion import (
    convert_peft_adapter_state_dict_for_transformers,
)
from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from dstrain.checkpoint.adapter import plain_name
from dstrain.core.errors import UserError, first_line
from dstrain.core.logs.messages import notice
from dstrain.models import token_rows
from dstrain.models.adapters import KEY_PREFIX, Adapter, LoraTargets
from dstrain.models.fresh import Gather
from dstrain.models.lora_targets import choose_targets, fused_experts, is_within, modules_named
from dstrain.models.model_spec import ModelSpec
from dstrain.models.source import ModelSource

_HEADS = ("classifier", "score")  # which peft trains in full of its own accord
_ADAPTER = "default"
# Every other named initialisation, such as PiSSA, subtracts the adapter from the base weight.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal")


def add_adapter(model: Any, spec: ModelSpec, new: Collection[str], gather: Gather) -> Any:
    """Change `model` in place. `new` names weights that its files lack, which must be saved."""
    source = spec.source
    torch.manual_seed(spec.options.seed)
    # Not upcast to fp32, because ZeRO-3 needs every parameter in one dtype.
    with _refusals_explained(source), token_rows.reading_gathered_rows():
        adapter = source.adapter
        config = _saved_config(adapter, model) if adapter else _config(model, spec, new)
        named = model.named_parameters(remove_duplicate=False)
        overwritten = [weight for name, weight in named if adapter and adapter.holds(name)]
        with _gathered(_ends(model) if config.trainable_token_indices else (), gather):
            wrapped = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
        if adapter:  # a step of its own, since DoRA gathers weights as it is made
            with _gathered(overwritten, gather):
                wrapped.load_adapter(
                    adapter.folder, _ADAPTER, is_trainable=True, autocast_adapter_dtype=False
                )
            _check_all_loaded(wrapped, adapter, source)
    if garbled := _garbled_key(wrapped):
        fact = f"this version of peft renames {garbled} as it loads an adapter, and so loses it"
        if adapter:
            raise UserError(f"{fact}\nName the model that `dstrain export --merge` makes of it.")
        notice(f"{fact}. Serve the model that `dstrain export --merge` makes, not the adapter.")
    token_rows.replace_only_the_rows(model)
    return wrapped


def adapter_config(wrapped: Any, source: ModelSource) -> bytes:
    config = copy.copy(wrapped.peft_config[_ADAPTER])
    config.base_model_name_or_path, config.revision = source.location, source.commit
    config.inference_mode = True
    if fused_experts(model := wrapped.get_base_model()):
        # peft shortens a long list to names like up_proj, which on loading take in the experts.
        config.target_modules = [
            name for name, layer in _layers(model) if not isinstance(layer, lora.ParamWrapper)
        ]
    return json.dumps(config.to_dict(), indent=2, default=sorted).encode()


def describe_adapter(wrapped: Any, carried: Collection[str] = ()) -> dict[str, Any]:
    """Each weight's key in peft's file, and how the layers and the token rows are merged."""
    model = wrapped.get_base_model()
    names = list(wrapped.state_dict(keep_vars=True))
    marks = {name: torch.tensor([number]) for number, name in enumerate(names)}
    saved = peft.get_peft_model_state_dict(wrapped, marks, save_embedding_layers=False)
    wrapped_names = {plain_name(name.removeprefix(KEY_PREFIX)): name for name in names}
    description = {
        "keys": {_carried_key(name, wrapped_names[name]): name for name in carried}
        | {
            key: plain_name(names[int(mark)].removeprefix(KEY_PREFIX))
            for key, mark in saved.items()
        },
        "layers": {name: _merge_rule(name, layer) for name, layer in _layers(model)},
        "tokens": {
            name: list(module.token_adapter.token_indices[_ADAPTER])
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, TrainableTokensWrapper)
        },
    }
    return {key: part for key, part in description.items() if part or key == "layers"}


def rewritten_weights(wrapped: Any) -> set[str]:
    """Return the frozen weights that the adapter's initialisation has changed."""
    if wrapped.peft_config[_ADAPTER].init_lora_weights in _INITS_THAT_KEEP_THE_BASE:
        return set()
    return {_weight_name(name, layer) for name, layer in _layers(wrapped.get_base_model())}


def _saved_config(adapter: Adapter, model: Any) -> Any:
    config = peft.LoraConfig.from_pretrained(str(adapter.folder))
    config.inference_mode = False
    if model.device.type == "meta":  # PiSSA and its kin read the weights' values
        config.init_lora_weights = True
    return config


def _config(model: Any, spec: ModelSpec, new: Collection[str]) -> Any:
    options = spec.options
    task_type = spec.task.peft_task_type
    modules = dict(model.named_modules())
    heads = [name for name in modules if name.endswith(_HEADS) and task_type == "SEQ_CLS"]
    saved = modules_named(model, options.lora_modules_to_save, "--lora_modules_to_save")
    saved += sorted({name.rpartition(".")[0] for name in new})
    saved = [name for name in dict.fromkeys(saved) if not is_within(name, heads)]
    targets = spec.lora_targets
    if not (targets and _fits(targets, modules)):
        targets = choose_targets(model, options, heads + saved)
        rows = token_rows.choose_rows(model, spec, saved + targets.target_modules)
        targets = replace(targets, trainable_token_indices=rows)
    return peft.LoraConfig(
        task_type=task_type,
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        modules_to_save=saved or None,
        use_rslora=options.use_rslora,
        use_dora=options.use_dora,
        **asdict(targets) | {"target_parameters": targets.target_parameters or None},
    )


def _fits(targets: LoraTargets, modules: Collection[str]) -> bool:
    """If not, the checkpoint is of another model, and is refused later in those words."""
    return all(name in modules for name in targets.target_modules)


@contextmanager
def _refusals_explained(source: ModelSource) -> Iterator[None]:
    try:
        # Quiet, because it warns of tied weights and transposed layers, which the export handles.
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ValueError, TypeError, RuntimeError, KeyError) as error:
        fix = "Check that it was made for" if source.adapter else "Fix the LoRA options for"
        detail = first_line(error).removesuffix(":")
        raise UserError(f"peft refuses the adapter: {detail}\n{fix} {source.base}.") from None


def _ends(model: Any) -> list[nn.Parameter]:
    ends = (model.get_input_embeddings(), model.get_output_embeddings())
    return [module.weight for module in ends if module is not None]


@contextmanager
def _gathered(weights: Iterable[nn.Parameter], gather: Gather) -> Iterator[None]:
    """Under ZeRO-3, gather the base weights that peft is about to read rows of or to overwrite."""
    with ExitStack() as stack:
        for weight in dict.fromkeys(weights):
            stack.enter_context(gather(weight))
        yield


def _check_all_loaded(wrapped: Any, adapter: Adapter, source: ModelSource) -> None:
    """peft only warns of a weight that has no place, and would leave the model as it was."""
    places = describe_adapter(wrapped)["keys"]
    strays = {key for key in adapter.keys - places.keys() if ".lora_" in key}
    if strays:  # peft renames and fuses the weights of an adapter made with an older transformers
        converted = convert_peft_adapter_state_dict_for_transformers(
            wrapped, wrapped.peft_config[_ADAPTER], load_file(adapter.weights)
        )
        strays = {key for key in converted.keys() - places.keys() if ".lora_" in key}
    if strays:
        raise UserError(
            f"{source.base} has no place for {min(strays)} of the adapter\n"
            "Merge the adapter into its model with peft, and name that."
        )


def _garbled_key(wrapped: Any) -> str | None:
    """peft applies transformers' renaming of published weights to keys that are right already."""
    keys = {key for key in describe_adapter(wrapped)["keys"] if ".lora_" in key}
    converted = convert_peft_adapter_state_dict_for_transformers(
        wrapped, wrapped.peft_config[_ADAPTER], {key: torch.zeros(1, 1) for key in keys}
    )
    return min(keys - converted.keys(), default=None)


def _carried_key(name: str, wrapped_name: str) -> str:
    """peft loads a base weight by its name inside the wrappers, but a saved module's by its own."""
    return KEY_PREFIX + name if ".original_module." in wrapped_name else wrapped_name


def _layers(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, one) for name, one in model.named_modules() if isinstance(one, lora.LoraLayer)]


def _weight_name(name: str, layer: Any) -> str:
    return plain_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}")


def _merge_rule(name: str, layer: Any) -> dict[str, Any] | None:
    """None stands for a kind of layer that the export cannot merge."""
    rule = {"scale": layer.scaling[_ADAPTER]}
    if type(layer) is lora.ParamWrapper:
        is_stack = layer.num_experts > 1
        is_transposed = is_stack and not layer._did_swap_in_out_features
        return rule | {"transposed": is_transposed, "weight": _weight_name(name, layer)}
    is_known = not layer.lora_variant or _ADAPTER in layer.lora_magnitude_vector  # or DoRA
    if type(layer) not in (lora.Linear, lora.Embedding) or not is_known:
        return None
    return rule | {"transposed": isinstance(layer.get_base_layer(), Conv1D | nn.Embedding)}
