"""Passing the `documents` argument to modules whose layer does not forward extra arguments."""

import dis
import inspect
from collections.abc import Sequence
from functools import partial
from typing import Any

from torch import nn

from dstrain.models.layers import body_of, decoder_layers


def relay_documents(model: nn.Module, recipients: Sequence[nn.Module]) -> None:
    """Pass the model's `documents` argument on to the recipients, replacing any earlier hooks."""
    for hook in vars(model).pop("_relay_hooks", ()):
        hook.remove()
    if recipients:
        latest: dict[str, Any] = {}  # Activation checkpointing reads it again in backward.
        record, pass_on = partial(_record, latest), partial(_pass_on, latest)
        vars(model)["_relay_hooks"] = [
            body_of(model).register_forward_pre_hook(record, with_kwargs=True),
            *(one.register_forward_pre_hook(pass_on, with_kwargs=True) for one in recipients),
        ]


def _record(latest: dict[str, Any], _: nn.Module, __: Any, keywords: dict[str, Any]) -> None:
    latest["documents"] = keywords.get("documents")


def _pass_on(latest: dict[str, Any], _: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
    return None if latest.get("documents") is None else (arguments, keywords | latest)


def unreached_attention(model: nn.Module) -> list[nn.Module]:
    """Return the attention modules of layers that drop their `**kwargs`, as Falcon's do."""
    layers = decoder_layers(model)
    dropping = {kind for kind in set(map(type, layers)) if not _mentions(kind, "kwargs")}
    children = (child for layer in layers if type(layer) in dropping for child in layer.children())
    return [child for child in children if _mentions(type(child), "ALL_ATTENTION_FUNCTIONS")]


def _mentions(kind: type[nn.Module], name: str) -> bool:
    return any(one.argval == name for one in dis.get_instructions(inspect.unwrap(kind.forward)))
