"""Writing a target text from a source text, with an encoder and a decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.core.protocols import CollatingTask, Sums
from dstrain.data.examples import IGNORED, Seq2SeqExample
from dstrain.models.tasks.causal_lm import TOKEN_ACCURACY
from dstrain.models.tasks.padding import masked_inputs, padded

_DUMMY = Seq2SeqExample(np.zeros(1, np.int32), np.zeros(1, np.int32))


@dataclass(frozen=True)
class Seq2SeqBatch:
    inputs: dict[str, Tensor]
    labels: Tensor
    weight: int  # 0 for a filler, whose labels a model may need in order to shift them


@dataclass(frozen=True)
class Seq2Seq(CollatingTask):
    pad_token_id: int
    device: torch.device

    def denominators(self, examples: Sequence[Seq2SeqExample]) -> dict[str, float]:
        return {"tokens": sum(example.num_targets for example in examples)}

    def collate(self, examples: Sequence[Seq2SeqExample]) -> Seq2SeqBatch:
        rows = examples or [_DUMMY]
        return Seq2SeqBatch(
            masked_inputs([row.prompt for row in rows], self.pad_token_id, self.device),
            padded([row.target for row in rows], IGNORED, self.device),
            weight=int(bool(examples)),
        )

    def sums(self, model: Any, batch: Seq2SeqBatch) -> Sums:
        # Given labels, a model shifts them itself, but also computes a mean loss that is of no use.
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        targets = {"decoder_input_ids": shift(batch.labels)} if shift else {"labels": batch.labels}
        logits = model(**batch.inputs, **targets, use_cache=False).logits
        loss = F.cross_entropy(
            logits.flatten(0, 1).float(), batch.labels.flatten(), reduction="sum"
        )
        counts = [(logits.argmax(2) == batch.labels).sum(), (batch.labels != IGNORED).sum()]
        metrics = {TOKEN_ACCURACY: torch.stack(counts) * batch.weight} if model.training else {}
        return Sums({"tokens": loss * batch.weight}, metrics)
