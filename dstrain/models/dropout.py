"""Finding a model's dropout. Families keep the rate in a layer, an attribute, or their config."""

import re
from collections.abc import Iterator
from typing import Any

from torch import nn
from torch.nn.modules.dropout import _DropoutNd

_RATE = re.compile("dropout|pdrop|jitter")


def has_dropout(model: nn.Module) -> bool:
    """A config is not asked, since it also has the rates of heads that this model lacks."""
    return any(
        module.p if isinstance(module, _DropoutNd) else any(_rates_in(vars(module)))
        for module in model.modules()
    )


def disable_dropout(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.Dropout):
            module.p = 0.0
        for settings in (vars(module), getattr(vars(module).get("config"), "__dict__", {})):
            settings.update(dict.fromkeys(_rates_in(settings), 0.0))


def _rates_in(settings: dict[str, Any]) -> Iterator[str]:
    """Yield the names of the rates that are not zero."""
    for name, value in settings.items():
        if isinstance(value, float) and value and _RATE.search(name):
            yield name
