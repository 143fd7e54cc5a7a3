"""The user's own optimizer and scheduler, from their factories."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.planning.run_plan import Plan
from dstrain.core.errors import UserError, metric_in
from dstrain.core.logs.messages import notice
from dstrain.core.protocols import GROUP, GROUPS, Callback, Metrics, Progress, Schedule, Stateful
from dstrain.engines.optim.optimizers import parameter_groups


def is_optimizer_class(factory: Any) -> bool:
    kind = factory.func if isinstance(factory, functools.partial) else factory
    return isinstance(kind, type) and issubclass(kind, Optimizer)


def make_optimizer(factory: Callable[..., Optimizer], model: nn.Module, plan: Plan) -> Optimizer:
    """A function gets the model. A class gets dstrain's two groups and learning rate."""
    if is_optimizer_class(factory):
        given = getattr(factory, "keywords", {})
        groups = parameter_groups(model, given.get("weight_decay", plan.options.weight_decay))
        optimizer = factory(groups, **{"lr": plan.options.learning_rate} | given)
    else:
        optimizer = factory(model)
    if not isinstance(optimizer, Optimizer):
        raise UserError("the optimizer's factory does not return an optimizer\nMend it.")
    trained = {parameter for parameter in model.parameters() if parameter.requires_grad}
    held = set()
    for group in optimizer.param_groups:
        group["params"] = [parameter for parameter in group["params"] if parameter in trained]
        held.update(group["params"])
    if not held:
        raise UserError(
            "the optimizer has none of the model's weights\nUse the model that its factory gets."
        )
    for parameter in trained - held:
        parameter.requires_grad_(False)
    if plan.backend == "deepspeed":
        _check_shardable(type(optimizer).__name__)
    return optimizer


def number_groups(optimizer: Optimizer) -> Optimizer:
    """Return a twin for schedules to work on: ZeRO rearranges the real one's groups."""
    for number, group in enumerate(optimizer.param_groups):
        group[GROUP] = number
    groups = [group | {"params": [torch.zeros(1)]} for group in optimizer.param_groups]
    for group in groups:
        group.pop("param_names", None)
    return _Twin(groups, dict(optimizer.defaults))


def scaled_by_group(schedule: Schedule, peak: float, twin: Optimizer) -> Schedule:
    """dstrain's schedule as a factor on the rate that each of the user's groups has."""
    rates = [float(group["lr"]) for group in twin.param_groups]
    return _ByGroup(schedule, peak, rates)


@dataclass
class _ByGroup(Callback):
    schedule: Any
    peak: float
    rates: list[float]

    def __call__(self, updates: int) -> dict[str, Any]:
        common = self.schedule(updates)
        groups = [{"lr": rate * common["lr"] / self.peak} for rate in self.rates]
        return {**common, **groups[0], GROUPS: groups}

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        if isinstance(self.schedule, Callback):
            self.schedule.on_evaluate(progress, metrics)

    def state_dict(self) -> dict[str, Any]:
        return dict(self.schedule.state_dict()) if isinstance(self.schedule, Stateful) else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self.schedule.load_state_dict(state)


@dataclass
class UsersSchedule(Callback):
    """A torch scheduler. A resume steps it again, so none of its state needs storing."""

    scheduler: Any
    interval: str  # "step", "epoch", or a metric's name
    epochs: int = 0
    values: list[float] = field(default_factory=list)
    _updates: int = 0

    @classmethod
    def of(
        cls, factory: Any, twin: Optimizer, interval: str | None, watched: str
    ) -> "UsersSchedule":
        scheduler = factory(twin)
        if not hasattr(scheduler, "step") or getattr(scheduler, "optimizer", twin) is not twin:
            raise UserError(
                "the scheduler's factory does not return a scheduler of the optimizer it is given\n"
                "Fix it."
            )
        follows_metric = isinstance(scheduler, ReduceLROnPlateau)
        interval = interval or (watched if follows_metric else "step")
        is_torchs = type(scheduler).__module__.startswith("torch.")
        if is_torchs and follows_metric == (interval in ("step", "epoch")):
            fix = "an evaluation metric" if follows_metric else "step or epoch"
            raise UserError(
                f"{type(scheduler).__name__} cannot step by {interval}\n"
                f"Set scheduler_interval to {fix}."
            )
        twin.step()  # or torch warns that the scheduler steps first
        scheduler.optimizer = twin
        return cls(scheduler, interval)

    def __call__(self, updates: int) -> dict[str, Any]:
        while self.interval == "step" and self._updates < updates:
            self.scheduler.step()
            self._updates += 1
        groups = [_settings(group) for group in self.scheduler.optimizer.param_groups]
        return {"lr": float(groups[0]["lr"]), GROUPS: groups}

    def on_epoch_end(self, progress: Progress) -> None:
        self.load_state_dict({"epochs": 1, "values": []})

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        if self.interval not in ("step", "epoch") and progress.step:
            name = f"eval_{self.interval.removeprefix('eval_')}"
            self.load_state_dict({"epochs": 0, "values": [metric_in(metrics, name)]})

    def state_dict(self) -> dict[str, Any]:
        return {"epochs": self.epochs, "values": self.values}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Go through these events, which are then part of the state."""
        for _ in range(state["epochs"] if self.interval == "epoch" else 0):
            self.scheduler.step()
        for value in state["values"]:
            self.scheduler.step(value)
        self.epochs, self.values = self.epochs + state["epochs"], self.values + state["values"]


class _Twin(Optimizer):
    def step(self, closure: Any = None) -> Any:
        return None


def _settings(group: Mapping[str, Any]) -> dict[str, Any]:
    return {key: group[key] for key in ("lr", "momentum", "betas", "weight_decay") if key in group}


def _check_shardable(name: str) -> None:
    kind = OPTIMIZERS.get(name.lower().removeprefix("fused").removeprefix("deepspeedcpu"))
    if kind is None:
        notice(f"ZeRO hands {name} flat shards, which is right only if it works element by element")
    elif kind.needs_full_tensors:
        raise UserError(
            f"{name} {kind.needs_full_tensors}, so ZeRO's flat shards would change its "
            "mathematics\nUse ds_config zero0 or backend ddp, or another optimizer."
        )
