"""Finding out along which axes a model can be split, from its layers on the meta device."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn

from dstrain.config.planning.parallelism import Splitting
from dstrain.core.errors import Unsupported
from dstrain.core.tensors import full_shape
from dstrain.models.layers import decoder_layers
from dstrain.models.mixers import mixers_of
from dstrain.models.model_spec import ModelSpec
from dstrain.models.paths import ForwardPath

# The styles of transformers' tensor-parallel plans that AutoTP can follow, in its words.
_STYLES = {"colwise": "column", "rowwise": "row", "replicated_with_grad_allreduce": "summed"}
_BLOCKS = ({"q_proj", "k_proj", "v_proj", "o_proj"}, {"gate_proj", "up_proj", "down_proj"})
# AutoEP has presets for these families, and each is tested against the oracle.
EXPERT_FAMILIES = (
    "mixtral",
    "qwen2_moe",
    "qwen3_moe",
    "qwen3_5_moe_text",
    "deepseek_v2",
    "deepseek_v3",
)


def splitting_of(model: Any, spec: ModelSpec, path: ForwardPath | None) -> Splitting:
    """Describe a model that has its adapter. `path` is the fastest that it could install."""
    config, refusals, facts = model.config.get_text_config(), {}, dict[str, Any]()
    for axis, examine in (("sequence", _sequence), ("tensor", _tensor), ("expert", _expert)):
        try:
            if (
                not decoder_layers(model)
                or spec.source.is_encoder
                or model.config.is_encoder_decoder
            ):
                raise Unsupported("it is not a causal language model")
            facts |= examine(model, spec, path)
        except Unsupported as reason:
            refusals[axis] = str(reason)
    # Gemma 4's layers differ in their heads, and the fewest decide how far it can be split.
    layers = config.per_layer_config if getattr(config, "is_heterogeneous", False) else [config]
    heads = min(getattr(layer, "num_attention_heads", None) or 1 for layer in layers)
    kv_heads = min(getattr(layer, "num_key_value_heads", None) or heads for layer in layers)
    return Splitting(refusals, heads, kv_heads, **facts)


def _sequence(model: Any, spec: ModelSpec, path: ForwardPath | None) -> dict[str, Any]:
    if not spec.options.packing:
        raise Unsupported("--packing is false, and it is the packed row that is split")
    if spec.reads_images:
        raise Unsupported("the rows have images, whose tokens cannot be split over ranks")
    if mixers_of(model):
        raise Unsupported("its recurrent or convolutional layers need a whole example on one rank")
    if not (path and path.packed):
        raise Unsupported("its examples cannot be packed, and it is the packed row that is split")
    return {}


def _tensor(model: Any, spec: ModelSpec, _: ForwardPath | None) -> dict[str, Any]:
    if spec.options.use_peft or spec.source.adapter or spec.source.quantisation:
        raise Unsupported("DeepSpeed's AutoTP cannot split a layer that has a LoRA adapter")
    plan = getattr(model.config.get_text_config(), "base_model_tp_plan", None) or {}
    styles = {re.sub(r"^layers\.\*\.", "", name): _STYLES.get(one) for name, one in plan.items()}
    layers, chosen, count = decoder_layers(model), {}, 0
    for layer in layers:
        blocks = dict(_tensor_blocks(layer))
        if not any(hasattr(block, "q_proj") for block in blocks.values()):
            raise Unsupported("not every layer has attention with separate q, k and v projections")
        for prefix, block in blocks.items():
            for name, weight in block.named_parameters(prefix):
                module = name.rpartition(".")[0]
                style, is_linear = (
                    styles.get(module),
                    type(layer.get_submodule(module)) is nn.Linear,
                )
                if style is None or is_linear == (style == "summed"):
                    raise Unsupported(f"transformers' plan does not split its {name} by heads")
                chosen[module] = style
                count += full_shape(weight).numel() * is_linear
    stack = next(n for n, one in model.named_modules() if one is layers[0]).rpartition(".")[0]
    rules = {rf".*{re.escape(stack)}\.\d+\.{re.escape(n)}\.": style for n, style in chosen.items()}
    return {"tensor_rules": rules, "tensor_weights": count}


def _tensor_blocks(layer: nn.Module) -> Iterator[tuple[str, nn.Module]]:
    """Yield a layer's attention, and its MLP if that is dense."""
    for name, block in layer.named_children():
        if any(names <= dict(block.named_children()).keys() for names in _BLOCKS):
            yield name, block


def _expert(model: Any, spec: ModelSpec, _: ForwardPath | None) -> dict[str, Any]:
    blocks = {name: one for name, one in model.named_modules() if hasattr(one, "experts")}
    if not blocks:
        raise Unsupported("it is not a mixture of experts")
    if model.config.model_type not in EXPERT_FAMILIES:
        raise Unsupported(f"DeepSpeed's AutoEP knows only {', '.join(EXPERT_FAMILIES)}")
    if spec.source.quantisation:
        raise Unsupported("DeepSpeed's AutoEP cannot split quantised experts")
    parts = [part for block in blocks.values() for part in (block.experts, block.gate)]
    if any(hasattr(part, "base_layer") or hasattr(part, "original_module") for part in parts):
        raise Unsupported("DeepSpeed's AutoEP would drop the adapter on its experts or routers")
    weights = [weight for block in blocks.values() for weight in block.experts.parameters()]
    first = next(iter(blocks))
    return {
        "experts": len(weights[0]),
        "experts_per_token": model.config.num_experts_per_tok,
        "expert_blocks": ".*" + re.sub(r"\d+", r"\\d+", re.escape(first)),
        "expert_weights": sum(weight.numel() for weight in weights),
        "trained_expert_weights": sum(one.numel() for one in weights if one.requires_grad),
        "largest_dense": max(one.numel() for one in set(model.parameters()) - set(weights)),
    }
