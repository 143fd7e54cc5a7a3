"""Handing a pass's `documents` to modules that their layer gives no extra arguments."""

import dis
import inspect
from collections.abc import Sequence
from typing import Any

from torch import nn

from dstrain.models.layers import body_of, decoder_layers
from dstrain.models.packed_sequences import PackedSequences


def relay_documents(model: nn.Module, recipients: Sequence[nn.Module]) -> None:
    """With no recipients, leave no hook on the model."""
    if relay := vars(model).pop("_relay", None):
        relay.remove()
    if recipients:
        vars(model)["_relay"] = _Relay(body_of(model), recipients)


def unreached_attention(model: nn.Module) -> list[nn.Module]:
    """Return the attention modules of layers that drop their `**kwargs`, as Falcon's do."""
    layers = decoder_layers(model)
    dropping = {kind for kind in set(map(type, layers)) if not _mentions(kind, "kwargs")}
    return [
        child
        for layer in layers
        if type(layer) in dropping
        for child in layer.children()
        if _mentions(type(child), "ALL_ATTENTION_FUNCTIONS")
    ]


def _mentions(kind: type[nn.Module], name: str) -> bool:
    return any(one.argval == name for one in dis.get_instructions(inspect.unwrap(kind.forward)))


class _Relay:
    def __init__(self, body: nn.Module, recipients: Sequence[nn.Module]) -> None:
        self._documents: PackedSequences | None = (
            None  # kept for activation checkpointing's second pass
        )
        self._hooks = [
            body.register_forward_pre_hook(self._note, with_kwargs=True),
            *(one.register_forward_pre_hook(self._hand_on, with_kwargs=True) for one in recipients),
        ]

    def remove(self) -> None:
        for hook in self._hooks:
            hook.remove()

    def _note(self, _: nn.Module, __: Any, keywords: dict[str, Any]) -> None:
        self._documents = keywords.get("documents")

    def _hand_on(self, _: nn.Module, arguments: Any, keywords: dict[str, Any]) -> Any:
        if self._documents is None:
            return None
        return arguments, keywords | {"documents": self._documents}
