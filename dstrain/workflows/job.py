"""A run that has been planned and checked, and the parts that depend on what it trains."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.checkpoint.runs.identity import check_resumable, identify
from dstrain.checkpoint.runs.resume import Start
from dstrain.config.planning.advice import refusal
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError, first_line
from dstrain.core.logs.messages import notice
from dstrain.core.protocols import BatchLoader, Callback, Stateful, TrainModule
from dstrain.engines.base import BaseEngine
from dstrain.loop.evaluation import Evaluation
from dstrain.workflows.preflight import is_installed, plan_for

_OPTIONAL_TRACKERS = {"tensorboard": "TensorBoard", "mlflow": "MLflow", "trackio": "Trackio"}


@dataclass(frozen=True)
class Subject:
    """The model and the data of a run, as far as they are known without loading weights."""

    model_name: str
    fingerprints: dict[str, Any]  # A resume compares them with its checkpoint's.
    evaluation_fingerprint: str
    data_summary: str
    monitored_by_default: str  # The metric that picks the best checkpoint.
    metrics: Sequence[str] = ()  # All that an evaluation gives, if that is known beforehand.
    max_length: int | None = None
    always_keeps_best: bool = False


@dataclass(frozen=True)
class Job:
    subject: Subject
    plan_inputs: PlanInputs
    plan: Plan
    identity: dict[str, Any]
    folder: RunFolder
    start: Start
    ranks: Ranks
    deadline: float | None

    @classmethod
    def open(
        cls,
        plan_inputs: Callable[[Start], PlanInputs],
        describe: Callable[[], Subject],
        folder: RunFolder,
        start: Start,
        ranks: Ranks,
        began: float,
        must_fit: bool,
    ) -> Self:
        """Plan a run from `start`. One that cannot fit is refused before `describe` downloads."""
        with ranks.sync_errors():
            plan = plan_for(facts := plan_inputs(start))
            has_steps_left = start.position.step < plan.total_steps
            if must_fit and has_steps_left and (error := refusal(plan, facts)):
                if not plan.options.ignore_memory_estimate:
                    raise error
                notice(f"by the estimate, {first_line(error)}")
        subject, max_time = describe(), plan.options.max_time
        identity, deadline = identify(plan) | subject.fingerprints, max_time and began + max_time
        return cls(subject, facts, plan, identity, folder, start, ranks.on(plan.mesh), deadline)

    def check_may_run(self) -> None:
        """Refuse a checkpoint or an output folder that belongs to another run."""
        options, checkpoint = self.plan.options, self.start.checkpoint
        for name in filter(options.report_to.__contains__, _OPTIONAL_TRACKERS):
            if not self.ranks.on_main(partial(is_installed, name)):
                raise UserError(
                    f"--report_to {name} needs {_OPTIONAL_TRACKERS[name]}, which is not installed\n"
                    f"Install it with `pip install {name}`, or as dstrain's {name} extra."
                )
        if checkpoint and not checkpoint.is_imported:
            for text in check_resumable(checkpoint.run, self.identity, options, checkpoint.folder):
                notice(text)
        self.ranks.on_main(lambda: self.folder.check_same_run(self.identity, self.start))


@dataclass(frozen=True)
class Workload:
    """The loaded models with their tasks and data: all that the loop is built around."""

    modules: Mapping[str, TrainModule[BaseEngine]]
    loader: BatchLoader
    evaluation: Evaluation
    assets: Mapping[str, bytes]
    extras: Mapping[str, object]  # Further callbacks and state, by the name they are stored under.
    user_callbacks: Sequence[Callback] = ()
    unit: str = "tokens"  # What the size of a step counts.
    logs_each_epoch: bool = False
    seconds_between_lines: float = 0  # On the console.
    statefuls: dict[str, Stateful] = field(default_factory=dict)  # `build_loop` fills it in.
