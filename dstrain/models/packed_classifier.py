"""Running a sequence classifier on packed examples.

The model's body gets one packed row. Its states are pooled here, and the model's own head then
sees each example as a sequence of one token.
"""

import inspect
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from dstrain.core.tensors import take_rows, to_device
from dstrain.data.examples import Labelled
from dstrain.models.fusing import can_fuse
from dstrain.models.kernels import FUSED
from dstrain.models.model_spec import ModelSpec
from dstrain.models.packed_sequences import PackedSequences
from dstrain.models.parallel.sequence import OwnRows, own_rows, shard_row
from dstrain.models.paths import ForwardPath, lay_out


def classifier_path(spec: ModelSpec, model: Any) -> ForwardPath | None:
    """Return the packed path for the probe to try, or None if the classifier is to be padded."""
    if not spec.options.packing or model.config.is_encoder_decoder:
        return None
    return ForwardPath(
        packed=True,
        chunked_head=None,
        own_attention=model.config._attn_implementation,
        kernels=FUSED if spec.options.fused_kernels and can_fuse(model) else None,
        is_causal=not spec.source.is_encoder,
    )


@dataclass(frozen=True)
class PackedInputs:
    for_body: dict[str, Any]  # keyword arguments, with input_ids as [1, tokens]
    places: Sequence[Any]  # each [length], an example's positions in the row
    pooled: Tensor  # [examples], the position that stands for each, or for a mean, its length
    owners: Tensor | None  # [tokens], each one's example, if the model takes the mean
    own: OwnRows | None  # Under sequence parallelism, `pooled` has only the positions here.

    @classmethod
    def of(
        cls, examples: Sequence[Labelled], model: Any, path: ForwardPath, device: torch.device
    ) -> "PackedInputs":
        is_causal, own = path.is_causal, None
        order, documents = lay_out(examples, is_causal)
        in_order = list(zip((examples[i] for i in order), documents.shared_prefixes, strict=True))
        arrays = {
            "input_ids": np.concatenate([one.input_ids[shared:] for one, shared in in_order]),
            "position_ids": _positions([one for one, _ in in_order], documents, model),
            "attention_mask": np.ones(sum(documents.lengths)),
        }
        if _takes_token_types(model, examples, is_causal):
            types = (_token_types(one)[shared:] for one, shared in in_order)
            arrays["token_type_ids"] = np.concatenate(list(types))
        arrays = {name: one[None] for name, one in arrays.items()}
        places = [documents.rows[index] for index in np.argsort(order)]

        owners, pad = None, model.config.get_text_config().pad_token_id
        if is_causal:  # transformers takes the last token that is not padding.
            lasts = (np.flatnonzero(one.input_ids != pad).max(initial=0) for one in examples)
            pooled = [place[last] for place, last in zip(places, lasts, strict=True)]
        elif getattr(model.config, "classifier_pooling", None) == "mean":
            pooled = list(map(len, places))
            owners = to_device(np.repeat(order, documents.lengths), device, torch.int64)
        else:
            pooled = [place[0] for place in places]
        if path.sequence.size > 1:
            arrays, documents = shard_row(arrays, documents, path.sequence)
            _, pooled, own = own_rows(pooled, documents, device)
        for_body = {name: to_device(one, device, torch.int64) for name, one in arrays.items()}
        keywords = for_body | {"documents": documents, "use_cache": False}
        return cls(keywords, places, to_device(pooled, device, torch.int64), owners, own)

    def logits(self, model: Any) -> Tensor:
        """Return [examples, classes]."""
        body = model.base_model

        def pool_output(_: nn.Module, __: Any, output: Any) -> None:
            output.last_hidden_state = self._pool(output.last_hidden_state)

        with ExitStack() as hooks:
            swap = body.register_forward_pre_hook(lambda *_: ((), self.for_body), with_kwargs=True)
            hooks.enter_context(swap)
            hooks.enter_context(body.register_forward_hook(pool_output))
            pooler = getattr(body, "pooler", None)  # BERT's is a part of its body.
            if isinstance(pooler, nn.Linear):  # ALBERT's is given only the row's first token.
                rows: list[Tensor] = []
                note = body.encoder.register_forward_hook(lambda _, __, out: rows.append(out[0]))
                hooks.enter_context(note)
                firsts = pooler.register_forward_pre_hook(lambda *_: self._pool(rows[0])[:, 0])
                hooks.enter_context(firsts)
            elif pooler:
                pool_input = pooler.register_forward_pre_hook(lambda _, x: self._pool(x[0]))
                hooks.enter_context(pool_input)
            one_token = self.pooled.new_ones(len(self.places), 1)
            return model(input_ids=one_token, attention_mask=one_token).logits

    def _pool(self, states: Tensor) -> Tensor:
        """Turn [1, tokens, hidden] into [examples, 1, hidden]."""
        if self.owners is None:
            rows = take_rows(states[0], self.pooled)
            return (self.own.join(rows) if self.own else rows)[:, None]
        sums = states.new_zeros(len(self.pooled), states.shape[2], dtype=torch.float32)
        means = sums.index_add(0, self.owners, states[0].float()) / self.pooled[:, None]
        return means.to(states.dtype)[:, None]


def _positions(examples: Sequence[Labelled], documents: PackedSequences, model: Any) -> Any:
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    if (pad := getattr(table, "padding_idx", None)) is None:
        return documents.positions
    # RoBERTa counts from the padding id + 1, and skips a padding token in the text.
    is_real = (one.input_ids != pad for one in examples)
    return np.concatenate([real.cumsum() * real + pad for real in is_real])


def _takes_token_types(model: Any, examples: Sequence[Labelled], is_causal: bool) -> bool:
    """An encoder gets zeros if need be, since its own default may be shorter than a packed row."""
    has_argument = "token_type_ids" in inspect.signature(model.forward).parameters
    return has_argument and not (is_causal and len(examples[0].token_type_ids) == 0)


def _token_types(example: Labelled) -> Any:
    return example.token_type_ids if len(example.token_type_ids) else np.zeros(len(example))
