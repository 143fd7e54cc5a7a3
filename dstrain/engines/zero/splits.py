"""Maps the parameters that AutoTP and AutoEP have split and renamed back to the model's weights."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import torch
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import Tensor, nn
from torch.optim import Optimizer

from dstrain.checkpoint.adapter import plain_name
from dstrain.core.distributed.mesh import Axis, Mesh
from dstrain.core.stripes import Stripes
from dstrain.core.tensors import WEIGHT_SHAPE, full_shape
from dstrain.engines.parts import Part
from dstrain.engines.zero import internals

# AutoEP's names for a block's children, and the model's. Its router holds the gate's weight.
_RENAMED = {
    "router.gate.": "gate.",
    "router.": "gate.",
    "shared_experts_gate.": "shared_expert_gate.",
}
_EXPERTS = {"w1": ("gate_up_proj", 0), "w3": ("gate_up_proj", 1), "w2": ("down_proj", 0)}


def with_expert_groups(optimizer: Optimizer) -> Optimizer:
    """Give the experts parameter groups of their own, which ZeRO shards over fewer ranks."""
    named = [group | {"name": str(number)} for number, group in enumerate(optimizer.param_groups)]
    groups = split_params_into_different_moe_groups_for_optimizer(named)
    optimizer.param_groups = [group for group in groups if group["params"]]
    return optimizer


def parts_of(model: nn.Module, before: Mapping[str, Part], mesh: Mesh) -> dict[nn.Parameter, Part]:
    """Return each parameter's part. `before` describes the model before it was split, by name."""
    parts = {}
    for name, own_name, parameter in _by_original_name(model, model.named_parameters(), before):
        module, part = model.get_submodule(name.rpartition(".")[0]), before[own_name]
        shape, leaf = full_shape(parameter), name.rpartition(".")[2]
        if getattr(parameter, "is_expert_group", False):
            size = mesh.expert.size
            corner = (mesh.expert.rank * shape[0], _EXPERTS[leaf][1] * shape[1])
            holders = Axis(mesh.sharding.size // size, mesh.sharding.rank // size)
            part = replace(part, holders=holders, stripes=Stripes.of_box(part.shape, corner, shape))
            setattr(parameter, WEIGHT_SHAPE, (part.shape[0], *shape[1:]))
        elif tuple(shape) != part.shape:
            start = sum(internals.tensor_parallel_sizes(module)[: mesh.tensor.rank])
            corner = (start, 0) if shape[0] != part.shape[0] else (0, start)
            stripes = Stripes.of_box(part.shape, corner, shape)
            part = replace(part, holders=mesh.sharding, stripes=stripes)
            setattr(parameter, WEIGHT_SHAPE, part.shape)
        parts[parameter] = part
    return parts


def buffers_of(model: nn.Module, before: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the buffers that `before` names, some of which AutoEP has moved."""
    return {name: one for _, name, one in _by_original_name(model, model.named_buffers(), before)}


def _by_original_name(
    model: nn.Module, named: Iterator[tuple[str, Any]], known: Mapping[str, Any]
) -> Iterator[tuple[str, str, Any]]:
    blocks = tuple(f"{n}." for n, one in model.named_modules() if internals.is_autoep_block(one))
    for name, tensor in named:
        candidates = [plain_name(name)]
        if block := next((one for one in blocks if name.startswith(one)), None):
            inner, leaf = plain_name(name).removeprefix(block), name.rpartition(".")[2]
            candidates += [block + inner.replace(old, new, 1) for old, new in _RENAMED.items()]
            candidates.append(block + inner.replace("shared_experts.", "shared_expert.", 1))
            candidates += [f"{block}experts.{_EXPERTS[leaf][0]}"] if leaf in _EXPERTS else []
        if original := next((one for one in candidates if one in known), None):
            yield name, original, tensor
        elif isinstance(tensor, torch.nn.Parameter):
            raise RuntimeError(f"DeepSpeed has made a parameter that dstrain cannot name: {name}")
