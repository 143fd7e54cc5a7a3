"""The ways to run a causal language model on examples, from the tuned one to the plain one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.data.examples import IGNORED, Example
from dstrain.models.attention import DOCUMENT_ATTENTION, Documents
from dstrain.models.balance import balance_losses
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
    counts: Tensor  # of each example's targets
    places: Sequence[Tensor]  # the positions of each example's tokens


class Losses(NamedTuple):
    cross_entropy: Tensor  # summed, or each target's
    balance: Tensor | None  # each example's, for a mixture of experts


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
            on_device(np.array([example.num_targets for example in examples])),
            on_device(np.concatenate(places)).split(list(map(len, places))),
        )

    def losses(
        self, model: Any, batch: TokenBatch, *, summed: bool = False, balance: bool = False
    ) -> Losses:
        inputs = batch.inputs | ({"output_router_logits": True} if balance else {})
        if self.chunked_head:
            output = model.base_model(**inputs)
            hidden = output[0].flatten(0, 1)[batch.predictors]
            losses = model.get_output_embeddings()(hidden, batch.targets, summed)
        else:
            output = model(**inputs)
            logits = output.logits.flatten(0, 1)[batch.predictors].float()
            losses = F.cross_entropy(logits, batch.targets, reduction="sum" if summed else "none")
        if not balance:
            return Losses(losses, None)
        return Losses(losses, balance_losses(model, output.router_logits, batch.places))


def _packed(examples: Sequence[Example]) -> _Layout:
    """One row. A prefix that examples share, such as a system prompt, is in it once."""
    # Sorted, the example that starts most like another comes right before it.
    order = sorted(range(len(examples)), key=lambda index: examples[index].input_ids.tobytes())
    places: dict[int, Any] = {}
    tokens, positions, borrowed = [], [], []
    end, previous, previous_place = 0, np.zeros(0, np.int32), np.zeros(0, np.int64)
    for index in order:
        ids = examples[index].input_ids
        shared = _shared_length(previous, ids[:-1])  # each keeps a token of its own
        tokens.append(ids[shared:])
        positions.append(np.arange(shared, len(ids)))
        borrowed.append(shared)
        places[index] = np.append(previous_place[:shared], positions[-1] - shared + end)
        end, previous, previous_place = end + len(ids) - shared, ids, places[index]
    arrays = {
        "input_ids": np.concatenate(tokens)[None],
        "position_ids": np.concatenate(positions)[None],
        # Given a mask, transformers leaves it to our attention to tell the documents apart.
        "attention_mask": np.ones((1, end), np.int64),
    }
    documents = Documents(list(map(len, tokens)), borrowed)
    return arrays, [places[index] for index in sorted(places)], {"documents": documents}


def _shared_length(one: Any, other: Any) -> int:
    shared = int((one[: len(other)] == other[: len(one)]).cumprod().sum())
    return shared if shared >= SHORTEST_SHARED_PREFIX else 0


def _padded(examples: Sequence[Example]) -> _Layout:
    """A row each. It needs no mask: padding comes last, where no token of a causal model looks."""
    width = max(map(len, examples))
    rows = [np.pad(example.input_ids, (0, width - len(example))) for example in examples]
    places = [row * width + np.arange(len(example)) for row, example in enumerate(examples)]
    return {"input_ids": np.stack(rows)}, places, {}
