"""The user's own modules on their engines, and their workload."""

import contextlib
import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import say
from dstrain.core.protocols import MODEL, Inference, Progress, Schedule, TrainModule
from dstrain.core.run_files import EPOCHS
from dstrain.core.seeding import seed_everything
from dstrain.core.tensors import full_shape
from dstrain.engines.base import BaseEngine
from dstrain.engines.optim.schedules import make_schedule
from dstrain.loop.callbacks.epochs import Epochs
from dstrain.loop.evaluation import Evaluation
from dstrain.models.converters import freeze
from dstrain.models.layers import checkpoint_activations
from dstrain.workflows.build import build_backend, build_engine, watched_metric
from dstrain.workflows.job import Job, Workload
from dstrain.workflows.trainer.custom.batch_loaders import EvaluationLoader, Loading, TrainingLoader
from dstrain.workflows.trainer.custom.losses import OwnLoss, Supervised
from dstrain.workflows.trainer.custom.norms import BatchNorms
from dstrain.workflows.trainer.custom.optimizing import (
    UsersSchedule,
    make_optimizer,
    number_groups,
    scaled_by_group,
)
from dstrain.workflows.trainer.custom.recipe import Recipe
from dstrain.workflows.trainer.custom.splits import Split
from dstrain.workflows.trainer.custom.task import Task
from dstrain.workflows.trainer.custom.task_wrapper import TaskWrapper


def build_model(recipe: Recipe, plan: Plan, ranks: Ranks) -> nn.Module:
    """The one module, or a ModuleDict of several."""
    if recipe.has_phases and plan.sharding.shards_weights:
        raise UserError(
            "several models cannot be trained on ZeRO-3, since each needs the others whole\n"
            "Use stage 2 or lower."
        )
    models: dict[str, nn.Module] = {}
    for name, model in recipe.models.items():
        if not isinstance(model, nn.Module):
            backend = build_backend(plan, ranks)
            torch.manual_seed(plan.options.seed + len(models))
            model = backend.build(model)
        if not isinstance(model, nn.Module):
            raise UserError(f"the function for {name} does not return a module\nMend it.")
        is_sharded = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
        if is_sharded and model is recipe.models[name]:
            raise UserError(
                "this model is still sharded by another Trainer\n"
                "Take that Trainer's cpu_model(), or build a new one."
            )
        models[name] = model if is_sharded else model.float()
    whole = nn.ModuleDict(models) if recipe.has_phases else models[MODEL]
    if len(list(whole.parameters())) < sum(len(list(one.parameters())) for one in models.values()):
        raise UserError("the models share a weight\nGive it to the one that trains it.")
    if plan.options.freeze:
        freeze(whole, plan.options.freeze)
    for model in models.values():
        checkpoint_activations(model, plan.tradeoffs)
    return whole


def without_weights(model: nn.Module) -> nn.Module:
    """A copy to be filled later. Take it before an engine puts its hooks on the model."""
    blanks = {
        id(p): nn.Parameter(torch.empty(full_shape(p), device="meta"), p.requires_grad)
        for p in model.parameters()
    }
    return copy.deepcopy(model, blanks)


class PreparedModules:
    def __init__(
        self, recipe: Recipe, model: nn.Module, plan: Plan, ranks: Ranks, trains: bool
    ) -> None:
        self._recipe, self._model, self._plan, self._ranks = recipe, model, plan, ranks
        self.models = dict(model.named_children()) if recipe.has_phases else {MODEL: model}
        self.engines: dict[str, BaseEngine] = {}
        self._blank_optimizers: dict[str, Any] = {}
        is_cast = plan.backend == "deepspeed" and plan.precision != "fp32"
        self._norms = BatchNorms(model, plan.options.sync_batchnorm, is_cast)
        backend = build_backend(plan, ranks)
        for name, one in self.models.items() if trains else ():
            if not any(parameter.requires_grad for parameter in one.parameters()):
                raise UserError(f"{name} has no weight to train\nKeep it in your Task instead.")
            factory = recipe.factory("optimizer", name)
            make = (
                partial(make_optimizer, factory, plan=plan) if factory else backend.make_optimizer
            )
            optimizer = make(backend.place(one))
            self._blank_optimizers[name] = number_groups(optimizer)
            kernel = type(optimizer).__name__ if factory else backend.optimizer_kernel
            schedule = (
                "your" if recipe.factory("scheduler", name) else plan.options.lr_scheduler_type
            )
            rate = plan.describe_rate(optimizer.param_groups[0]["lr"] if factory else None)
            say(f"Optimizer  {kernel}, {schedule} schedule, lr {rate}")
            self.engines[name] = build_engine(backend, one, plan, optimizer)
        self._gather = backend.gather
        first = next(iter(self.engines.values()), None)
        self.inference: Inference = first or backend.inference(model)
        for parameter in model.parameters() if not (first or plan.sharding.shards_weights) else ():
            dist.broadcast(parameter.detach(), src=0)  # as a training engine would
        self._task, self._dtype = self._users_task()
        self.loading = Loading(self._task, ranks, plan.options.seed)

    def task(self, phase: str | None = None) -> TaskWrapper:
        return TaskWrapper(
            self._task, self._model, self._recipe.metrics, self._dtype, phase, self._norms
        )

    def evaluation(
        self, splits: Sequence[Split], progress: Progress, is_capped: bool
    ) -> Evaluation:
        cap = self._plan.evaluation_limit if is_capped else None
        loaders = {metric_prefix(split): self.loader(split, progress, cap) for split in splits}
        return Evaluation(self.task(), self.inference, loaders, self._ranks, self.as_exported)

    def loader(
        self, split: Split, progress: Progress, limit: int | None = None
    ) -> EvaluationLoader:
        size = self._plan.options.per_device_eval_batch_size or self._plan.batch.micro_size
        return EvaluationLoader(split, self.loading, size, limit, progress)

    @contextlib.contextmanager
    def as_exported(self) -> Iterator[None]:
        """With the averaged weights, and with rank 0's batch statistics, which are those saved."""
        for buffer in self._model.buffers() if self._ranks.size > 1 else ():
            dist.broadcast(buffer, src=0)
        for metric in self._recipe.metrics.values():
            getattr(metric, "reset", lambda: None)()
        seed_everything(self._plan.options.seed, "evaluation", self._ranks.mesh.data.rank)
        with contextlib.ExitStack() as stack:
            for module in self._model.modules():  # the user may keep some out of training mode
                stack.callback(setattr, module, "training", module.training)
            for engine in self.engines.values():
                stack.enter_context(engine.averaged())
            yield

    def workload(
        self, job: Job, training: Sequence[Split], tests: Sequence[Split], progress: Progress
    ) -> Workload:
        batch = job.plan.batch
        loader = TrainingLoader(
            training,
            self.loading,
            batch.global_size,
            batch.micro_size,
            job.plan.total_steps,
            job.start.position,
        )
        modules = {
            name: TrainModule(
                self.task(name), engine, self._schedule(name, job), engine.frozen_state
            )
            for name, engine in self.engines.items()
        }
        return Workload(
            modules,
            loader,
            self.evaluation(tests, progress, is_capped=True),
            _assets(self._model),
            {"epochs": Epochs(job.folder.path / EPOCHS) if job.ranks.is_main else None},
            self._recipe.callbacks,
            unit="examples",
            logs_each_epoch=True,
            seconds_between_lines=5,  # A small module takes thousands of steps a second.
        )

    def weights(self) -> dict[str, torch.Tensor]:
        """Every parameter of the model as the user sees it, whole and on the CPU."""
        weights = {}
        for name, parameter in () if self.engines else self._model.named_parameters():
            with self._gather(parameter):
                weights[name] = parameter.detach().to("cpu", copy=True)
        for model, engine in self.engines.items():
            prefix = f"{model}." if self._recipe.has_phases else ""
            weights |= {prefix + name: whole for name, whole in engine.weights().items()}
        return weights

    def close(self) -> None:
        self._norms.remove()
        for engine in self.engines.values():
            engine.close()

    def _schedule(self, name: str, job: Job) -> Schedule:
        twin, (metric, is_up) = copy.deepcopy(self._blank_optimizers[name]), watched_metric(job)
        if factory := self._recipe.factory("scheduler", name):
            schedule = UsersSchedule.of(factory, twin, self._recipe.scheduler_interval, metric)
            if (
                schedule.interval not in ("step", "epoch")
                and not job.subject.evaluation_fingerprint
            ):
                raise UserError(f"the scheduler follows {schedule.interval}\nGive eval_data.")
            return schedule
        ours = make_schedule(job.plan, metric, is_up)
        if self._recipe.factory("optimizer", name):
            return scaled_by_group(ours, job.plan.options.learning_rate or 1.0, twin)
        return ours

    def _users_task(self) -> tuple[Task, torch.dtype | None]:
        """The task, and the dtype that batches must be cast to for it."""
        loss, metrics = self._recipe.loss, self._recipe.metrics
        floats = (p.dtype for p in self._model.parameters() if p.is_floating_point())
        dtype = next(floats, torch.float32)
        for part in (loss, *metrics.values()):
            if isinstance(part, nn.Module):
                part.to(self._ranks.device)
        if isinstance(loss, Task):
            return loss, dtype
        return (
            (Supervised(loss, metrics, dtype), None)
            if loss
            else (OwnLoss(self._model, metrics), dtype)
        )


def metric_prefix(split: Split) -> str:
    return "eval" if split.name == "eval" else f"eval_{split.name}"


def _assets(model: Any) -> Mapping[str, bytes]:
    """A Hugging Face model is exported with its config, so that `from_pretrained` loads it."""
    if not hasattr(model, "save_pretrained") or hasattr(model, "peft_config"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        return {"config.json": Path(folder, "config.json").read_bytes()}
