"""The backend that a plan names, and its engine."""

import os
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from dstrain.checkpoint.runs.resume import open_named
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.logs.messages import notice, say
from dstrain.engines.base import BaseEngine
from dstrain.engines.ddp import DDPBackend
from dstrain.engines.loss_scale import LossScale
from dstrain.engines.zero.backend import DeepSpeedBackend
from dstrain.workflows.job import Job

Backend = DDPBackend | DeepSpeedBackend


def build_backend(plan: Plan, ranks: Ranks) -> Backend:
    if plan.options.deterministic:
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True)
    if plan.options.tf32 and ranks.device.type == "cuda":
        torch.set_float32_matmul_precision("high")
    elif plan.options.tf32:
        notice("--tf32 needs a GPU; a CPU multiplies in full precision")
    return (DeepSpeedBackend if plan.backend == "deepspeed" else DDPBackend)(plan, ranks)


def announce_optimizer(backend: Backend, plan: Plan) -> None:
    """Call it before the model loads: it may have to compile a kernel first."""
    options = plan.options
    say(
        f"Optimizer  {backend.optimizer_kernel}, {options.lr_scheduler_type} schedule, "
        f"lr {plan.describe_rate()}"
    )


def build_engine(
    backend: Backend, model: nn.Module, plan: Plan, optimizer: Optimizer
) -> BaseEngine:
    fp16 = (plan.ds_config or {}).get("fp16", {})
    loss_scale = LossScale.for_fp16(fp16) if plan.precision == "fp16" else LossScale()
    engine = backend.engine(model, optimizer, loss_scale)
    if plan.options.ema_decay:
        engine.keep_average(plan.options.ema_decay)
    return engine


def borrowed_weights(job: Job) -> dict[str, Any] | None:
    """The state that --load_weights_from names."""
    source = job.plan.options.load_weights_from
    if not source:
        return None
    return {"model": job.ranks.one_first(open_named(job.folder.cwd / source, job.ranks).full_model)}
