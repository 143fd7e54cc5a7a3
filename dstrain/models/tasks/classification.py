"""Sequence classification and regression, for a text or a pair of texts."""

import inspect
import math
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.config.options import RunConfig, options_in
from dstrain.core.errors import UserError
from dstrain.core.protocols import CollatingTask, Metrics, Sums
from dstrain.core.tensors import to_device
from dstrain.data.classes import REGRESSION, Classes
from dstrain.data.corpus import Corpus
from dstrain.data.encoders.base import Encoder
from dstrain.data.encoders.labelled import TEXT_COLUMNS, LabelledEncoder
from dstrain.data.examples import Labelled
from dstrain.data.shapes import Recogniser
from dstrain.models.flops import ClassifierFlops
from dstrain.models.model_spec import ModelSpec
from dstrain.models.packed_classifier import PackedInputs
from dstrain.models.paths import ForwardPath
from dstrain.models.plain import PlainModel
from dstrain.models.source import ModelSource
from dstrain.models.tasks.padding import Padding
from dstrain.models.tasks.task_spec import TaskContext, TaskSpec, TraceSample, register_task


@dataclass(frozen=True)
class LabelledBatch:
    inputs: PackedInputs | dict[str, Tensor]
    targets: Tensor  # [examples], and empty in a dummy batch


@dataclass(frozen=True)
class Labelling(CollatingTask):
    classes: Classes
    model: Any
    path: ForwardPath | None  # Without one, examples are padded.
    dummy: Labelled  # A rank that has no examples runs the model on this.
    device: torch.device

    METRICS: ClassVar[tuple[str, ...]]

    @abstractmethod
    def _describe(self, logits: Tensor, top_k: int | None) -> dict[str, Any]: ...

    def denominators(self, examples: Sequence[Labelled]) -> dict[str, float]:
        return {"examples": len(examples)}

    def collate(self, examples: Sequence[Labelled]) -> LabelledBatch:
        targets = [self.classes.target(example.label) for example in examples]
        dtype = torch.float32 if self.classes.is_regression else torch.int64
        return LabelledBatch(self.inputs(examples), to_device(targets, self.device, dtype))

    def predict(
        self, model: Any, examples: Sequence[Labelled], top_k: int | None = None
    ) -> list[dict[str, Any]]:
        logits = logits_of(model, self.inputs(examples))[: len(examples)]
        return [self._describe(row, top_k) for row in logits.cpu()]

    def _logits(self, model: Any, batch: LabelledBatch) -> Tensor:
        return logits_of(model, batch.inputs)[: len(batch.targets)]  # [examples, classes]

    def inputs(self, examples: Sequence[Labelled]) -> PackedInputs | dict[str, Tensor]:
        rows, pad = examples or [self.dummy], self.model.config.pad_token_id
        if self.path:
            return PackedInputs.of(rows, self.model, self.path, self.device)
        padded = Padding.of(self.model, self.device)
        inputs = padded.masked_inputs([row.input_ids for row in rows], pad)
        if len(self.dummy.token_type_ids):
            inputs["token_type_ids"] = padded([row.token_type_ids for row in rows], 0)
        return inputs


def logits_of(model: Any, inputs: PackedInputs | dict[str, Tensor]) -> Tensor:
    logits = inputs.logits(model) if isinstance(inputs, PackedInputs) else model(**inputs).logits
    return logits.float()


class Classification(Labelling):
    METRICS = ("accuracy", "f1")

    def sums(self, model: Any, batch: LabelledBatch) -> Sums:
        logits = self._logits(model, batch)
        loss = {"examples": F.cross_entropy(logits, batch.targets, reduction="sum")}
        if model.training:
            hits = logits.argmax(1) == batch.targets
            return Sums(loss, {"accuracy": torch.stack([hits, torch.ones_like(hits)]).sum(1)})
        count = len(self.classes.names)
        # Both are [examples, classes].
        said, true = F.one_hot(logits.argmax(1), count), F.one_hot(batch.targets, count)
        return Sums(loss, {"hits": (said * true).sum(0), "said": said.sum(0), "true": true.sum(0)})

    def compute_metrics(self, metrics: Mapping[str, Sequence[float]]) -> Metrics:
        if "hits" not in metrics:
            return super().compute_metrics(metrics)
        hits, said, true = (np.array(metrics[name]) for name in ("hits", "said", "true"))
        seen = said + true > 0
        f1 = np.mean(2 * hits[seen] / (said + true)[seen])
        return {"accuracy": float(hits.sum() / true.sum()), "f1": float(f1)}

    def _describe(self, logits: Tensor, top_k: int | None) -> dict[str, Any]:
        scores, numbers = logits.softmax(0).sort(descending=True, stable=True)
        kept = slice(1 if top_k is None else top_k or None)  # 0 lists every class.
        ranked = zip(numbers[kept].tolist(), scores[kept].tolist(), strict=True)
        top = [{"label": self.classes.names[number], "score": score} for number, score in ranked]
        best = {"prediction": top[0]["label"], "score": top[0]["score"]}
        return best if top_k is None else best | {"top_classes": top}


class Regression(Labelling):
    METRICS = ("mse", "mae", "pearson")

    def sums(self, model: Any, batch: LabelledBatch) -> Sums:
        values = self._logits(model, batch)[:, 0]
        loss = {"examples": F.mse_loss(values, batch.targets, reduction="sum")}
        if model.training:
            return Sums(loss)
        x, y = values.double(), batch.targets.double()
        moments = [torch.ones_like(x), (x - y).square(), (x - y).abs(), x, y, x * x, y * y, x * y]
        return Sums(loss, {"moments": torch.stack(moments).sum(1)})

    def compute_metrics(self, metrics: Mapping[str, Sequence[float]]) -> Metrics:
        if not metrics:
            return {}
        count, *sums = metrics["moments"]
        mse, mae, x, y, xx, yy, xy = (total / count for total in sums)
        spread = (xx - x * x) * (yy - y * y)
        pearson = (xy - x * y) / math.sqrt(spread) if spread > 0 else math.nan
        return {"mse": mse, "mae": mae, "pearson": pearson}

    def _describe(self, logits: Tensor, top_k: int | None) -> dict[str, Any]:
        return {"prediction": logits.item()}


@register_task
class ClassificationSpec(TaskSpec):
    name = "classification"
    encoder: ClassVar[type[Encoder]] = LabelledEncoder
    implied_by: ClassVar[tuple[str, ...]] = (
        *options_in("Classification"),
        "label_column",
        "text_pair_column",
    )
    options: ClassVar[tuple[str, ...]] = (*implied_by, "top_k", "fused_kernels")
    model_kind, peft_task_type = "a model that transformers can classify with", "SEQ_CLS"
    is_classifier, generates = True, False

    def recognises_model(self, source: ModelSource) -> bool:
        return bool(source.classes)

    def recognises_row(self, fields: Any, options: RunConfig, is_encoder: bool) -> bool:
        texts = [(options.text_column.strip().lower(),)] if options.text_column else TEXT_COLUMNS
        others = {name: fields[name] for name in fields.keys() - {"text", *texts[0]}}
        has_text = any(fields.keys() >= set(columns) for columns in texts)
        is_labelled = has_text and (is_encoder or "label" in fields)
        return is_labelled and not Recogniser(options).is_row(others)

    def is_default_for(self, is_encoder: bool) -> bool:
        return is_encoder

    def make_encoder(self, source: ModelSource, options: RunConfig, **own: Any) -> Encoder:
        asked = Classes(options.class_names) if options.class_names else None
        own |= {"models_own": source.classes, "counts_stops": source.config.is_encoder_decoder}
        classes = REGRESSION if options.problem_type == "regression" else asked
        return super().make_encoder(source, options, classes=classes, **own)

    def check_model(self, spec: ModelSpec, is_trained: bool) -> None:
        name, config, classes = spec.source.name, spec.source.config, spec.source.classes
        if getattr(config, "summary_type", "") == "last":
            raise UserError(f"{name} would classify a row by its padding\nName another model.")
        if not is_trained:
            return
        if not classes:
            raise UserError(f"{name} has no head to classify with\nTrain it first, or set --task.")
        if config.problem_type == "multi_label_classification":
            raise UserError(f"{name} gives a row several labels\nName a single-label model.")
        if classes.is_regression and spec.options.top_k is not None:
            raise UserError(f"{name} predicts a number, and has no classes\nLeave --top_k out.")

    def metrics(self, spec: ModelSpec) -> Sequence[str]:
        return (Regression if _classes(spec).is_regression else Classification).METRICS

    def describe(self, spec: ModelSpec) -> str:
        classes = _classes(spec)
        if classes.is_regression:
            return "regression"
        return f"{self.name}, {len(classes.names)} classes"

    def model_classes(self, config: Any) -> Sequence[str]:
        return ["SequenceClassification"]

    def build(self, context: TaskContext) -> CollatingTask:
        model, classes = context.model, _classes(context.spec)
        tokens = context.spec.source.tokenizer("a")
        takes_types = "token_type_ids" in inspect.signature(model.forward).parameters
        types = tokens.get("token_type_ids", ()) if takes_types else ()
        dummy = Labelled(np.array(tokens["input_ids"]), np.array(types))
        kind = Regression if classes.is_regression else Classification
        return kind(classes, model, context.path, dummy, context.device)

    def flop_counter(self, spec: ModelSpec, model: Any) -> Callable[[Sequence[Any]], float]:
        return ClassifierFlops(model, is_causal=not spec.source.is_encoder)

    def trace_sample(
        self, corpus: Corpus, path: ForwardPath | None, tokens: Callable[[int], Any]
    ) -> TraceSample:
        ids, cpu = tokens(corpus.shape.longest), torch.device("cpu")

        def loss(model: Any) -> Tensor:
            if path is None:
                return logits_of(model, Padding(cpu).masked_inputs([ids], 0)).sum()
            example = Labelled(ids, ids[:0])
            return logits_of(model, PackedInputs.of([example], model, path, cpu)).sum()

        return loss, len(ids), 1

    def plain_losses(self, plain: PlainModel, example: Any) -> Tensor:
        classes, inputs = _classes(plain.spec), {"input_ids": plain.row(example.input_ids)}
        if example.token_type_ids.any():
            inputs["token_type_ids"] = plain.row(example.token_type_ids)
        logits, target = plain.forward(**inputs).logits.float(), classes.target(example.label)
        if classes.is_regression:
            return torch.square(logits[:, 0] - target)
        return -torch.log_softmax(logits, 1)[:, int(target)]


def _classes(spec: ModelSpec) -> Classes:
    assert spec.classes is not None
    return spec.classes
