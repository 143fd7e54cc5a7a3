"""Variants of attention scores that some families use: sinks, soft-capping and a temperature."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_ALIGNMENT = 8  # Fused attention kernels need a head size that is a multiple of this.
_MOST_SCORES = {"cpu": 2**22, "cuda": 2**26}  # Soft-capped attention holds this many at a time.


def with_sink_key(states: list[Tensor], sinks: Tensor, scale: float) -> list[Tensor]:
    """Express each head's sink as one more key, which lets a fused kernel compute it.

    Queries, keys and values are [tokens, heads, head_dim]. They gain a feature in which a query
    holds its head's sink, the new last key holds 1, and every other key holds 0. That key's score
    is therefore the sink, and its value is zero.
    """
    query, key, value = states
    feature = F.pad((sinks / scale).to(query.dtype)[:, None], (0, _ALIGNMENT - 1))
    key, value = (F.pad(one, (0, _ALIGNMENT, 0, 0, 0, 1)) for one in (key, value))
    key[-1, :, -_ALIGNMENT].fill_(1)
    return [torch.cat([query, feature.expand(len(query), -1, -1)], dim=2), key, value]


def soft_capped_attention(
    query: Tensor,  # [1, heads, queries, head_dim]
    key: Tensor,  # [1, kv_heads, keys, head_dim]
    value: Tensor,  # [1, kv_heads, keys, value_dim]
    mask: Tensor | None = None,  # [queries, keys]
    *,
    cap: float,
    scale: float,
    dropout_p: float,
    **_: Any,
) -> Tensor:
    """Replace torch's SDPA, which cannot cap scores. Without a mask, attention is causal.

    It takes a chunk of queries at a time and computes the scores again in the backward pass, so
    that memory grows with the length and not with its square.
    """
    rows = max(1, _MOST_SCORES[query.device.type] // (query.shape[1] * key.shape[2]))

    def attend(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None = None) -> Tensor:
        queries, keys = query.shape[2], key.shape[2]
        if mask is None:  # The last query is aligned with the last key.
            mask = query.new_full((queries, keys), -math.inf).triu_(keys - queries + 1)
        grouped = query.unflatten(1, (key.shape[1], -1))  # [1, kv_heads, group, queries, head_dim]
        scores = torch.tanh(grouped @ key[:, :, None].mT * (scale / cap)) * cap + mask
        weights = scores.softmax(-1, torch.promote_types(scores.dtype, torch.float32))
        return (F.dropout(weights.to(value.dtype), dropout_p) @ value[:, :, None]).flatten(1, 2)

    run: Callable[..., Tensor] = attend
    if torch.is_grad_enabled():
        run = partial(checkpoint, attend, use_reentrant=False, preserve_rng_state=bool(dropout_p))
    outputs = []
    for number, queries in enumerate(query.split(rows, dim=2)):
        chunk = slice(number * rows, (number + 1) * rows)
        if mask is None:
            outputs.append(run(queries, key[:, :, : chunk.stop], value[:, :, : chunk.stop]))
        else:
            outputs.append(run(queries, key, value, mask[chunk]))
    return torch.cat(outputs, dim=2)


def take_over_temperature(model: nn.Module, is_on: bool) -> None:
    """Make Llama 4's NoPE layers scale each query by its position in its own document.

    Their own code uses the index in the row, so a packed pass turns it off for `query_scales`.
    """
    for layer, hook in vars(model).pop("_temperature_hooks", ()):
        hook.remove()
        layer.attn_temperature_tuning = True
    if is_on:
        vars(model)["_temperature_hooks"] = [
            (layer, layer.register_forward_pre_hook(_scale_by_position, with_kwargs=True))
            for layer in model.modules()
            if getattr(layer, "attn_temperature_tuning", False) and not layer.use_rope
        ]


def _scale_by_position(layer: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
    documents = keywords.get("documents")
    layer.attn_temperature_tuning = documents is None
    if documents is None:
        return None
    positions = documents.positions_on(keywords["hidden_states"].device)  # [tokens]
    scales = torch.log1p((positions + 1) // layer.floor_scale) * layer.attn_scale + 1
    return arguments, keywords | {"query_scales": scales[:, None]}
