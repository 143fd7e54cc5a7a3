"""Attention over packed documents, without ever building a [tokens, tokens] mask."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

from dstrain.core.errors import Unsupported
from dstrain.core.tensors import take_rows
from dstrain.models.layers import decoder_layers
from dstrain.models.packed_sequences import Block, LocalRule, PackedSequences
from dstrain.models.parallel.sequence import attend_to_all_tokens
from dstrain.models.recomputation import recomputable
from dstrain.models.scores import soft_capped_attention, with_sink_key

BLOCK_ATTENTION, FLASH_ATTENTION = "dstrain_blocks", "dstrain_varlen"
_FLASH_MAX_HEAD_DIM = 256
_PICKS_KEYS = "picks or compresses keys, and would do so across examples"
_ADDS_BIAS = "adds a bias for each distance between tokens"
# Arguments that change attention's mathematics in ways that the kernels cannot follow.
_UNSUPPORTED_ARGUMENTS = {
    "position_bias": _ADDS_BIAS,
    "sinks": "computes a sink for each token",
    "indices": _PICKS_KEYS,
    "block_indices": _PICKS_KEYS,
}
# Submodules that reveal those features without a forward pass, which the memory plan cannot run.
_UNSUPPORTED = {"indexer": _PICKS_KEYS, "compressor": _PICKS_KEYS, "rel_logits_proj": _ADDS_BIAS}


def check_attention(model: torch.nn.Module) -> None:
    """Refuse to pack attention that selects keys, which the probe's short examples cannot show."""
    for layer in decoder_layers(model):
        for name, _ in layer.named_modules():
            if effect := _UNSUPPORTED.get(name.rpartition(".")[2]):
                raise Unsupported(f"its attention {effect}")


def _describe_mask(
    mask_function: Callable[..., Tensor],
    local_size: int | None = None,
    use_vmap: bool = False,
    **_: Any,
) -> LocalRule | None:
    if use_vmap:
        raise Unsupported("its attention mask is not plainly causal")
    return LocalRule(local_size, mask_function) if local_size else None


def attend_within_documents(
    module: torch.nn.Module | None,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,  # [1, kv_heads, tokens, head_dim]
    value: Tensor,  # [1, kv_heads, tokens, value_dim]
    attention_mask: LocalRule | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    documents: PackedSequences | None = None,
    flash: bool = False,
    softcap: float | None = None,
    s_aux: Tensor | None = None,  # [heads], the attention sinks
    query_scales: Tensor | None = None,  # [tokens, 1]
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Return [1, tokens, heads, value_dim], as transformers' attention interface expects."""
    for name, effect in _UNSUPPORTED_ARGUMENTS.items():
        if arguments.get(name) is not None:
            raise Unsupported(f"its attention {effect}")
    if documents is None:
        raise Unsupported("its layers do not tell attention where an example ends")
    if query_scales is not None:
        query = query * query_scales
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    states = [one.to(value.dtype).squeeze(0).transpose(0, 1) for one in (query, key, value)]
    # Flash attention supports sliding windows, but not chunked attention.
    is_sliding = not attention_mask or attention_mask.window == arguments.get("sliding_window")
    flash = flash and (is_sliding or not documents.is_causal) and documents.image_blocks is None
    attend = partial(_attention, documents, attention_mask, flash, dropout, scaling, softcap)
    if documents.sequence.size > 1:
        return attend_to_all_tokens(attend, states, s_aux, documents.sequence)[None], None
    return attend(states, s_aux)[None], None


def _attention(
    documents: PackedSequences,
    rule: LocalRule | None,
    flash: bool,
    dropout: float,
    scaling: float | None,
    softcap: float | None,
    states: list[Tensor],  # The queries, keys and values, each [tokens, heads, head_dim].
    sinks: Tensor | None,
) -> Tensor:
    query, key, value = states
    fits_flash = key.shape[2] == value.shape[2] <= _FLASH_MAX_HEAD_DIM
    if flash and fits_flash and not (dropout or softcap) and sinks is None:
        documents.kernels.add("flash")
        documents.flash_heads.add((query.shape[1], key.shape[1], key.shape[2]))
        return _flash_varlen(states, documents, rule.window if rule else None, scaling)

    documents.kernels.add("block")
    scale = key.shape[2] ** -0.5 if scaling is None else scaling
    kernel = partial(F.scaled_dot_product_attention, dropout_p=dropout, scale=scale)
    if softcap:
        kernel = partial(soft_capped_attention, cap=softcap, dropout_p=dropout, scale=scale)
    if sinks is None:
        return _in_blocks(kernel, states, documents, rule)
    if softcap:
        raise Unsupported("its attention has both sinks and soft-capping")
    states = with_sink_key(states, sinks, scale)
    return _in_blocks(kernel, states, documents, rule, has_sink=True)[..., : value.shape[2]]


def _flash_varlen(
    states: list[Tensor], documents: PackedSequences, window: int | None, scale: float | None
) -> Tensor:
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = states  # [tokens, heads or kv_heads, head_dim]
    spans = documents.spans(query.device)
    if spans.key_rows is not None:  # Flash aligns a document's last query with its last key.
        key, value = take_rows(key, spans.key_rows), take_rows(value, spans.key_rows)
    bounds = spans.query_bounds, spans.key_bounds, spans.most_queries, spans.most_keys
    # transformers counts a causal window with the query, and a bidirectional one to each side.
    sides = (window - 1 if window else -1, 0) if documents.is_causal else (window or -1,) * 2
    options: dict[str, Any] = {"scale": scale, "window_size": sides}
    if _takes_grouped_heads(varlen_attn):
        options["enable_gqa"] = True
    elif (repeats := query.shape[1] // key.shape[1]) > 1:
        key, value = (one.repeat_interleave(repeats, dim=1) for one in (key, value))
    output = varlen_attn(query, key, value, *bounds, **options)
    assert isinstance(output, Tensor)
    return output


@cache
def _takes_grouped_heads(varlen_attn: Callable[..., Any]) -> bool:
    return "enable_gqa" in inspect.signature(varlen_attn).parameters  # torch 2.11's does not.


def _in_blocks(
    kernel: Callable[..., Tensor],
    states: list[Tensor],
    documents: PackedSequences,
    rule: LocalRule | None,
    has_sink: bool = False,
) -> Tensor:
    query, *keys_and_values = states  # [tokens, heads or kv_heads, head_dim]
    repeats = query.shape[1] // states[1].shape[1]
    key_rows, blocks = documents.blocks(rule, repeats, query, has_sink)
    queries = query.split([block.queries for block in blocks])  # each [queries, heads, head_dim]
    keys, values = (  # each [1, kv_heads, keys, head_dim]
        take_rows(one, key_rows).transpose(0, 1)[None].split([b.keys for b in blocks], dim=2)
        for one in keys_and_values
    )
    outputs = map(partial(_attend, kernel), blocks, queries, keys, values)
    return recomputable(lambda *parts: torch.cat(parts), *outputs).flatten(1, 2)


def _attend(
    kernel: Callable[..., Tensor], block: Block, query: Tensor, key: Tensor, value: Tensor
) -> Tensor:
    """Return a view of the kernel's output, as [queries, kv_heads, group, value_dim]."""
    heads, key_heads = query.shape[1], key.shape[1]
    if block.mask is not None:
        # Fold grouped heads into [1, kv_heads, group * queries, head_dim], which is faster.
        folded = query.transpose(0, 1).reshape(1, key_heads, -1, query.shape[2])
        output = kernel(folded, key, value, block.mask)
        return output.squeeze(0).unflatten(1, (-1, block.queries)).permute(2, 0, 1, 3)
    fits_flash = key.shape[3] == value.shape[3] <= _FLASH_MAX_HEAD_DIM
    if query.is_cuda and not (fits_flash and has_flash_attention(query.device, query.dtype)):
        # Only CUDA's flash kernel takes grouped heads; torch's fallback would keep every score.
        key, value = (one.repeat_interleave(heads // key_heads, dim=1) for one in (key, value))
    # Left-pad the queries over the shared prefix, since is_causal=True is cheaper than a mask.
    if padding := block.keys - block.queries:
        query = F.pad(query, (0, 0, 0, 0, padding, 0))
    output = kernel(query.transpose(0, 1)[None], key, value, is_causal=True, enable_gqa=True)
    return output.squeeze(0).transpose(0, 1)[padding:].unflatten(1, (key_heads, -1))


def has_flash_attention(device: torch.device, dtype: torch.dtype) -> bool:
    is_half_on_a_gpu = device.type == "cuda" and dtype != torch.float32
    return is_half_on_a_gpu and torch.cuda.get_device_capability(device)[0] >= 8


def suits_flash_attention(model: torch.nn.Module) -> bool:
    """Return whether the model has neither sinks nor soft-capping, which flash attention lacks."""
    return not any(
        hasattr(module, "sinks") or getattr(module, "attn_logit_softcapping", None)
        for module in model.modules()
    )


for _name in (BLOCK_ATTENTION, FLASH_ATTENTION):
    _interface = partial(attend_within_documents, flash=_name == FLASH_ATTENTION)
    transformers.AttentionInterface.register(_name, _interface)
    transformers.AttentionMaskInterface.register(_name, _describe_mask)
