"""Giving a text, or a pair of texts, a class or a number."""

import math
from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.core.protocols import CollatingTask, Metrics, Sums
from dstrain.core.transfer import to_device
from dstrain.data.classes import Classes
from dstrain.data.examples import Labelled
from dstrain.models.tasks.padding import masked_inputs, padded


@dataclass(frozen=True)
class LabelledBatch:
    inputs: dict[str, Tensor]
    targets: Tensor  # none in a filler


@dataclass(frozen=True)
class _Labelling(CollatingTask):
    classes: Classes
    pad_token_id: int
    dummy: Labelled  # an input that the model accepts
    device: torch.device

    METRICS: ClassVar[tuple[str, ...]]

    @abstractmethod
    def _describe(self, logits: Tensor, top_k: int | None) -> dict[str, Any]: ...

    def denominators(self, examples: Sequence[Labelled]) -> dict[str, float]:
        return {"examples": len(examples)}

    def collate(self, examples: Sequence[Labelled]) -> LabelledBatch:
        targets = [self.classes.target(example.label) for example in examples]
        dtype = torch.float32 if self.classes.is_regression else torch.int64
        return LabelledBatch(self._inputs(examples), to_device(targets, self.device, dtype))

    def predict(
        self, model: Any, examples: Sequence[Labelled], top_k: int | None = None
    ) -> list[dict[str, Any]]:
        logits = model(**self._inputs(examples)).logits[: len(examples)].float()
        return [self._describe(row, top_k) for row in logits.cpu()]

    def _logits(self, model: Any, batch: LabelledBatch) -> Tensor:
        logits: Tensor = model(**batch.inputs).logits[: len(batch.targets)].float()
        return logits

    def _inputs(self, examples: Sequence[Labelled]) -> dict[str, Tensor]:
        rows = examples or [self.dummy]
        inputs = masked_inputs([row.input_ids for row in rows], self.pad_token_id, self.device)
        if len(self.dummy.token_type_ids):
            inputs["token_type_ids"] = padded([row.token_type_ids for row in rows], 0, self.device)
        return inputs


class Classification(_Labelling):
    METRICS = ("accuracy", "f1")

    def sums(self, model: Any, batch: LabelledBatch) -> Sums:
        logits = self._logits(model, batch)
        loss = {"examples": F.cross_entropy(logits, batch.targets, reduction="sum")}
        if model.training:
            hits = logits.argmax(1) == batch.targets
            return Sums(loss, {"accuracy": torch.stack([hits, torch.ones_like(hits)]).sum(1)})
        count = len(self.classes.names)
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
        kept = slice(1 if top_k is None else top_k or None)  # 0 lists every class
        top = [
            {"label": self.classes.names[number], "score": score}
            for number, score in zip(numbers[kept].tolist(), scores[kept].tolist(), strict=True)
        ]
        best = {"prediction": top[0]["label"], "score": top[0]["score"]}
        return best if top_k is None else best | {"top_classes": top}


class Regression(_Labelling):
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
