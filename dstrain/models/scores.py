"""What some families do to their attention scores: sinks, soft-capping and a temperature."""

import math
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

_ALIGNMENT = 8  # fused attention kernels need a head size that is a multiple of this
_MOST_SCORES = {"cpu": 2**22, "cuda": 2**26}  # that soft-capped attention holds at a time


def with_sink_key(states: list[Tensor], sinks: Tensor, scale: float) -> list[Tensor]:
    """Express each head's sink as one more key, which lets a fused kernel compute it.

    The queries, keys and values are [tokens, heads, width]. They gain a feature in which a query
    holds its head's sink, the new last key holds 1, and every other key holds 0. That key's score
    is therefore the sink, and its value is zero.
    """
    query, key, value = states
    feature = F.pad((sinks / scale).to(query.dtype)[:, None], (0, _ALIGNMENT - 1))
    key, value = (F.pad(one, (0, _ALIGNMENT, 0, 0, 0, 1)) for one in (key, value))
    key[-1, :, -_ALIGNMENT] = 1
    return [torch.cat([query, feature.expand(len(query), -1, -1)], dim=2), key, value]


def soft_capped_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    cap: float,
    scale: float,
    dropout_p: float,
    **_: Any,
) -> Tensor:
    """Stand in for torch's kernel, which cannot cap scores. Without a mask it is causal.

    It takes a chunk of queries at a time and computes the scores again in the backward pass, so
    that memory grows with the length and not with its square.
    """
    rows = max(1, _MOST_SCORES[query.device.type] // (query.shape[1] * key.shape[2]))
    attend = partial(_soft_capped_chunk, cap=cap, scale=scale, dropout=dropout_p)
    if torch.is_grad_enabled():
        attend = partial(
            checkpoint, attend, use_reentrant=False, preserve_rng_state=bool(dropout_p)
        )
    outputs = []
    for number, queries in enumerate(query.split(rows, dim=2)):
        chunk = slice(number * rows, (number + 1) * rows)
        if mask is None:
            outputs.append(attend(queries, key[:, :, : chunk.stop], value[:, :, : chunk.stop]))
        else:
            outputs.append(attend(queries, key, value, mask[chunk]))
    return torch.cat(outputs, dim=2)


def _soft_capped_chunk(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    *,
    cap: float,
    scale: float,
    dropout: float,
) -> Tensor:
    queries, keys = query.shape[2], key.shape[2]
    if mask is None:  # the last query belongs to the last key
        mask = query.new_full((queries, keys), -math.inf).triu_(keys - queries + 1)
    grouped = query.unflatten(1, (key.shape[1], -1))  # by the key head that they share
    scores = torch.tanh(grouped @ key[:, :, None].mT * (scale / cap)) * cap + mask
    weights = scores.softmax(-1, torch.promote_types(scores.dtype, torch.float32))
    return (F.dropout(weights.to(value.dtype), dropout) @ value[:, :, None]).flatten(1, 2)


def take_over_temperature(model: nn.Module, is_on: bool) -> None:
    """Llama 4's NoPE layers scale a query by its index in the row, and ignore `position_ids`.

    In a pass over packed documents, turn that off and hand attention the right `query_scales`.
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
    positions = documents.positions_on(keywords["hidden_states"].device)
    scales = torch.log1p((positions + 1) // layer.floor_scale) * layer.attn_scale + 1
    return arguments, keywords | {"query_scales": scales[:, None]}
