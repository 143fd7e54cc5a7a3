"""Picking the optimizer's kernel, and having it compiled before the model loads."""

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
    """DeepSpeed's kernel where it has one and every rank can build it, else torch's."""
    options, ds = plan.options, plan.ds
    assert ds is not None
    uses_nvme = "nvme" in map(ds.offload_device, ("optimizer", "param"))
    if uses_nvme and (obstacle := compile_op("AsyncIO", ranks)):
        raise UserError(
            f"NVMe offload needs DeepSpeed's async I/O kernel, but {obstacle}\n"
            'Fix that, or offload to "cpu" instead.'
        )
    torchs = Kernel(describe_torch_optimizer(options), partial(torch_optimizer, options=options))
    choice = _deepspeeds_choice(plan, bool(ds.offload_device("optimizer")), ranks.device.type)
    if choice is None:
        return torchs
    op, constructor = choice
    if obstacle := compile_op(op, ranks):
        notice(f"DeepSpeed's {op} kernel is not available: {obstacle}. Using torch's optimizer.")
        return torchs

    def make(model: nn.Module) -> Optimizer:
        return constructor(
            parameter_groups(model, options.weight_decay), **hyperparameters(options)
        )

    return Kernel(f"{OPTIMIZERS[options.optim].title} (DeepSpeed {op})", make)


def _deepspeeds_choice(
    plan: Plan, is_offloaded: bool, device: str
) -> tuple[str, Callable[..., Optimizer]] | None:
    name = plan.options.optim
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
