"""Sequence-to-sequence training of an encoder-decoder model."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.config.planning.facts import Position
from dstrain.core.protocols import CollatingTask, Sums
from dstrain.data.corpus import Corpus
from dstrain.data.encoders.source_target import Seq2SeqEncoder
from dstrain.data.examples import IGNORED, Seq2SeqExample
from dstrain.models.flops import Seq2SeqFlops
from dstrain.models.model_spec import ModelSpec
from dstrain.models.paths import ForwardPath
from dstrain.models.plain import PlainModel
from dstrain.models.source import ModelSource
from dstrain.models.tasks.padding import Padding
from dstrain.models.tasks.task_spec import (
    GENERATION_OPTIONS,
    TOKEN_ACCURACY,
    TaskContext,
    TaskSpec,
    TraceSample,
    register_task,
)

_EXAMPLES_FOR_PROPORTIONS = 256
_DUMMY = Seq2SeqExample(np.zeros(1, np.int32), np.zeros(1, np.int32))


@dataclass(frozen=True)
class Seq2SeqBatch:
    inputs: dict[str, Tensor]
    labels: Tensor  # [examples, target length]
    weight: int  # It is 0 for a dummy batch, which needs real labels for the model to shift.


@dataclass(frozen=True)
class Seq2Seq(CollatingTask):
    pad_token_id: int
    padded: Padding

    def denominators(self, examples: Sequence[Seq2SeqExample]) -> dict[str, float]:
        return {"tokens": sum(example.num_targets for example in examples)}

    def collate(self, examples: Sequence[Seq2SeqExample]) -> Seq2SeqBatch:
        rows = examples or [_DUMMY]
        inputs = self.padded.masked_inputs([row.prompt for row in rows], self.pad_token_id)
        labels = self.padded([row.target for row in rows], IGNORED)
        return Seq2SeqBatch(inputs, labels, weight=int(bool(examples)))

    def sums(self, model: Any, batch: Seq2SeqBatch) -> Sums:
        # Given labels, a model shifts them itself, but also computes a mean loss that is of no use.
        shift = getattr(model, "prepare_decoder_input_ids_from_labels", None)
        targets = {"decoder_input_ids": shift(batch.labels)} if shift else {"labels": batch.labels}
        logits = model(**batch.inputs, **targets, use_cache=False).logits
        labels = batch.labels.flatten()  # [examples * target length]
        loss = F.cross_entropy(logits.flatten(0, 1).float(), labels, reduction="sum")
        counts = [(logits.argmax(2) == batch.labels).sum(), (batch.labels != IGNORED).sum()]
        metrics = {TOKEN_ACCURACY: torch.stack(counts) * batch.weight} if model.training else {}
        return Sums({"tokens": loss * batch.weight}, metrics)


@register_task
class Seq2SeqSpec(TaskSpec):
    name, encoder, options = "seq2seq", Seq2SeqEncoder, GENERATION_OPTIONS
    model_kind, peft_task_type = "an encoder-decoder model for text", "SEQ_2_SEQ_LM"

    def recognises_model(self, source: ModelSource) -> bool:
        return bool(source.config.is_encoder_decoder)

    def model_classes(self, config: Any) -> Sequence[str]:
        return ["Seq2SeqLM"]

    def build(self, context: TaskContext) -> CollatingTask:
        return Seq2Seq(
            context.model.config.pad_token_id or 0, Padding.of(context.model, context.device)
        )

    def flop_counter(self, spec: ModelSpec, model: Any) -> Callable[[Sequence[Any]], float]:
        return Seq2SeqFlops(model)

    def trace_sample(
        self, corpus: Corpus, path: ForwardPath | None, tokens: Callable[[int], Any]
    ) -> TraceSample:
        lengths = [corpus.encoder.max_length] * 2
        if not corpus.encoder.options.streaming:
            first = next(corpus.training.draws(Position(), _EXAMPLES_FOR_PROPORTIONS)).examples
            sides = zip(*(example.to_arrays() for example in first), strict=True)
            lengths = [max(map(len, side)) for side in sides]
        pair, task = Seq2SeqExample(*map(tokens, lengths)), Seq2Seq(0, Padding(torch.device("cpu")))

        def loss(model: Any) -> Tensor:
            return task.sums(model, task.collate([pair])).losses["tokens"]

        return loss, len(pair), len(pair.target)

    def plain_losses(self, plain: PlainModel, example: Any) -> Tensor:
        target = plain.row(example.target)
        logits = plain.forward(input_ids=plain.row(example.prompt), labels=target).logits
        return F.cross_entropy(logits[0].float(), target[0], reduction="none")
