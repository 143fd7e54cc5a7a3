"""Scoring a model on whole data sets. Every example counts once, on any layout."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from torch import Tensor

from dstrain.distributed.ranks import Ranks
from dstrain.distributed.tally import Tally, add_into
from dstrain.protocols import Feed, Inference, Metrics, Task


@dataclass(frozen=True)
class Evaluation:
    task: Task
    engine: Inference
    feeds: Mapping[str, Feed]  # by the prefix of their metrics
    ranks: Ranks

    def __call__(self) -> Metrics:
        return {
            f"{prefix}_{name}": value
            for prefix, feed in self.feeds.items()
            for name, value in self._score(feed).items()
        }

    def _score(self, feed: Feed) -> Metrics:
        losses: dict[str, Tensor] = {}
        metrics: dict[str, Tensor] = {}
        totals: Counter[str] = Counter()
        for step in feed:
            totals.update(step.totals)
            for batch in step.micro_batches:
                sums = self.engine.infer(partial(self.task.sums, batch=batch))
                add_into(losses, sums.losses)
                add_into(metrics, sums.metrics)
        (loss,) = self.ranks.sum([sum(losses[name] / totals[name] for name in losses)])
        return {"loss": loss, **self.task.figures(Tally(self.ranks)(metrics))}
