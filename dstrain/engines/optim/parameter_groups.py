"""Which parameters are decayed, and which are hidden matrices."""

import re
from typing import Any

from torch import nn

_NORM = re.compile(r"Norm(Gated|\dd)?$")


def parameter_groups(model: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    """Biases and norms are never decayed. The split is by name, since ZeRO-3 hides shapes."""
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
    """The matrices that are neither an embedding nor the output head."""
    ends: list[Any] = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    ends += filter(None, [getattr(model, "get_output_embeddings", lambda: None)()])
    named = model.named_parameters()
    matrices = {p for name, p in named if p.ndim == 2 and ".trainable_tokens_" not in name}
    return matrices - {module.weight for module in ends}
