"""Attention over documents laid end to end. No mask of the whole row is ever built."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from dstrain.models.documents import Block, Documents, LocalRule

BLOCK_ATTENTION, FLASH_ATTENTION = "dstrain_blocks", "dstrain_varlen"
_WIDEST_FOR_FLASH = 256  # of a head
# Arguments that change attention's mathematics in ways that the kernels cannot follow.
_BEYOND_SDPA = {"softcap": "soft-caps", "s_aux": "adds sinks to", "position_bias": "biases"}


def _describe_mask(
    mask_function: Callable[..., Tensor],
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> LocalRule | None:
    if use_vmap:
        raise NotImplementedError("its attention mask is not plainly causal")
    return LocalRule(local_size, mask_function) if local_size else None


def _attend_within_documents(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: LocalRule | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    documents: Documents | None = None,
    flash: bool = False,
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and returns [1, tokens, heads, width]."""
    for name, effect in _BEYOND_SDPA.items():
        if arguments.get(name) is not None:
            raise NotImplementedError(f"it {effect} its attention scores")
    if documents is None:
        raise NotImplementedError("its layers do not pass document lengths on to attention")
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    states = [one.to(value.dtype).squeeze(0).transpose(0, 1) for one in (query, key, value)]
    window = attention_mask.window if attention_mask else None
    # Flash knows windows that slide, but not those in chunks, and has no dropout.
    if flash and not dropout and window in (None, arguments.get("sliding_window")):
        return _in_one_call(states, documents, window, scaling)[None], None
    return _in_blocks(states, documents, attention_mask, dropout, scaling)[None], None


def _in_one_call(
    states: list[Tensor], documents: Documents, window: int | None, scale: float | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = states
    spans = documents.spans(query.device)
    if spans.key_rows is not None:  # flash lines the last query up with the last key
        key, value = key.index_select(0, spans.key_rows), value.index_select(0, spans.key_rows)
    output = varlen_attn(
        query,
        key,
        value,
        spans.query_bounds,
        spans.key_bounds,
        spans.most_queries,
        spans.most_keys,
        scale=scale,
        window_size=(window - 1 if window else -1, 0),
        enable_gqa=True,
    )
    assert isinstance(output, Tensor)
    return output


def _in_blocks(
    states: list[Tensor],
    documents: Documents,
    rule: LocalRule | None,
    dropout: float,
    scale: float | None,
) -> Tensor:
    query, *keys_and_values = states
    key_rows, blocks = documents.blocks(rule, query.shape[1] // states[1].shape[1], like=query)
    queries = query.split([block.queries for block in blocks])
    keys, values = (
        one.index_select(0, key_rows).transpose(0, 1)[None].split([b.keys for b in blocks], dim=2)
        for one in keys_and_values
    )
    kernel = partial(F.scaled_dot_product_attention, dropout_p=dropout, scale=scale)
    return torch.cat(list(map(partial(_attend, kernel), blocks, queries, keys, values)))


def _attend(
    kernel: Callable[..., Tensor], block: Block, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    heads, key_heads = query.shape[1], key.shape[1]
    if block.mask is not None:
        # Heads that share their keys go as one longer run of queries, which multiplies faster.
        folded = query.transpose(0, 1).reshape(1, key_heads, -1, query.shape[2])
        output = kernel(folded, key, value, block.mask)
        return output.reshape(heads, block.queries, -1).transpose(0, 1)
    is_flash = has_flash_attention(query.device, query.dtype) and key.shape[3] <= _WIDEST_FOR_FLASH
    if query.is_cuda and not is_flash:
        # Of CUDA's fused kernels only flash takes grouped heads; torch would keep every score.
        key, value = (one.repeat_interleave(heads // key_heads, dim=1) for one in (key, value))
    if idle := block.keys - block.queries:  # in the borrowed places, they cost less than a mask
        query = F.pad(query, (0, 0, 0, 0, idle, 0))
    output = kernel(query.transpose(0, 1)[None], key, value, is_causal=True, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1)[idle:]


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    is_half_on_a_gpu = device.type == "cuda" and dtype != torch.float32
    return is_half_on_a_gpu and torch.cuda.get_device_capability(device)[0] >= 8


for _name in (BLOCK_ATTENTION, FLASH_ATTENTION):
    _attention = partial(_attend_within_documents, flash=_name == FLASH_ATTENTION)
    transformers.AttentionInterface.register(_name, _attention)
    transformers.AttentionMaskInterface.register(_name, _describe_mask)
