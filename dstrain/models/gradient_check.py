"""The start-up probe's backward passes: each fast kernel's gradient beside plain PyTorch's.

They run on copies of the kernels' inputs, and not through the model. A backward pass through the
model would reach the engine's hooks, which take every gradient for a part of the next update.
"""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from dstrain.core.logs import log_file
from dstrain.models.attention import attend_within_documents
from dstrain.models.fused_lora import DownProjection
from dstrain.models.head import LogitRule, install_chunked_cross_entropy
from dstrain.models.kernels import PLAIN, Kernels
from dstrain.models.packed_sequences import PackedSequences

_TOKENS, _WIDTH, _VOCABULARY, _RANK = 24, 32, 128, 8


@dataclass
class GradientCheck:
    """Faults are recorded, not raised: a rank that left a ZeRO-3 pass would hang the others."""

    device: torch.device
    dtype: torch.dtype
    tolerance: float  # on the error's norm, as a share of the gradient's
    fault: str | None = None
    _checked: set[Any] = field(default_factory=set)

    def watching(self, kernels: Kernels) -> Kernels:
        """Return kernels that also check their gradients, once for each width that they get."""
        names = {"norm": "the norm", "rotate": "the rotary embedding", "gate": "the activation"}

        def watched(name: str, *arguments: Any) -> Any:
            fast, plain = getattr(kernels, name), getattr(PLAIN, name)
            key = (name, *(one.shape[-1] for one in arguments if torch.is_tensor(one)))
            if key not in self._checked:
                self._checked.add(key)
                constants = 2 if name == "rotate" else 0  # The angles get no gradient.
                self._compare(names[name], fast, plain, arguments, constants)
            return fast(*arguments)

        changes: dict[str, Any] = {name: partial(watched, name) for name in names}
        return replace(kernels, **changes)

    def flash_attention(self, documents: PackedSequences) -> None:
        """Check each shape of head that a forward pass over `documents` gave flash attention."""
        row, tokens = replace(documents, flash_heads=set()), sum(documents.lengths)

        def attend(flash: bool, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            return attend_within_documents(None, q, k, v, None, documents=row, flash=flash)[0]

        for heads, kv_heads, size in documents.flash_heads:
            states = self._random(*((1, n, tokens, size) for n in (heads, kv_heads, kv_heads)))
            self._compare("attention", partial(attend, True), partial(attend, False), states)

    def head(self, rule: LogitRule) -> None:
        targets = torch.arange(_TOKENS, device=self.device)
        layer = nn.Linear(_WIDTH, _VOCABULARY, bias=False, device="meta")
        install_chunked_cross_entropy(layer, rule)

        def chunked(hidden: Tensor, weight: Tensor) -> Tensor:
            return torch.func.functional_call(layer, {"weight": weight}, (hidden, targets))[0]

        def plain(hidden: Tensor, weight: Tensor) -> Tensor:
            logits = hidden @ weight.T * rule.scale
            capped = torch.tanh(logits / rule.soft_cap) * rule.soft_cap if rule.soft_cap else logits
            return F.cross_entropy(capped, targets, reduction="sum")

        inputs = self._random((_TOKENS, _WIDTH), (_VOCABULARY, _WIDTH))
        self._compare("the loss", chunked, plain, inputs)

    def lora(self) -> None:
        def fused(rows: Tensor, base: Tensor, down: Tensor, up: Tensor) -> Tensor:
            low_rank, rows = DownProjection.apply(rows, down)
            return (rows @ base.T).addmm_(low_rank, up.T)

        def plain(rows: Tensor, base: Tensor, down: Tensor, up: Tensor) -> Tensor:
            return rows @ (base + up @ down).T

        shapes = (_TOKENS, _WIDTH), (_WIDTH, _WIDTH), (_RANK, _WIDTH), (_WIDTH, _RANK)
        self._compare("LoRA", fused, plain, self._random(*shapes))

    def _compare(
        self,
        name: str,
        fast: Callable[..., Any],
        plain: Callable[..., Any],
        arguments: Sequence[Any],
        constants: int = 0,
    ) -> None:
        try:
            actual = self._passes(fast, arguments, constants, dtype=None)
            with torch.autocast(self.device.type, enabled=False):
                expected = self._passes(plain, arguments, constants, torch.float32)
        except Exception:  # A kernel can fail in any way on a device that it was not tried on.
            log_file.write(f"The start-up probe's backward pass failed:\n{traceback.format_exc()}")
            self.fault = self.fault or f"the backward pass of {name} fails on this device"
            return
        for part, ours, theirs in zip(("output", "gradient"), actual, expected, strict=True):
            if not (ours - theirs).norm() <= self.tolerance * theirs.norm():
                self.fault = self.fault or f"the {part} of {name} would differ from plain PyTorch's"

    def _passes(
        self,
        function: Callable[..., Any],
        arguments: Sequence[Any],
        constants: int,
        dtype: torch.dtype | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the outputs, and the gradients of all but the last `constants` tensors."""
        copies = [x.detach().to(dtype, copy=True) if torch.is_tensor(x) else x for x in arguments]
        tensors = list(filter(torch.is_tensor, copies))
        leaves = [one.requires_grad_() for one in tensors[: len(tensors) - constants]]
        with torch.enable_grad():
            # Liger works in place, so it gets copies of the leaves.
            inputs = (one.clone() if torch.is_tensor(one) else one for one in copies)
            outputs = tree_leaves(function(*inputs))
        forward = _as_vector(outputs)
        drawn = self._random(*(one.shape for one in outputs))
        upstream = [values.to(output.dtype) for values, output in zip(drawn, outputs, strict=True)]
        with torch.autocast(self.device.type, enabled=False):
            gradients = torch.autograd.grad(outputs, leaves, upstream)
        return forward, _as_vector(gradients)

    def _random(self, *shapes: Sequence[int]) -> list[Tensor]:
        generator = torch.Generator().manual_seed(0)
        draws = (torch.randn(shape, generator=generator) / 2 for shape in shapes)
        return [one.to(self.device, self.dtype) for one in draws]


def _as_vector(tensors: Sequence[Tensor]) -> Tensor:
    return torch.cat([one.detach().flatten().float() for one in tensors])
