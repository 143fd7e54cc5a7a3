"""This builds the optimizer that the options name, with its parameter groups."""

import re
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError, first_line
from dstrain.engines.optim.eight_bit import AdamW8bit
from dstrain.engines.optim.rules import Lamb, Lion, MuonWithAdamW

_FUSED_IN_TORCH = ("adam", "adamw")
_NORM = re.compile(r"Norm(Gated|\dd)?$")


def hyperparameters(options: RunConfig) -> dict[str, Any]:
    """Return the optimizer's constructor arguments, except weight decay, which is per group."""
    arguments: dict[str, Any] = {"lr": options.learning_rate}
    if options.adam_beta1 is not None:
        arguments["betas"] = (options.adam_beta1, options.adam_beta2)
    if options.adam_epsilon is not None:
        arguments["eps"] = options.adam_epsilon
    return arguments | options.optim_args


def torch_optimizer(model: nn.Module, options: RunConfig, may_fuse: bool = True) -> Optimizer:
    groups, arguments = parameter_groups(model, options.weight_decay), hyperparameters(options)
    match options.optim:
        case "adamw_8bit":
            return AdamW8bit(groups, **arguments)
        case "lion":
            return Lion(groups, **arguments)
        case "lamb":
            return Lamb(groups, **arguments)
        case "muon":
            return MuonWithAdamW(groups, hidden_matrices(model), **arguments)
        case "lbfgs":
            return torch.optim.LBFGS([p for group in groups for p in group["params"]], **arguments)
        case name if name in _FUSED_IN_TORCH and may_fuse:
            arguments["fused"] = True
    constructor: Callable[..., Optimizer] = getattr(torch.optim, OPTIMIZERS[options.optim].title)
    return constructor(groups, **arguments)


def describe_torch_optimizer(options: RunConfig, may_fuse: bool = True) -> str:
    kernel = "torch, fused" if options.optim in _FUSED_IN_TORCH and may_fuse else "torch"
    kind = OPTIMIZERS[options.optim]
    return f"{kind.title} ({'bitsandbytes' if kind.is_8bit else kernel})"


def try_optimizer(options: RunConfig) -> None:
    """Take a step on a tiny model, so that a bad argument fails before the real one loads."""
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


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Return groups that exempt biases and norms from decay, by name, as ZeRO-3 hides shapes."""
    exempt = {
        parameter
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if "bias" in name or _NORM.search(type(module).__name__)
    }
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trained if p not in exempt], "weight_decay": weight_decay},
        {"params": [p for p in trained if p in exempt], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


def hidden_matrices(model: nn.Module) -> set[nn.Parameter]:
    """Return the matrices that are neither an embedding nor the output head."""
    ends: list[Any] = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    ends += filter(None, [getattr(model, "get_output_embeddings", lambda: None)()])
    named = model.named_parameters()
    matrices = {p for name, p in named if p.ndim == 2 and ".trainable_tokens_" not in name}
    return matrices - {module.weight for module in ends}
