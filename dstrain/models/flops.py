"""The floating-point operations that training on examples needs.

Only matrix products count. Padding, recomputation and masked scores do not, a prefix that examples
share counts once, and so do only those positions of the last layer that predict a target.
"""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from torch import nn

from dstrain.core.tensors import full_shape
from dstrain.data.examples import Item, Labelled, Seq2SeqExample
from dstrain.models.layers import last_mlp
from dstrain.models.paths import lay_out

_EXPERT_COUNTS = ("num_experts", "num_local_experts", "n_routed_experts")
_EXPERTS_PICKED = ("num_experts_per_tok", "top_k_experts")
_ON_THE_SOURCE = r"(encoder_attn|EncDecAttention|cross_attn)\.[kv]"
# The kinds of layer that have attention, and the config's name for how far each sees.
_REACHES = {"sliding_attention": "sliding_window", "chunked_attention": "attention_chunk_size"}
_REACHES |= dict.fromkeys(("full_attention", "attention", "hybrid"), "")


class DecoderFlops:
    def __init__(self, model: Any) -> None:
        config = model.config.get_text_config()
        last = last_mlp(model)
        self._for_a_target = _of_head(model) + (_for_a_token(last, config) if last else 0)
        self._for_a_token = _for_a_token(model.get_decoder(), config)
        self._for_a_token -= self._for_a_target - _of_head(model)
        self._attention = _attention_layers(config)

    def __call__(self, items: Sequence[Item]) -> float:
        examples = [example for item in items for example in item.sequences]
        positions = lay_out(examples)[1].positions
        in_attention = sum(
            for_a_pair * int(_keys_seen(positions, *reach).sum())
            for reach, for_a_pair in self._attention.items()
        )
        targets = sum(example.num_targets for example in examples)
        in_layers = self._for_a_token * len(positions) + in_attention
        return in_layers + self._for_a_target * targets


class ClassifierFlops:
    def __init__(self, model: Any, is_causal: bool) -> None:
        config = model.config.get_text_config()
        self._for_a_token = _for_a_token(model.base_model, config, r"^(?!pooler|.*vision)")
        self._for_a_pair = sum(_attention_layers(config).values()) / (1 + is_causal)

    def __call__(self, examples: Sequence[Labelled]) -> float:
        lengths = map(len, examples)
        return sum(length * (self._for_a_token + self._for_a_pair * length) for length in lengths)


class Seq2SeqFlops:
    def __init__(self, model: Any) -> None:
        config, decoder = model.config, model.get_decoder()
        crossing = _for_a_token(decoder, config, _ON_THE_SOURCE)
        self._for_a_source = _for_a_token(model.get_encoder(), config) + crossing
        self._for_a_target = _for_a_token(decoder, config) - crossing + _of_head(model)
        self._for_a_pair = sum(_attention_layers(config).values())

    def __call__(self, examples: Sequence[Seq2SeqExample]) -> float:
        return sum(self._of(len(one.prompt), len(one.target)) for one in examples)

    def _of(self, source: int, target: int) -> float:
        pairs = source * source + source * target + target * (target + 1) / 2
        return source * self._for_a_source + target * self._for_a_target + pairs * self._for_a_pair


def _for_a_token(block: nn.Module, config: Any, pattern: str = "") -> float:
    experts = next(filter(None, (getattr(config, name, 0) for name in _EXPERT_COUNTS)), 1)
    picked = next(filter(None, (getattr(config, name, 0) for name in _EXPERTS_PICKED)), experts)
    chosen = min(1.0, picked / experts)
    return sum(
        _of_matrices(module.parameters(recurse=False)) * (chosen if _is_expert(name) else 1)
        for name, module in block.named_modules()
        if not isinstance(module, nn.Embedding) and re.search(pattern, name)
    )


def _is_expert(name: str) -> bool:
    return "experts" in name.split(".")


def _of_head(model: Any) -> float:
    """Where peft trains a copy of the head, only that runs."""
    head = model.get_output_embeddings()
    return max((_of_matrices([one]) for one in head.parameters()), default=0) if head else 0


def _of_matrices(parameters: Iterable[nn.Parameter]) -> float:
    """Two for each element going forward, two going back, and two more if it is trained."""
    matrices = (one for one in parameters if len(full_shape(one)) > 1)
    return sum(math.prod(full_shape(one)) * (6 if one.requires_grad else 4) for one in matrices)


def _for_a_pair(config: Any) -> float:
    """Of a query and a key in one layer: two products forward, and four back."""
    heads = getattr(config, "num_attention_heads", None) or 0
    return 12.0 * (
        heads and heads * (getattr(config, "head_dim", None) or config.hidden_size / heads)
    )


def _attention_layers(config: Any) -> dict[tuple[float, bool], float]:
    """Total `_for_a_pair` over the layers, by how far they see and whether that is a chunk."""
    kinds = getattr(config, "layer_types", None)
    kinds = kinds or ["sliding_attention"] * getattr(config, "num_hidden_layers", 0)
    totals: dict[tuple[float, bool], float] = defaultdict(float)
    for index, kind in enumerate(kinds):
        # Gemma 4's layers differ in their heads.
        differs = getattr(config, "is_heterogeneous", False)
        layer = config.per_layer_config[index] if differs else config
        if kind in _REACHES:
            reach = getattr(layer, _REACHES[kind], None) or math.inf
            totals[reach, kind == "chunked_attention"] += _for_a_pair(layer)
    return totals


def _keys_seen(positions: Any, reach: float, is_chunked: bool) -> Any:
    return positions % reach + 1 if is_chunked else np.minimum(positions + 1, reach)
