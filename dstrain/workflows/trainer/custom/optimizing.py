"""The user's own optimizer and scheduler, from their factories."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.planning.run_plan import Plan
from dstrain.core.errors import UserError, metric_in
from dstrain.core.logs.messages import notice
from dstrain.core.protocols import GROUP, GROUPS, Callback, Metrics, Progress, Stateful
from dstrain.engines.optim.optimizers import parameter_groups


def is_optimizer_class(factory: Any) -> bool:
    kind = factory.func if isinstance(factory, functools.partial) else factory
    return isinstance(kind, type) and issubclass(kind, Optimizer)


def make_optimizer(factory: Callable[..., Optimizer], model: nn.Module, plan: Plan) -> Optimizer:
    """Call a function with the model, or a class with dstrain's parameter groups and lr."""
    if is_optimizer_class(factory):
        given = getattr(factory, "keywords", {})
        groups = parameter_groups(model, given.get("weight_decay", plan.options.weight_decay))
        optimizer = factory(groups, **{"lr": plan.options.learning_rate} | given)
    else:
        optimizer = factory(model)
    if not isinstance(optimizer, Optimizer):
        raise UserError("the optimizer's factory does not return an optimizer\nFix it.")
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
    """Number the groups, and return a dummy copy for schedulers: ZeRO regroups the real one."""
    for number, group in enumerate(optimizer.param_groups):
        group[GROUP] = number
    groups = [group | {"params": [torch.zeros(1)]} for group in optimizer.param_groups]
    for group in groups:
        group.pop("param_names", None)
    return _DummyOptimizer(groups, dict(optimizer.defaults))


@dataclass
class ScaledByGroup(Callback):
    """Apply dstrain's schedule as a factor on the learning rate of each of the user's groups."""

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
    """A torch scheduler. A resume replays its steps, so its own state is never stored."""

    scheduler: Any
    interval: str  # It is "step", "epoch", or a metric's name.
    epochs: int = 0
    values: list[float] = field(default_factory=list)
    _updates: int = 0

    @classmethod
    def of(cls, factory: Any, dummy: Optimizer, interval: str | None, monitored: str) -> Self:
        scheduler = factory(dummy)
        if not hasattr(scheduler, "step") or getattr(scheduler, "optimizer", dummy) is not dummy:
            raise UserError(
                "the scheduler's factory does not return a scheduler of the optimizer it is given\n"
                "Fix it."
            )
        follows_metric = isinstance(scheduler, ReduceLROnPlateau)
        interval = interval or (monitored if follows_metric else "step")
        is_torchs = type(scheduler).__module__.startswith("torch.")
        if is_torchs and follows_metric == (interval in ("step", "epoch")):
            fix = "an evaluation metric" if follows_metric else "step or epoch"
            raise UserError(
                f"{type(scheduler).__name__} cannot step by {interval}\n"
                f"Set scheduler_interval to {fix}."
            )
        dummy.step()  # Otherwise torch warns that the scheduler steps before the optimizer.
        scheduler.optimizer = dummy
        return cls(scheduler, interval)

    def __call__(self, updates: int) -> dict[str, Any]:
        while self.interval == "step" and self._updates < updates:
            self.scheduler.step()
            self._updates += 1
        groups = [
            {key: group[key] for key in ("lr", "momentum", "betas", "weight_decay") if key in group}
            for group in self.scheduler.optimizer.param_groups
        ]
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
        """Replay these epochs and metric values on the scheduler, and add them to the state."""
        if self.interval == "epoch":
            for _ in range(state["epochs"]):
                self.scheduler.step()
        for value in state["values"]:
            self.scheduler.step(value)
        self.epochs, self.values = self.epochs + state["epochs"], self.values + state["values"]


class _DummyOptimizer(Optimizer):
    def step(self, closure: Any = None) -> Any:
        return None


def _check_shardable(name: str) -> None:
    kind = OPTIMIZERS.get(name.lower().removeprefix("fused").removeprefix("deepspeedcpu"))
    if kind is None:
        notice(f"ZeRO gives {name} flat shards, which is right only if it works element by element")
    elif kind.needs_full_tensors:
        raise UserError(
            f"{name} {kind.needs_full_tensors}, so ZeRO's flat shards would change its "
            "mathematics\nUse ds_config zero0 or backend ddp, or another optimizer."
        )
