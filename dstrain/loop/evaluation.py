"""Scoring a model on whole data sets. Every example counts once, on any layout."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from dstrain.core.distributed.metric_reducer import Tally, add_into
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.protocols import Callback, Feed, Inference, Metrics, Progress, Task


@dataclass(frozen=True)
class Evaluation:
    task: Task
    engine: Inference
    feeds: Mapping[str, Feed]  # by the prefix of their metrics
    ranks: Ranks
    weights: Callable[[], AbstractContextManager[Any]] = nullcontext  # puts them in place

    def __call__(self, progress: Progress, callbacks: Sequence[Callback] = ()) -> Metrics:
        def tell(hook: str, *arguments: Any) -> None:
            for callback in callbacks:
                getattr(callback, hook)(progress, *arguments)

        if not self.feeds:
            return {}
        with self.weights():
            tell("on_evaluate_start")
            metrics = {
                f"{prefix}_{name}": value
                for prefix, feed in self.feeds.items()
                for name, value in self._score(feed, tell).items()
            }
            tell("on_evaluate", metrics)
        return metrics

    def _score(self, feed: Feed, tell: Callable[..., None]) -> Metrics:
        losses: dict[str, Tensor] = {}
        metrics: dict[str, Tensor] = {}
        totals: Counter[str] = Counter()
        for step in feed:
            totals.update(step.totals)
            for batch in step.micro_batches:
                tell("on_evaluate_batch_start", batch)
                sums = self.engine.infer(partial(self.task.sums, batch=batch))
                tell("on_evaluate_batch", batch)
                add_into(losses, sums.losses)
                add_into(metrics, sums.metrics)
        (loss,) = self.ranks.sum([sum(losses[name] / totals[name] for name in losses)])
        figures = self.task.figures(Tally(self.ranks)(metrics))
        return {"loss": loss, **figures} if losses else figures
