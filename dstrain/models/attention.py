"""Attention over documents laid end to end: each runs alone, so no dense mask is ever built."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

DOCUMENT_ATTENTION = "dstrain_documents"
# Arguments that change attention's mathematics in ways that the kernel cannot follow.
_BEYOND_SDPA = {"softcap": "soft-caps", "s_aux": "adds sinks to", "position_bias": "biases"}


@dataclass(frozen=True)
class LocalRule:
    """Stands in for a layer's mask. Only a document longer than the window needs it drawn."""

    window: int
    allows: Callable[..., Tensor]  # transformers' (batch, head, query, key) -> visible

    def mask(self, queries: int, keys: int, device: torch.device) -> Tensor:
        positions = torch.arange(keys, device=device)
        first = positions.new_zeros(())
        return self.allows(first, first, positions[-queries:, None], positions[None, :])


@dataclass(frozen=True)
class Documents:
    """How a row is made up. A document leaves out the tokens that it shares with the one before."""

    lengths: Sequence[int]  # as laid out
    borrowed: Sequence[int]

    def wholes(self, states: Tensor) -> Iterator[Tensor]:
        """Each document's states, with what it borrows put back."""
        whole = states
        for own, borrowed in zip(states.split(list(self.lengths), 2), self.borrowed, strict=True):
            whole = torch.cat([whole[:, :, :borrowed], own], dim=2) if borrowed else own
            yield whole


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
    **arguments: Any,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, width] and returns [1, tokens, heads, width]."""
    for name, effect in _BEYOND_SDPA.items():
        if arguments.get(name) is not None:
            raise NotImplementedError(f"it {effect} its attention scores")
    if documents is None:
        raise NotImplementedError("its layers do not pass document lengths on to attention")

    if query.is_cuda and (attention_mask is not None or not _has_flash_attention(query)):
        # Of CUDA's fused kernels only flash takes grouped heads; torch would keep every score.
        repeats = query.shape[1] // key.shape[1]
        key, value = (states.repeat_interleave(repeats, dim=1) for states in (key, value))

    outputs = []
    # Under autocast the rotary embedding leaves queries and keys in fp32.
    queries = query.to(value.dtype).split(list(documents.lengths), dim=2)
    keys, values = map(documents.wholes, (key.to(value.dtype), value))
    for q, k, v in zip(queries, keys, values, strict=True):
        own, whole = q.shape[2], k.shape[2]
        mask = None
        if attention_mask and whole > attention_mask.window:
            mask = attention_mask.mask(own, whole, q.device)
        elif own < whole / 2:
            mask = causal_lower_right(own, whole)
        elif own < whole:  # a few idle queries cost less than a mask does
            q = F.pad(q, (0, 0, whole - own, 0))
        output = F.scaled_dot_product_attention(
            q, k, v, mask, dropout, is_causal=mask is None, scale=scaling, enable_gqa=True
        )
        outputs.append((output if q.shape[2] == own else output[:, :, -own:]).transpose(1, 2))
    return torch.cat(outputs, dim=1), None


def _has_flash_attention(query: Tensor) -> bool:
    return query.dtype != torch.float32 and torch.cuda.get_device_capability(query.device)[0] >= 8


transformers.AttentionInterface.register(DOCUMENT_ATTENTION, _attend_within_documents)
transformers.AttentionMaskInterface.register(DOCUMENT_ATTENTION, _describe_mask)
