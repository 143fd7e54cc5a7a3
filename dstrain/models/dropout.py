"""Finding a model's dropout. Families keep the rate in a layer, an attribute, or their config."""

import re
from typing import Any

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

_RATE = re.compile("dropout|pdrop|jitter")


def has_dropout(model: nn.Module) -> bool:
    """Return whether any module drops out. Configs are ignored: they list unused heads' rates."""
    return any(
        module.p if isinstance(module, _DropoutNd) else _nonzero_rates(vars(module))
        for module in model.modules()
    )


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for settings in (vars(module), getattr(vars(module).get("config"), "__dict__", {})):
            settings.update(dict.fromkeys(_nonzero_rates(settings), 0.0))


def _nonzero_rates(settings: dict[str, Any]) -> list[str]:
    nonzero = (name for name, value in settings.items() if isinstance(value, float) and value)
    return list(filter(_RATE.search, nonzero))
