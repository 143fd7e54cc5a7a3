"""Evaluates a model on entire data sets. Every example counts once, on any layout."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from dstrain.core.distributed.metric_reducer import MetricReducer, add_into
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.protocols import BatchLoader, Callback, Inference, Metrics, Progress, Task


@dataclass(frozen=True)
class Evaluation:
    task: Task
    engine: Inference
    loaders: Mapping[str, BatchLoader]  # by the prefix of their metrics
    ranks: Ranks
    weights: Callable[[], AbstractContextManager[Any]] = nullcontext  # swaps in other weights
    of_text: Callable[[], Metrics] = dict  # It scores generated text.

    def __call__(self, progress: Progress, callbacks: Sequence[Callback] = ()) -> Metrics:
        def call_hook(hook: str, *arguments: Any) -> None:
            for callback in callbacks:
                getattr(callback, hook)(progress, *arguments)

        if not self.loaders:
            return {}
        with self.weights():
            call_hook("on_evaluate_start")
            metrics = {
                f"{prefix}_{name}": value
                for prefix, loader in self.loaders.items()
                for name, value in self._score(loader, call_hook).items()
            }
            metrics |= self.of_text()
            call_hook("on_evaluate", metrics)
        return metrics

    def _score(self, loader: BatchLoader, call_hook: Callable[..., None]) -> Metrics:
        losses: dict[str, Tensor] = {}
        metrics: dict[str, Tensor] = {}
        totals: Counter[str] = Counter()
        for step in loader:
            totals.update(step.totals)
            for batch in step.micro_batches:
                call_hook("on_evaluate_batch_start", batch)
                sums = self.engine.infer(partial(self.task.sums, batch=batch))
                call_hook("on_evaluate_batch", batch)
                add_into(losses, sums.losses)
                add_into(metrics, sums.metrics)
        share = sum(losses[name] / totals[name] for name in losses)
        (loss,) = self.ranks.all_reduce([share], self.ranks.mesh.data)
        computed = self.task.compute_metrics(MetricReducer(self.ranks)(metrics))
        return {"loss": loss, **computed} if losses else computed
