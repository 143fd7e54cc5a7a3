"""Keeping packed documents apart in convolution, linear-attention and state-space layers.

Such a mixer carries state from token to token. Only its optional CUDA kernels can be told where a
document ends, so it is never given the packed row. It runs its own code on padded batches of
documents of similar length instead, each with its own copy of a shared prefix.
"""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map, tree_map_only

from dstrain.core.tensors import take_rows
from dstrain.models.layers import decoder_layers
from dstrain.models.packed_sequences import PackedSequences

_DELTA_RULE_CHUNK = 64  # The delta rule's kernels fix this, whereas Mamba-2 has a setting.


def mixers_of(model: nn.Module) -> list[nn.Module]:
    """Return a decoder's mixers, recognised by the short convolution that every kind has."""
    return [mixer for layer in decoder_layers(model) for mixer in _with_a_convolution(layer)]


def _with_a_convolution(parent: nn.Module) -> Iterator[nn.Module]:
    for module in parent.children():
        layers = (getattr(child, "base_layer", child) for child in module.children())  # Skip LoRA.
        if any(isinstance(layer, nn.Conv1d) for layer in layers):
            yield module
        else:
            yield from _with_a_convolution(module)


def chunk_of_mixers(model: nn.Module) -> int | None:
    """Return the multiple to which the mixers pad each document, or None if there are none."""
    return max(map(_chunk_of, mixers_of(model)), default=None)


def _chunk_of(mixer: nn.Module) -> int:
    is_delta_rule = "Delta" in type(mixer).__name__
    return getattr(mixer, "chunk_size", _DELTA_RULE_CHUNK if is_delta_rule else 1)


def separate_documents(model: nn.Module, is_on: bool) -> None:
    """Have the mixers unpack the row whenever they are given `documents`."""
    for mixer in mixers_of(model):
        vars(mixer).pop("forward", None)
        if is_on:
            mixer.forward = partial(_by_document, mixer)


def _by_document(
    mixer: nn.Module, *arguments: Any, documents: PackedSequences | None = None, **keywords: Any
) -> Any:
    forward = partial(type(mixer).forward, mixer)
    if documents is None or len(documents.lengths) == 1:
        return forward(*arguments, **keywords)
    states = next(one for one in (*arguments, *keywords.values()) if torch.is_tensor(one))
    batches, packed_order = documents.padded(states.device)

    def unpack(rows: Tensor, tensor: Tensor) -> Tensor:
        if tensor.shape[:2] != (1, len(packed_order)):  # It is not [1, tokens, ...].
            return tensor
        return take_rows(tensor.squeeze(0), rows.flatten()).unflatten(0, rows.shape)

    def run(rows: Tensor) -> Any:
        positional, named = tree_map_only(Tensor, partial(unpack, rows), (arguments, keywords))
        return forward(*positional, **named)

    def pack(*parts: Tensor | None) -> Tensor | None:
        tokens = [part.flatten(0, 1) for part in parts if part is not None]  # each [padded, ...]
        return torch.cat(tokens).index_select(0, packed_order)[None] if tokens else None

    return tree_map(pack, *map(run, batches))
