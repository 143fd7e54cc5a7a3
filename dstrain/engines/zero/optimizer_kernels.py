"""This picks the optimizer's kernel, and compiles it before the model loads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from deepspeed.ops import adam, lion
from torch import nn
from torch.optim import Optimizer

from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice
from dstrain.engines.optim.optimizers import (
    describe_torch_optimizer,
    hyperparameters,
    parameter_groups,
    torch_optimizer,
)
from dstrain.engines.zero.compiling import compile_op


@dataclass(frozen=True)
class Kernel:
    description: str
    make: Callable[[nn.Module], Optimizer]


def prepare(plan: Plan, ranks: Ranks) -> Kernel:
    """Return DeepSpeed's kernel if it has one and every rank can build it, or else torch's."""
    options, ds = plan.options, plan.ds
    assert ds is not None
    uses_nvme = "nvme" in map(ds.offload_device, ("optimizer", "param"))
    if uses_nvme and (problem := compile_op("AsyncIO", ranks)):
        raise UserError(
            f"NVMe offload needs DeepSpeed's async I/O kernel, but {problem}\n"
            'Fix that, or offload to "cpu" instead.'
        )
    make_torch = partial(torch_optimizer, options=options)
    fallback = Kernel(describe_torch_optimizer(options), make_torch)
    choice = _deepspeed_op(plan, ranks.device.type)
    if choice is None:
        return fallback
    op, constructor = choice
    if problem := compile_op(op, ranks):
        notice(f"DeepSpeed's {op} kernel is not available: {problem}. Using torch's optimizer.")
        return fallback

    def make(model: nn.Module) -> Optimizer:
        groups = parameter_groups(model, options.weight_decay)
        return constructor(groups, **hyperparameters(options))

    return Kernel(f"{OPTIMIZERS[options.optim].title} (DeepSpeed {op})", make)


def _deepspeed_op(plan: Plan, device: str) -> tuple[str, Callable[..., Optimizer]] | None:
    name, is_offloaded = plan.options.optim, plan.sharding.optimizer_offload
    if plan.options.torch_optimizer or plan.options.optim_args.get("amsgrad"):
        return None
    if name in ("adam", "adamw") and is_offloaded:
        return "CPUAdam", partial(adam.DeepSpeedCPUAdam, adamw_mode=name == "adamw")
    if name in ("adam", "adamw"):
        return "FusedAdam", partial(adam.FusedAdam, adam_w_mode=name == "adamw")
    if name == "lion" and is_offloaded:
        return "CPULion", lion.DeepSpeedCPULion
    if name == "lion" and device == "cuda":
        return "FusedLion", lion.FusedLion
    return None
