"""The ways to run a causal language model on examples, from the tuned one to the plain one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.data.rows import IGNORED, Example
from dstrain.models.attention import DOCUMENT_ATTENTION, Documents
from dstrain.models.head import LogitRule, teach_loss

SHORTEST_SHARED_PREFIX = 4  # a shorter one saves less than its copies cost
# The model's input arrays, where each example's tokens are in them, and its other arguments.
_Layout = tuple[dict[str, Any], list[Any], dict[str, Any]]
_FILLER = Example(np.zeros(2, np.int32), np.full(2, IGNORED, np.int32))


@dataclass(frozen=True)
class TokenBatch:
    inputs: dict[str, Any]  # for the model
    predictors: Tensor  # the positions, counted through all rows, that have a target
    targets: Tensor


@dataclass(frozen=True)
class ForwardPath:
    packed: bool
    chunked_head: bool
    own_attention: str  # the model's, for when it is not packed

    def __str__(self) -> str:
        head = "chunked loss" if self.chunked_head else "full logits"
        return f"{'packed' if self.packed else 'padded'}, {head}"

    def install(self, model: Any) -> None:
        """Ready the model for this path. NotImplementedError says why it cannot take it."""
        attention = DOCUMENT_ATTENTION if self.packed else self.own_attention
        model.set_attn_implementation(attention)
        if model.config._attn_implementation != attention:
            raise NotImplementedError("its attention cannot be replaced")
        if self.chunked_head:
            teach_loss(model.get_output_embeddings(), LogitRule.of(model.config.get_text_config()))

    def collate(self, examples: Sequence[Example], device: torch.device) -> TokenBatch:
        examples = examples or [_FILLER]
        arrays, places, extras = (_packed if self.packed else _padded)(examples)
        labels = np.concatenate([example.labels[1:] for example in examples])
        predictors = np.concatenate([place[:-1] for place in places])

        def on_device(array: Any) -> Tensor:
            return torch.from_numpy(array).to(device, torch.int64)

        inputs = {name: on_device(array) for name, array in arrays.items()}
        is_target = labels != IGNORED
        return TokenBatch(
            inputs | extras | {"use_cache": False},
            on_device(predictors[is_target]),
            on_device(labels[is_target]),
        )

    def losses(self, model: Any, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """The summed loss, to backpropagate, and the loss of each target."""
        if self.chunked_head:
            hidden = model.base_model(**batch.inputs)[0].flatten(0, 1)
            total, each = model.get_output_embeddings()(hidden[batch.predictors], batch.targets)
            return total, each
        logits = model(**batch.inputs).logits.flatten(0, 1)[batch.predictors]
        each = F.cross_entropy(logits.float(), batch.targets, reduction="none")
        return each.sum(), each.detach()


def _packed(examples: Sequence[Example]) -> _Layout:
    """One row. A prefix that all examples share, such as a system prompt, is in it once."""
    shared = _shared_length(examples)
    skips = [0] + [shared] * (len(examples) - 1)
    positions = [
        np.arange(skip, len(example)) for example, skip in zip(examples, skips, strict=True)
    ]
    tokens = [example.input_ids[skip:] for example, skip in zip(examples, skips, strict=True)]
    lengths = list(map(len, tokens))
    own = np.split(np.arange(sum(lengths)), np.cumsum(lengths)[:-1])
    places = [np.append(np.arange(skip), part) for skip, part in zip(skips, own, strict=True)]
    arrays = {
        "input_ids": np.concatenate(tokens)[None],
        "position_ids": np.concatenate(positions)[None],
        # Given a mask, transformers leaves it to our attention to tell the documents apart.
        "attention_mask": np.ones((1, sum(lengths)), np.int64),
    }
    return arrays, places, {"documents": Documents(lengths, shared)}


def _shared_length(examples: Sequence[Example]) -> int:
    most = min(map(len, examples)) - 1  # each keeps a token of its own
    heads = np.stack([example.input_ids[:most] for example in examples])
    shared = int((heads == heads[0]).all(axis=0).cumprod().sum())
    return shared if shared >= SHORTEST_SHARED_PREFIX else 0


def _padded(examples: Sequence[Example]) -> _Layout:
    """A row each. It needs no mask: padding comes last, where no token of a causal model looks."""
    width = max(map(len, examples))
    rows = [np.pad(example.input_ids, (0, width - len(example))) for example in examples]
    places = [row * width + np.arange(len(example)) for row, example in enumerate(examples)]
    return {"input_ids": np.stack(rows)}, places, {}
