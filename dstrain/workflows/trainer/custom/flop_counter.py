"""Count the FLOPs per example of a user's module, once, on its first forward pass."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

_ATEN = torch.ops.aten
_FORMULAS = flop_registry | {
    _ATEN._scaled_dot_product_flash_attention_for_cpu: flop_registry[
        _ATEN._scaled_dot_product_flash_attention
    ]
}
_PASSES = 3  # The backward pass has two matmuls for each one of the forward pass.


class ExampleFlops(TorchDispatchMode):
    """Count FLOPs. Unlike torch's counter, it decomposes no operator, so no result changes."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self._total, self._examples = 0, 0

    def of(self, examples: int) -> float:
        return _PASSES * self._total * examples / self._examples if self._examples else 0.0

    @contextlib.contextmanager
    def counting(self, examples: int) -> Iterator[None]:
        is_first = examples and not self._examples
        self._examples = self._examples or examples
        with self if is_first else contextlib.nullcontext():
            yield

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # Otherwise a compiled module would run uncompiled.

    def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        output = func(*args, **(kwargs or {}))
        if formula := _FORMULAS.get(getattr(func, "_overloadpacket", None)):
            with contextlib.suppress(Exception):  # A formula does not know every form of its op.
                self._total += formula(*args, **(kwargs or {}), out_val=output)
        return output
