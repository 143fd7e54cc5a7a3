"""The user's own modules on their engines, and their workload."""

import contextlib
import copy
import tempfile
from collections.abc import Iterator, Mapping, Sequence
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
from dstrain.core.seeding import DrawingOnTheCPU, seed_everything
from dstrain.core.tensors import full_shape
from dstrain.engines.base import BaseEngine
from dstrain.engines.optim.schedules import make_schedule
from dstrain.loop.callbacks.epochs import Epochs
from dstrain.loop.evaluation import Evaluation
from dstrain.models.converters import freeze
from dstrain.models.layers import checkpoint_activations
from dstrain.workflows.build import Backend, build_backend, build_engine, monitored_metric
from dstrain.workflows.job import Job, Workload
from dstrain.workflows.trainer.custom import optimizing
from dstrain.workflows.trainer.custom.batch_loaders import EvaluationLoader, Loading, TrainingLoader
from dstrain.workflows.trainer.custom.losses import OwnLoss, Supervised
from dstrain.workflows.trainer.custom.norms import BatchNorms
from dstrain.workflows.trainer.custom.recipe import Recipe
from dstrain.workflows.trainer.custom.splits import Split
from dstrain.workflows.trainer.custom.task import Task
from dstrain.workflows.trainer.custom.task_wrapper import TaskWrapper


def build_model(recipe: Recipe, plan: Plan, ranks: Ranks) -> nn.Module:
    """Return the user's module, or a ModuleDict of several."""
    if recipe.has_phases and plan.sharding.shards_weights:
        raise UserError(
            "several models cannot be trained on ZeRO-3, since each needs the others unsharded\n"
            "Use stage 2 or lower."
        )
    models: dict[str, nn.Module] = {}
    for name, model in recipe.models.items():
        if not isinstance(model, nn.Module):
            backend = build_backend(plan, ranks)
            torch.manual_seed(plan.options.seed + len(models))
            with DrawingOnTheCPU() if ranks.device.type == "cuda" else contextlib.nullcontext():
                model = backend.build(model)
        if not isinstance(model, nn.Module):
            raise UserError(f"the function for {name} does not return a module\nFix it.")
        is_sharded = any(hasattr(parameter, "ds_id") for parameter in model.parameters())
        if is_sharded and model is recipe.models[name]:
            raise UserError(
                "this model is still sharded by another Trainer\n"
                "Take that Trainer's cpu_model(), or build a new one."
            )
        models[name] = model if is_sharded else model.float()
    root = nn.ModuleDict(models) if recipe.has_phases else models[MODEL]
    if len(list(root.parameters())) < sum(len(list(one.parameters())) for one in models.values()):
        raise UserError("the models share a weight\nGive it to the one that trains it.")
    if plan.options.freeze:
        freeze(root, plan.options.freeze)
    for model in models.values():
        checkpoint_activations(model, plan.tradeoffs)
    return root


def without_weights(model: nn.Module) -> nn.Module:
    """Return a copy on the meta device. Take it before an engine puts hooks on the model."""
    on_meta = {
        id(p): nn.Parameter(torch.empty(full_shape(p), device="meta"), p.requires_grad)
        for p in model.parameters()
    }
    return copy.deepcopy(model, on_meta)


class PreparedModules:
    def __init__(self, recipe: Recipe, model: nn.Module, job: Job, trains: bool) -> None:
        plan, ranks = job.plan, job.ranks
        self._recipe, self._model, self._plan, self._ranks = recipe, model, plan, ranks
        self.engines: dict[str, BaseEngine] = {}
        self._dummy_optimizers: dict[str, Any] = {}
        is_cast = plan.backend == "deepspeed" and plan.precision != "fp32"
        self._norms = BatchNorms(model, plan.options.sync_batchnorm, is_cast)
        backend = build_backend(plan, ranks)
        if trains:
            for name, one in model.named_children() if recipe.has_phases else [(MODEL, model)]:
                self.engines[name] = self._build_engine(backend, name, one)
        self._gather = backend.placement().gather
        first = next(iter(self.engines.values()), None)
        self.inference: Inference = first or backend.inference(model)
        if ranks.size > 1 and not (first or plan.sharding.shards_weights):
            for parameter in model.parameters():
                dist.broadcast(parameter.detach(), src=0)  # A training engine would do this.
        self._task, self._dtype = self._users_task()
        self.loading = Loading(self._task, ranks, plan.options.seed)

    def task(self, phase: str | None = None) -> TaskWrapper:
        metrics = self._recipe.metrics
        return TaskWrapper(self._task, self._model, metrics, self._dtype, phase, self._norms)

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
        """Use the EMA weights and rank 0's BatchNorm statistics, which are what is exported."""
        if self._ranks.size > 1:
            for buffer in self._model.buffers():
                dist.broadcast(buffer, src=0)
        for metric in self._recipe.metrics.values():
            getattr(metric, "reset", lambda: None)()
        rank, device = self._ranks.mesh.data.rank, self._ranks.device
        seed_everything(self._plan.options.seed, "evaluation", rank, device=device)
        with contextlib.ExitStack() as stack:
            for module in self._model.modules():  # The user may keep some out of training mode.
                stack.callback(setattr, module, "training", module.training)
            for engine in self.engines.values():
                stack.enter_context(engine.averaged())
            yield

    def workload(
        self, job: Job, training: Sequence[Split], tests: Sequence[Split], progress: Progress
    ) -> Workload:
        sizes = (job.plan.batch.global_size, job.plan.batch.micro_size, job.plan.total_steps)
        loader = TrainingLoader(training, self.loading, *sizes, job.start.position)
        modules = {
            name: TrainModule(self.task(name), one, self._schedule(name, job), one.frozen_state)
            for name, one in self.engines.items()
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
        """Return every parameter by the user's name for it, unsharded and on the CPU."""
        weights = {}
        if not self.engines:
            for name, parameter in self._model.named_parameters():
                with self._gather(parameter):
                    weights[name] = parameter.detach().to("cpu", copy=True)
        for model, engine in self.engines.items():
            prefix = f"{model}." if self._recipe.has_phases else ""
            weights |= {prefix + name: full for name, full in engine.weights().items()}
        return weights

    def close(self) -> None:
        self._norms.remove()
        for engine in self.engines.values():
            engine.close()

    def _build_engine(self, backend: Backend, name: str, model: nn.Module) -> BaseEngine:
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise UserError(f"{name} has no weight to train\nKeep it in your Task instead.")
        plan, factory = self._plan, self._recipe.factory("optimizer", name)
        if factory:
            optimizer = optimizing.make_optimizer(factory, backend.place(model), plan)
        else:
            optimizer = backend.make_optimizer(backend.place(model))
        self._dummy_optimizers[name] = optimizing.number_groups(optimizer)
        kernel = type(optimizer).__name__ if factory else backend.optimizer_kernel
        kind = "your" if self._recipe.factory("scheduler", name) else plan.options.lr_scheduler_type
        rate = plan.describe_rate(optimizer.param_groups[0]["lr"] if factory else None)
        say(f"Optimizer  {kernel}, {kind} schedule, lr {rate}")
        return build_engine(backend, model, plan, optimizer)

    def _schedule(self, name: str, job: Job) -> Schedule:
        dummy = copy.deepcopy(self._dummy_optimizers[name])
        metric, greater_is_better = monitored_metric(job)
        if factory := self._recipe.factory("scheduler", name):
            interval = self._recipe.scheduler_interval
            schedule = optimizing.UsersSchedule.of(factory, dummy, interval, metric)
            if not (schedule.interval in ("step", "epoch") or job.subject.evaluation_fingerprint):
                raise UserError(f"the scheduler follows {schedule.interval}\nGive eval_data.")
            return schedule
        ours = make_schedule(job.plan, metric, greater_is_better)
        if self._recipe.factory("optimizer", name):
            rates = [float(group["lr"]) for group in dummy.param_groups]
            return optimizing.ScaledByGroup(ours, job.plan.options.learning_rate or 1.0, rates)
        return ours

    def _users_task(self) -> tuple[Task, torch.dtype | None]:
        """Return the task, and the dtype to cast batches to, or None if the task casts them."""
        loss, metrics = self._recipe.loss, self._recipe.metrics
        floats = (p.dtype for p in self._model.parameters() if p.is_floating_point())
        dtype = next(floats, torch.float32)
        for part in (loss, *metrics.values()):
            if isinstance(part, nn.Module):
                part.to(self._ranks.device)
        if isinstance(loss, Task):
            return loss, dtype
        if loss:
            return Supervised(loss, metrics, dtype), None
        return OwnLoss(self._model, metrics), dtype


def metric_prefix(split: Split) -> str:
    return "eval" if split.name == "eval" else f"eval_{split.name}"


def _assets(model: Any) -> Mapping[str, bytes]:
    """Return a Hugging Face model's config, so that `from_pretrained` loads the export."""
    if not hasattr(model, "save_pretrained") or hasattr(model, "peft_config"):
        return {}
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        return {"config.json": Path(folder, "config.json").read_bytes()}
