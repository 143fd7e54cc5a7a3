"""Building the optimizer that the options name."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError, first_line
from dstrain.engines.optim.parameter_groups import hidden_matrices, parameter_groups
from dstrain.engines.optim.rules import Lamb, Lion, MuonWithAdamW

_FUSED_IN_TORCH = ("adam", "adamw")


def hyperparameters(options: RunConfig) -> dict[str, Any]:
    """The constructor's arguments. Weight decay goes with the groups instead."""
    arguments: dict[str, Any] = {"lr": options.learning_rate}
    if options.adam_beta1 is not None:
        arguments["betas"] = (options.adam_beta1, options.adam_beta2)
    if options.adam_epsilon is not None:
        arguments["eps"] = options.adam_epsilon
    return arguments | options.optim_args


def torch_optimizer(model: nn.Module, options: RunConfig) -> Optimizer:
    groups, arguments = parameter_groups(model, options.weight_decay), hyperparameters(options)
    match options.optim:
        case "lion":
            return Lion(groups, **arguments)
        case "lamb":
            return Lamb(groups, **arguments)
        case "muon":
            return MuonWithAdamW(groups, hidden_matrices(model), **arguments)
        case "lbfgs":
            return torch.optim.LBFGS([p for group in groups for p in group["params"]], **arguments)
        case name if name in _FUSED_IN_TORCH:
            arguments["fused"] = True
    optimizer: Optimizer = getattr(torch.optim, OPTIMIZERS[options.optim].title)(
        groups, **arguments
    )
    return optimizer


def describe_torch_optimizer(options: RunConfig) -> str:
    kernel = "torch, fused" if options.optim in _FUSED_IN_TORCH else "torch"
    return f"{OPTIMIZERS[options.optim].title} ({kernel})"


def try_optimizer(options: RunConfig) -> None:
    """Take a step on a toy, so that a bad argument shows before the model loads."""
    toy = nn.Linear(2, 2)
    try:
        optimizer = torch_optimizer(toy, options)
        toy(torch.ones(2)).sum().backward()
        if options.optim != "lbfgs":
            optimizer.step()
    except (ValueError, TypeError, RuntimeError, IndexError) as error:
        raise UserError(
            f"{OPTIMIZERS[options.optim].title} refuses its arguments: {first_line(error)}\n"
            "Fix --optim_args, or optimizer.params in the DeepSpeed config."
        ) from None
