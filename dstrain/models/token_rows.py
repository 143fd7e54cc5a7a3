"""Training a few rows of a frozen embedding and head: peft's `trainable_token_indices`."""

import fnmatch
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.utils.other import TrainableTokensWrapper
from torch import Tensor, nn

from dstrain.core.logs.messages import notice, one_line
from dstrain.models.head import TrainedRows
from dstrain.models.model_spec import ModelSpec
from dstrain.models.untrained import untrained_tokens

_ADAPTER = "default"
_TOKENS_SHOWN = 6


def choose_rows(model: Any, spec: ModelSpec, taken: Collection[str]) -> dict[str, list[int]] | None:
    """Return the rows to train, by module. `taken` names modules that are trained another way."""
    embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
    if not spec.token_ids or head is None:
        return None
    layers = {name: one for name, one in model.named_modules() if one in (embedding, head)}
    free = [name for name in layers if name not in taken and not _is_frozen(name, spec)]
    # peft would wrap a tied head along with its embedding, whatever else is done to the head.
    if len(free) == 1 and layers[free[0]] is embedding and head.weight is embedding.weight:
        return None
    ids = untrained_tokens(model, spec.source, spec.token_ids) if free else []
    if not ids:
        return None
    tokens = spec.source.tokenizer.convert_ids_to_tokens(ids[:_TOKENS_SHOWN])
    shown = one_line(" ".join(map(str, tokens))) + (" and more" * (len(ids) > _TOKENS_SHOWN))
    fact = f"{len(ids)} token(s) of the data have an untrained embedding or head row: {shown}"
    if not all(_is_supported(layers[name]) for name in free):
        notice(
            f"{fact}. LoRA cannot learn them, and peft cannot train single rows of this model; "
            f"pass --lora_modules_to_save {','.join(free)}"
        )
        return None
    notice(
        f"{fact}. Their rows are trained too and saved in the adapter; most servers need such an "
        f"adapter merged first. To leave them as they are, pass --freeze {','.join(free)}"
    )
    return dict.fromkeys(free, ids)


@contextmanager
def reading_gathered_rows() -> Iterator[None]:
    """Make peft copy rows from an already gathered weight. Its own ZeRO-3 code needs CUDA."""
    original = TrainableTokensLayer._collect_token_weights
    TrainableTokensLayer._collect_token_weights = lambda _, weight, rows, __: weight[rows]
    try:
        yield
    finally:
        TrainableTokensLayer._collect_token_weights = original


def replace_only_the_rows(model: nn.Module) -> None:
    """Replace peft's forward pass, which copies the full matrix and takes a gradient of it all."""
    for wrapper in model.modules():
        if isinstance(wrapper, TrainableTokensWrapper) and _is_supported(wrapper.original_module):
            layer = wrapper.original_module
            ids = torch.tensor(wrapper.token_adapter.token_indices[_ADAPTER])
            wrapper.register_buffer("token_ids", ids.to(layer.weight.device), persistent=False)
            wrapper.forward = partial(_embed if isinstance(layer, nn.Embedding) else _head, wrapper)


def _embed(wrapper: Any, input_ids: Tensor) -> Tensor:
    layer, (token_ids, weight) = wrapper.original_module, _rows_of(wrapper)
    slots = input_ids.new_full((layer.num_embeddings,), -1)  # [vocabulary], -1 for a frozen row
    slots[token_ids] = torch.arange(len(token_ids), dtype=slots.dtype, device=slots.device)
    slots = slots[input_ids]  # [batch, tokens]
    trained = F.embedding(slots.clamp(min=0), weight)  # [batch, tokens, hidden]
    if layer.padding_idx is not None:
        trained = torch.where(input_ids[..., None] == layer.padding_idx, trained.detach(), trained)
    if (scale := wrapper.token_adapter._get_embed_scale()) is not None:
        trained = trained * scale.to(trained.dtype)
    return torch.where(slots[..., None] >= 0, trained, layer(input_ids))


def _head(wrapper: Any, hidden: Tensor, *loss_arguments: Any) -> Any:
    layer, rows = wrapper.original_module, _rows_of(wrapper)
    if loss_arguments:
        return layer(hidden, *loss_arguments, rows=rows)
    logits = layer(hidden)  # [..., vocabulary]
    bias = None if layer.bias is None else layer.bias[rows.token_ids]
    return logits.index_copy(-1, rows.token_ids, F.linear(hidden, rows.weight, bias))


def _rows_of(wrapper: Any) -> TrainedRows:
    return TrainedRows(wrapper.token_ids, wrapper.token_adapter.trainable_tokens_delta[_ADAPTER])


def _is_supported(layer: nn.Module) -> bool:
    # peft replaces the layer's forward pass by a plain one, which knows only Gemma's scaling.
    is_scaled = isinstance(layer, nn.Embedding) and hasattr(layer, "embed_scale")
    return is_scaled or type(layer).forward in (nn.Embedding.forward, nn.Linear.forward)


def _is_frozen(name: str, spec: ModelSpec) -> bool:
    patterns = (one for pattern in spec.options.freeze for one in (pattern, f"{pattern}.*"))
    return any(fnmatch.fnmatch(f"{name}.weight", pattern) for pattern in patterns)
