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
from peft.utils import transformers_weight_conversion as conversion
from peft.utils.other import TrainableTokensWrapper
from safetensors.torch import load_file
from torch import nn
from transformers.pytorch_utils import Conv1D

from dstrain.checkpoint.adapter import KEY_PREFIX, plain_name
from dstrain.core.errors import UserError, first_line
from dstrain.core.logs.messages import notice
from dstrain.core.tensors import Gather
from dstrain.models import token_rows
from dstrain.models.adapters import Adapter
from dstrain.models.lora_targets import choose_targets, fused_experts, is_within, modules_named
from dstrain.models.model_spec import ModelSpec
from dstrain.models.source import ModelSource
from dstrain.models.vision.tower import projector_modules

_HEADS = ("classifier", "score")  # peft always trains these in full.
_ADAPTER = "default"


def add_adapter(model: Any, spec: ModelSpec, new: Collection[str], gather: Gather) -> Any:
    """Add LoRA in place, and return peft's wrapper. The `new` weights are trained and saved too."""
    source = spec.source
    torch.manual_seed(spec.options.seed)
    # The adapter is not upcast to fp32, because ZeRO-3 needs every parameter in one dtype.
    with _refusals_explained(source), token_rows.reading_gathered_rows():
        adapter = source.adapter
        config = _saved_config(adapter, model) if adapter else _config(model, spec, new)
        named = model.named_parameters(remove_duplicate=False)
        overwritten = [weight for name, weight in named if adapter and adapter.holds(name)]
        read = []
        if config.trainable_token_indices:
            layers = (model.get_input_embeddings(), model.get_output_embeddings())
            read = [layer.weight for layer in layers if layer is not None]
        with _gathered(read, gather):
            wrapped = peft.get_peft_model(model, config, autocast_adapter_dtype=False)
        if adapter:  # This is a separate step, since DoRA gathers weights while it is created.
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
        # peft shortens a long list to names like up_proj, which on loading match the experts too.
        config.target_modules = [
            name for name, layer in _layers(model) if not isinstance(layer, lora.ParamWrapper)
        ]
    return json.dumps(config.to_dict(), indent=2, default=sorted).encode()


def describe_adapter(wrapped: Any, carried: Collection[str] = ()) -> dict[str, Any]:
    """Return each weight's key in peft's file, and how to merge the layers and token rows."""
    model = wrapped.get_base_model()
    names = list(wrapped.state_dict(keep_vars=True))
    marks = {name: torch.tensor([number]) for number, name in enumerate(names)}
    saved = peft.get_peft_model_state_dict(wrapped, marks, save_embedding_layers=False)
    wrapped_names = {plain_name(name.removeprefix(KEY_PREFIX)): name for name in names}
    keys = {_carried_key(name, wrapped_names[name]): name for name in carried}
    for key, mark in saved.items():
        keys[key] = plain_name(names[int(mark)].removeprefix(KEY_PREFIX))
    description = {
        "keys": keys,
        "layers": {name: _merge_rule(name, layer) for name, layer in _layers(model)},
        "tokens": {
            name: list(module.token_adapter.token_indices[_ADAPTER])
            for name, module in model.named_modules(remove_duplicate=False)
            if isinstance(module, TrainableTokensWrapper)
        },
    }
    return {key: part for key, part in description.items() if part or key == "layers"}


def adapted_weights(wrapped: Any) -> set[str]:
    return {_weight_name(name, layer) for name, layer in _layers(wrapped.get_base_model())}


def trained_in_full(model: Any, spec: ModelSpec) -> tuple[list[str], list[str]]:
    """Return a classifier's heads, and --lora_modules_to_save's modules with any projector."""
    is_classifier = spec.task.peft_task_type == "SEQ_CLS"
    heads = [name for name, _ in model.named_modules() if name.endswith(_HEADS) and is_classifier]
    saved = modules_named(model, spec.options.lora_modules_to_save, "--lora_modules_to_save")
    if spec.trains_on_images and not (spec.options.freeze_projector or spec.source.adapter):
        saved += projector_modules(model)
    return heads, saved


def _saved_config(adapter: Adapter, model: Any) -> Any:
    config = peft.LoraConfig.from_pretrained(str(adapter.folder))
    config.inference_mode = False
    if model.device.type == "meta":  # Initialisations such as PiSSA read the weights' values.
        config.init_lora_weights = True
    return config


def _config(model: Any, spec: ModelSpec, new: Collection[str]) -> Any:
    options = spec.options
    modules = dict(model.named_modules())
    heads, saved = trained_in_full(model, spec)
    saved += sorted({name.rpartition(".")[0] for name in new})
    saved = [name for name in dict.fromkeys(saved) if not is_within(name, heads)]
    targets = spec.lora_targets
    # Targets that do not fit come from another model's checkpoint, which is refused later.
    if not (targets and all(name in modules for name in targets.target_modules)):
        targets = choose_targets(model, options, heads + saved)
        rows = token_rows.choose_rows(model, spec, saved + targets.target_modules)
        targets = replace(targets, trainable_token_indices=rows)
    return peft.LoraConfig(
        task_type=spec.task.peft_task_type,
        r=options.lora_r,
        lora_alpha=options.lora_alpha,
        lora_dropout=options.lora_dropout,
        modules_to_save=saved or None,
        use_rslora=options.use_rslora,
        use_dora=options.use_dora,
        **asdict(targets) | {"target_parameters": targets.target_parameters or None},
    )


@contextmanager
def _refusals_explained(source: ModelSource) -> Iterator[None]:
    try:
        # peft warns of tied weights and transposed layers, both of which the export handles.
        with warnings.catch_warnings(action="ignore"):
            yield
    except (ValueError, TypeError, RuntimeError, KeyError) as error:
        fix = "Check that it was made for" if source.adapter else "Fix the LoRA options for"
        detail = first_line(error).removesuffix(":")
        raise UserError(f"peft refuses the adapter: {detail}\n{fix} {source.base}.") from None


@contextmanager
def _gathered(weights: Iterable[nn.Parameter], gather: Gather) -> Iterator[None]:
    """Under ZeRO-3, gather the base weights that peft is about to read rows of or to overwrite."""
    with ExitStack() as stack:
        for weight in dict.fromkeys(weights):
            stack.enter_context(gather(weight))
        yield


def _check_all_loaded(wrapped: Any, adapter: Adapter, source: ModelSource) -> None:
    """Refuse adapter weights that match no layer. peft would only warn, and then ignore them."""
    known = describe_adapter(wrapped)["keys"]
    strays = {key for key in adapter.keys - known.keys() if ".lora_" in key}
    if strays:  # peft renames and fuses the weights of an adapter made with an older transformers.
        converted = _converted_keys(wrapped, load_file(adapter.weights))
        strays = {key for key in converted - known.keys() if ".lora_" in key}
    if strays:
        raise UserError(
            f"{source.base} has no place for {min(strays)} of the adapter\n"
            "Merge the adapter into its model with peft, and name that."
        )


def _garbled_key(wrapped: Any) -> str | None:
    """Return a correct key that peft breaks by applying transformers' legacy renaming, if any."""
    keys = {key for key in describe_adapter(wrapped)["keys"] if ".lora_" in key}
    converted = _converted_keys(wrapped, {key: torch.zeros(1, 1) for key in keys})
    return min(keys - converted, default=None)


def _converted_keys(wrapped: Any, state: dict[str, torch.Tensor]) -> set[str]:
    config = wrapped.peft_config[_ADAPTER]
    return set(conversion.convert_peft_adapter_state_dict_for_transformers(wrapped, config, state))


def _carried_key(name: str, wrapped_name: str) -> str:
    # peft loads a base weight by its name inside the wrappers, but a saved module's by its own.
    return KEY_PREFIX + name if ".original_module." in wrapped_name else wrapped_name


def _layers(model: nn.Module) -> list[tuple[str, Any]]:
    return [(name, one) for name, one in model.named_modules() if isinstance(one, lora.LoraLayer)]


def _weight_name(name: str, layer: Any) -> str:
    return plain_name(f"{name}.{getattr(layer, 'parameter_name', 'weight')}")


def _merge_rule(name: str, layer: Any) -> dict[str, Any] | None:
    """Return how the export merges this layer, or None if it cannot."""
    rule = {"scale": layer.scaling[_ADAPTER]}
    if type(layer) is lora.ParamWrapper:
        is_stack = layer.num_experts > 1
        is_transposed = is_stack and not layer._did_swap_in_out_features
        return rule | {"transposed": is_transposed, "weight": _weight_name(name, layer)}
    is_known = not layer.lora_variant or _ADAPTER in layer.lora_magnitude_vector  # LoRA or DoRA
    if type(layer) not in (lora.Linear, lora.Embedding) or not is_known:
        return None
    return rule | {"transposed": isinstance(layer.get_base_layer(), Conv1D | nn.Embedding)}
