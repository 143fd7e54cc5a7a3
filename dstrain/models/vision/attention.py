"""Attention for a frozen vision tower in bf16 on a CPU, where it is much of a step.

Without AMX, torch's fused kernel is no faster in bf16 than in fp32, while plain matrix products
are. One head's scores fit in the cache, so they cost no memory traffic.
"""

import functools
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

TOWER_ATTENTION = "dstrain_tower"
_PATCHES = range(256, 2049)  # With fewer the calls cost too much, and with more the scores do.


def attend_by_head(
    module: torch.nn.Module,
    query: Tensor,  # [images, heads, patches, head_dim]
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    **arguments: Any,
) -> Any:
    is_causal = arguments.get("is_causal", getattr(module, "is_causal", True))
    is_plain = attention_mask is None and not (dropout or is_causal) and query.shape == key.shape
    is_frozen = not any(one.requires_grad for one in (query, key, value))
    suits = value.is_cpu and value.dtype == torch.bfloat16 and query.shape[2] in _PATCHES
    if not (is_plain and is_frozen and suits) or _has_amx():
        return sdpa_attention_forward(
            module, query, key, value, attention_mask, dropout=dropout, scaling=scaling, **arguments
        )
    query = (query * (scaling or query.shape[3] ** -0.5)).to(value.dtype)
    heads = zip(*(one.flatten(0, 1) for one in (query, key.to(value.dtype), value)), strict=True)
    with torch.autocast("cpu", enabled=False):
        output = torch.stack([(q @ k.T).softmax(1) @ v for q, k, v in heads])
    return output.view(value.shape).transpose(1, 2).contiguous(), None


@functools.cache
def _has_amx() -> bool:
    return bool(torch.cpu._is_amx_tile_supported())


transformers.AttentionInterface.register(TOWER_ATTENTION, attend_by_head)
transformers.AttentionMaskInterface.register(TOWER_ATTENTION, sdpa_mask)
