"""A run that is ready to be built, and the parts that depend on what it trains."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.checkpoint.runs.resume import Start
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.protocols import BatchLoader, Callback, Entry, Schedule, Stateful, Task
from dstrain.engines.base import BaseEngine
from dstrain.loop.evaluation import Evaluation


@dataclass(frozen=True)
class Job:
    """A run that has been checked in every way that needs no weights in memory."""

    model_name: str
    plan: Plan
    identity: dict[str, Any]
    folder: RunFolder
    start: Start
    ranks: Ranks
    deadline: float | None
    metrics: Sequence[str] | None  # that an evaluation gives, if that is known beforehand
    evaluation_fingerprint: str
    data_summary: str
    max_length: int | None = None
    watched_by_default: str = "eval_loss"


@dataclass(frozen=True)
class Trainee:
    task: Task
    engine: BaseEngine
    frozen: Callable[[], Iterable[Entry]]
    schedule: Schedule


@dataclass(frozen=True)
class Workload:
    trainees: Mapping[str, Trainee]
    loader: BatchLoader
    evaluation: Evaluation
    assets: Mapping[str, bytes]
    extras: Mapping[str, object]  # further callbacks and state, by name
    user_callbacks: Mapping[str, Callback] = field(default_factory=dict)
    unit: str = "tokens"  # what the feed counts
    statefuls: dict[str, Stateful] = field(default_factory=dict)  # filled in with the loop's
