"""Cut a model to as many layers as the plain reference has memory and time for."""

import contextlib
import copy
import math
import re
import shutil
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from safetensors.torch import load_file, save_file

from dstrain.checkpoint.adapter import ADAPTER_WEIGHTS
from dstrain.config.planning.facts import Machine
from dstrain.core.distributed.hardware import core_count
from dstrain.core.errors import UserError, first_line
from dstrain.models.adapters import Adapter
from dstrain.models.model_spec import ModelSpec

_FEWEST_LAYERS = 2
_DEPTHS = ("num_hidden_layers", "num_decoder_layers", "decoder_layers")
# For each weight: the run's copy, the reference's and one in transit. For one that is trained,
# also the optimizer's state, a checkpoint's copy of that, and three gradients.
_BYTES_IF_FROZEN, _BYTES_IF_TRAINED = 14, 36
_VECTORS_PER_LAYER, _COPIES_OF_LOGITS = 30, 4
_SHARE_OF_MEMORY = 0.8
# The run takes four steps and the reference two, at about 6 operations a weight and a token.
_OPERATIONS_PER_WEIGHT_AND_TOKEN = 36
_OPERATIONS_ON_A_CORE = 6e12  # This is a few minutes' work.
_COST_OF_EMULATION = 10  # Half precision is this much slower on a CPU without instructions for it.


def layers_that_fit(
    spec: ModelSpec, machine: Machine, precision: str, lengths: Sequence[int]
) -> int:
    """Return how many layers to keep, given the `lengths` of a step's examples."""
    options, shape = spec.options, spec.shape()
    weights: Counter[int] = Counter()
    for name, parameter in spec.meta_model().named_parameters():
        weights[_layer_of(name)] += parameter.numel()
    each = _BYTES_IF_FROZEN if options.use_peft or spec.source.adapter else _BYTES_IF_TRAINED
    budget = _SHARE_OF_MEMORY * min(options.memory_limit or math.inf, machine.memory_per_rank)
    logits = _COPIES_OF_LOGITS * spec.source.vocabulary_size(options) * (not spec.classes)

    is_emulated = precision != "fp32" and not machine.native_bf16
    affordable = _OPERATIONS_ON_A_CORE * core_count() / (_COST_OF_EMULATION if is_emulated else 1)

    def fits(layers: int) -> bool:
        count = sum(size for layer, size in weights.items() if layer < layers)
        activations = 4 * max(lengths) * (_VECTORS_PER_LAYER * shape.hidden_size * layers + logits)
        work = _OPERATIONS_PER_WEIGHT_AND_TOKEN * count * sum(lengths)
        is_quick = machine.device != "cpu" or work <= affordable
        return is_quick and count * each + activations <= budget

    return next(filter(fits, range(depth_of(spec), _FEWEST_LAYERS, -1)), _FEWEST_LAYERS)


def depth_of(spec: ModelSpec) -> int:
    return max(getattr(_stack(spec.source.config), name, None) or 1 for name in _DEPTHS)


def with_first_layers(spec: ModelSpec, layers: int, scratch: Path) -> ModelSpec:
    source, depth = spec.source, depth_of(spec)
    config = copy.deepcopy(source.config)
    stack = _stack(config)
    for name, value in list(vars(stack).items()):
        if isinstance(value, list) and len(value) == depth and "layer" in name:
            setattr(stack, name, value[:layers])
    for name in _DEPTHS:
        with contextlib.suppress(AttributeError):  # Some configs derive it from such a list.
            if (getattr(stack, name, None) or 0) > layers:
                setattr(stack, name, layers)
    adapter = source.adapter and _first_layers_of(source.adapter, layers, scratch)
    cut = replace(spec, source=replace(source, config=config, adapter=adapter))
    try:
        cut.meta_model()
    except Exception as error:  # A model's constructor may raise anything.
        raise UserError(
            f"{source.name} cannot be cut to {layers} layers: {first_line(error)}\n"
            f"Give --layers another number, up to {depth}."
        ) from None
    return cut


def _stack(config: Any) -> Any:
    is_one_config = config.is_encoder_decoder and not config.sub_configs
    return config if is_one_config else config.get_text_config(decoder=True)


def _first_layers_of(adapter: Adapter, layers: int, folder: Path) -> Adapter:
    folder.mkdir(parents=True, exist_ok=True)
    for file in adapter.folder.glob("*config.json"):
        shutil.copyfile(file, folder / file.name)
    weights = load_file(adapter.weights)
    kept = {key: tensor for key, tensor in weights.items() if _layer_of(key) < layers}
    save_file(kept, folder / ADAPTER_WEIGHTS)
    return replace(adapter, folder=folder)


def _layer_of(name: str) -> int:
    """Return the index of a weight's layer, or -1 for a weight outside the layers."""
    found = re.search(r"\.(\d+)\.", name)
    return int(found[1]) if found else -1
