"""A run that is ready to be built, and the parts that depend on what it trains."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dstrain.distributed.ranks import Ranks
from dstrain.planning.plan import Plan
from dstrain.protocols import Engine, Entry, Feed, Task
from dstrain.runs.folder import RunFolder
from dstrain.runs.resume import Start


@dataclass(frozen=True)
class Job:
    """A run that has been checked in every way that needs no weights in memory."""

    plan: Plan
    identity: dict[str, Any]
    folder: RunFolder
    start: Start
    ranks: Ranks
    deadline: float | None
    metrics: Sequence[str]  # that an evaluation gives
    evaluation_fingerprint: str


@dataclass(frozen=True)
class Workload:
    task: Task
    engine: Engine
    feed: Feed
    eval_feeds: Mapping[str, Feed]
    assets: Mapping[str, bytes]
    frozen: Callable[[], Iterable[Entry]]
    extras: Mapping[str, object]  # further callbacks and state, by name
