"""The router auxiliary (load-balancing) loss of a mixture of experts."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from dstrain.core.errors import UserError
from dstrain.models.model_spec import ModelSpec


def has_router_loss(model: Any) -> bool:
    """Look for the experts too, since a dense model may have an MoE's class and config."""
    has_function = hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func")
    names = (name for name, _ in model.named_parameters())
    has_experts = any("experts." in name or "router" in name for name in names)
    return has_function and has_experts and all(_sizes(model))


def router_loss_weight(model: Any, spec: ModelSpec) -> float:
    """Return --router_aux_loss_coef, or else the model's own coefficient."""
    asked = spec.options.router_aux_loss_coef
    if has_router_loss(model):
        own = getattr(model.config.get_text_config(), "router_aux_loss_coef", 0.0)
        return float(own if asked is None else asked)
    if asked:
        raise UserError(
            f"{spec.source.name} has no router auxiliary loss\nLeave --router_aux_loss_coef out."
        )
    return 0.0


def router_losses(model: Any, router_logits: Sequence[Tensor], places: Sequence[Tensor]) -> Tensor:
    """Return each example's own router loss, so that micro-batching cannot change the result."""
    loss = sys.modules[type(model).__module__].load_balancing_loss_func
    layers = torch.stack([logits.reshape(-1, logits.shape[-1]) for logits in router_logits])
    sizes = _sizes(model)
    # The loss pools its layers anyway, so [layers * length, experts] saves a loop over them.
    return torch.stack([loss((layers[:, own].flatten(0, 1),), *sizes) for own in places])


def _sizes(model: Any) -> list[int | None]:
    """Return the expert count and top-k, which a multimodal model keeps in its text config."""
    config = model.config.get_text_config()
    names = ("num_experts", "num_experts_per_tok")
    return [getattr(model, name, getattr(config, name, None)) for name in names]
