"""Counting the FLOPs that training on a batch of examples needs, for MFU.

Only matrix products count. Padding, activation checkpointing and masked scores do not. A shared
prefix counts once, and the last MLP and the head count only at positions that predict a target.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import nn

from dstrain.core.tensors import weight_shape
from dstrain.data.examples import Item, Labelled, Seq2SeqExample
from dstrain.models.layers import last_mlp
from dstrain.models.paths import lay_out

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_EXPERTS_PICKED = ("num_experts_per_tok", "top_k_experts")
_IN_EXPERTS = re.compile(r"(^|\.)experts(\.|$)")
_CROSS_ATTENTION_KV = r"(encoder_attn|EncDecAttention|cross_attn)\.[kv]"
# The layer types that have attention, and the config key that gives each one's window.
_WINDOWS = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_WINDOWS |= dict.fromkeys(("full_attention", "attention", "hybrid"), "")


class DecoderFlops:
    def __init__(self, model: Any, per_image_token: float = 0.0) -> None:
        config, self._per_image_token = model.config.get_text_config(), per_image_token
        last = last_mlp(model)
        in_last_mlp = _token_flops(last, config) if last else 0
        self._per_target = _head_flops(model) + in_last_mlp
        self._per_token = _token_flops(model.get_decoder(), config) - in_last_mlp
        self._attention = _attention_layers(config)

    def __call__(self, items: Sequence[Item]) -> float:
        examples = [example for item in items for example in item.sequences]
        order, documents = lay_out(examples)
        positions, prefixes = (
            documents.positions,
            zip(order, documents.shared_prefixes, strict=True),
        )
        in_tower = self._per_image_token and self._per_image_token * sum(
            np.count_nonzero(examples[index].input_ids[shared:] < 0) for index, shared in prefixes
        )
        in_attention = sum(
            per_pair * int(_keys_seen(positions, *window).sum())
            for window, per_pair in self._attention.items()
        )
        targets = sum(example.num_targets for example in examples)
        in_layers = self._per_token * len(positions) + in_attention
        return in_layers + self._per_target * targets + in_tower


class ClassifierFlops:
    def __init__(self, model: Any, is_causal: bool) -> None:
        config = model.config.get_text_config()
        self._per_token = _token_flops(model.base_model, config, r"^(?!pooler|.*vision)")
        self._per_pair = sum(_attention_layers(config).values()) / (1 + is_causal)

    def __call__(self, examples: Sequence[Labelled]) -> float:
        return sum(n * (self._per_token + self._per_pair * n) for n in map(len, examples))


class Seq2SeqFlops:
    def __init__(self, model: Any) -> None:
        config, decoder = model.config, model.get_decoder()
        crossing = _token_flops(decoder, config, _CROSS_ATTENTION_KV)
        self._per_source = _token_flops(model.get_encoder(), config) + crossing
        self._per_target = _token_flops(decoder, config) - crossing + _head_flops(model)
        self._per_pair = sum(_attention_layers(config).values())

    def __call__(self, examples: Sequence[Seq2SeqExample]) -> float:
        return sum(self._of(len(one.prompt), len(one.target)) for one in examples)

    def _of(self, source: int, target: int) -> float:
        pairs = source * source + source * target + target * (target + 1) / 2
        return source * self._per_source + target * self._per_target + pairs * self._per_pair


def active_share(model: Any) -> float:
    """Return the share of a model's weights that one token uses."""
    sizes = {name: weight_shape(weight).numel() for name, weight in model.named_parameters()}
    in_experts = sum(size for name, size in sizes.items() if _IN_EXPERTS.search(name))
    idle = in_experts and in_experts * (1 - _share_of_experts(model.config.get_text_config()))
    return 1 - idle / sum(sizes.values())


def _share_of_experts(config: Any) -> float:
    experts = next(filter(None, (getattr(config, name, 0) for name in _EXPERT_COUNTS)), 1)
    picked = next(filter(None, (getattr(config, name, 0) for name in _EXPERTS_PICKED)), experts)
    return min(1.0, picked / experts)


def _token_flops(block: nn.Module, config: Any, pattern: str = "") -> float:
    share = _share_of_experts(config)
    return sum(
        _matmul_flops(one.parameters(recurse=False)) * (share if _IN_EXPERTS.search(name) else 1)
        for name, one in block.named_modules()
        if not isinstance(one, nn.Embedding) and re.search(pattern, name)
    )


def _head_flops(model: Any) -> float:
    """Count only one matrix: where peft trains a copy of the head, the original does not run."""
    head = model.get_output_embeddings()
    return max((_matmul_flops([one]) for one in head.parameters()), default=0) if head else 0


def _matmul_flops(parameters: Iterable[nn.Parameter]) -> float:
    """Count 2 FLOPs per element forward, 2 backward, and 2 more if the matrix is trained."""
    matrices = (one for one in parameters if len(weight_shape(one)) > 1)
    return sum(math.prod(weight_shape(one)) * (6 if one.requires_grad else 4) for one in matrices)


def _attention_layers(config: Any) -> dict[tuple[float, bool], float]:
    """Return the FLOPs per query-key pair, summed over the layers by (window, is_chunked)."""
    kinds = getattr(config, "layer_types", None)
    kinds = kinds or ["sliding_attention"] * getattr(config, "num_hidden_layers", 0)
    totals: dict[tuple[float, bool], float] = defaultdict(float)
    for index, kind in enumerate(kinds):
        differs = getattr(config, "is_heterogeneous", False)  # Gemma 4's layers differ in heads.
        layer = config.per_layer_config[index] if differs else config
        if kind in _WINDOWS and (heads := getattr(layer, "num_attention_heads", None)):
            window = getattr(layer, _WINDOWS[kind], None) or math.inf
            width = heads * (getattr(layer, "head_dim", None) or layer.hidden_size / heads)
            # There are two matrix products in the forward pass, and four in the backward pass.
            totals[window, kind == "chunked_attention"] += 12.0 * width
    return totals


def _keys_seen(positions: Any, window: float, is_chunked: bool) -> Any:
    return positions % window + 1 if is_chunked else np.minimum(positions + 1, window)
