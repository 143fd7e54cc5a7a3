"""A schedule gives the learning rate as a function of the step, the same on every backend."""

from collections.abc import Mapping
from typing import Any

import torch
import transformers
from pydantic import TypeAdapter, ValidationError

from dstrain.config.planning.run_plan import Plan
from dstrain.config.schedule_kinds import PLATEAU, SCHEDULES
from dstrain.config.spellings import reason_of
from dstrain.core.errors import UserError, first_line, metric_in
from dstrain.core.protocols import Callback, Metrics, Progress, Schedule
from dstrain.engines.optim import deepspeed_schedules


class Plateau(Callback):
    """This wraps ReduceLROnPlateau, the one schedule that follows a metric and so has state."""

    def __init__(self, peak: float, metric: str, arguments: Mapping[str, Any]) -> None:
        self._metric = metric
        self._optimizer = _stand_in_optimizer(peak)
        self._scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(self._optimizer, **arguments)

    def __call__(self, updates: int) -> dict[str, Any]:
        return {"lr": self._optimizer.param_groups[0]["lr"]}

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        self._scheduler.step(metric_in(metrics, self._metric))

    def state_dict(self) -> dict[str, Any]:
        counters = ("best", "num_bad_epochs", "cooldown_counter")
        return self(0) | {name: getattr(self._scheduler, name) for name in counters}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        counters = dict(state)
        self._optimizer.param_groups[0]["lr"] = counters.pop("lr")
        vars(self._scheduler).update(counters)


def make_schedule(
    plan: Plan, metric: str = "eval_loss", greater_is_better: bool = False
) -> Schedule:
    try:
        schedule = _construct(plan, metric, greater_is_better)
        for updates in (0, plan.warmup_steps, plan.total_steps - 1):
            schedule(updates)
    except ValidationError as error:
        detail = error.errors()[0]
        problem = f"{detail['loc'][0]} {reason_of(detail['msg'])}"
    except (ValueError, TypeError, ZeroDivisionError) as error:
        problem = first_line(error)
    else:
        return schedule
    raise UserError(
        f"the {plan.options.lr_scheduler_type} schedule refuses its arguments: {problem}\n"
        "Give them in --lr_scheduler_kwargs, or in scheduler.params of the DeepSpeed config."
    )


def _construct(plan: Plan, metric: str, greater_is_better: bool) -> Schedule:
    options = plan.options
    name, arguments = options.lr_scheduler_type, options.lr_scheduler_kwargs
    peak = options.learning_rate * plan.rate_factor
    if name == PLATEAU:
        return Plateau(peak, metric, {"mode": "max" if greater_is_better else "min"} | arguments)
    if SCHEDULES[name].from_deepspeed:
        run = {"peak": peak, "warmup": plan.warmup_steps, "total": plan.total_steps}
        adapter: TypeAdapter[Schedule] = TypeAdapter(getattr(deepspeed_schedules, name))
        return adapter.validate_python(run | arguments)
    (factor,) = transformers.get_scheduler(
        name, _stand_in_optimizer(peak), plan.warmup_steps, plan.total_steps, arguments
    ).lr_lambdas
    return lambda updates: {"lr": peak * factor(updates)}


def _stand_in_optimizer(learning_rate: float) -> torch.optim.Optimizer:
    return torch.optim.SGD([torch.zeros(1)], lr=learning_rate)
