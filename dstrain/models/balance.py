"""The balance loss of a mixture of experts."""

import sys
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


def has_balance_loss(model: Any) -> bool:
    has_sizes = hasattr(model, "num_experts") and hasattr(model, "num_experts_per_tok")
    return has_sizes and hasattr(sys.modules[type(model).__module__], "load_balancing_loss_func")


def balance_losses(model: Any, router_logits: Sequence[Tensor], places: Sequence[Tensor]) -> Tensor:
    """The model's own loss for each example alone, so that the split of a step cannot matter."""
    loss = sys.modules[type(model).__module__].load_balancing_loss_func
    layers = torch.stack([logits.reshape(-1, logits.shape[-1]) for logits in router_logits])
    sizes = (model.num_experts, model.num_experts_per_tok)
    # The loss pools its layers anyway, and one tall layer saves a loop over them.
    return torch.stack([loss((layers[:, place].flatten(0, 1),), *sizes) for place in places])
