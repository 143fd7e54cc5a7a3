"""Fused RMSNorm, rotary embedding and gated activation: in PyTorch, compiled, or from Liger."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.core.tensors import autocast_dtype

Activation = Literal["silu", "gelu"]
_ACTIVATIONS: dict[Activation, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": partial(F.gelu, approximate="tanh"),
}
_BACKWARDS: dict[Activation, Callable[..., Tensor]] = {
    "silu": torch.ops.aten.silu_backward.grad_input,
    "gelu": partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"),
}


@dataclass(frozen=True)
class Kernels:
    """One set of kernels. `rotate` takes q and k as [batch, heads, tokens, head_dim]."""

    name: str
    norm: Callable[[Tensor, Tensor, float, float], Tensor]  # states, weight, epsilon, offset
    rotate: Callable[[Tensor, Tensor, Tensor, Tensor], tuple[Tensor, Tensor]]  # q, k, cos, sin
    gate: Callable[[Tensor, Tensor, Activation], Tensor]  # activation(gate) * up

    def try_out(self, device: torch.device) -> None:
        """Run one kernel forward and backward, which raises if a compiler is missing."""
        states = torch.ones(1, 3, 16, device=device, requires_grad=True)
        with torch.enable_grad():
            self.gate(states + 1, states + 2, "silu").sum().backward()


def _norm(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    scale = weight.float() + offset if offset else weight
    if states.is_cuda and scale.dtype == states.dtype:  # torch has a fused kernel for this case.
        return F.rms_norm(states, weight.shape, scale, epsilon)
    return _RMSNorm.apply(states, scale, epsilon)


class _RMSNorm(torch.autograd.Function):
    """An RMSNorm that saves only its input, where autograd would save the normalised states too."""

    @staticmethod
    def forward(ctx: Any, states: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        # vector_norm would be faster, but has more rounding error than the model's own mean.
        scale = states.float().square().mean(-1, keepdim=True).add_(epsilon).rsqrt_()
        ctx.save_for_backward(states, weight, scale)  # [..., hidden], [hidden], [..., 1]
        return (states * scale).mul_(weight).to(states.dtype)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        states, weight, scale = (one.float() for one in ctx.saved_tensors)
        upstream, mean, wanted = upstream.float(), torch.zeros_like(scale), ctx.needs_input_grad[1]
        # LayerNorm's fused backward with a mean of 0 lacks only the mean's term, added below.
        gradient, weight_gradient, _ = torch.ops.aten.native_layer_norm_backward(
            upstream, states, weight.shape, mean, scale, weight, None, [True, wanted, False]
        )
        means_term = (upstream @ weight)[..., None] * scale / len(weight)
        return gradient.add_(means_term), weight_gradient, None


def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    cos, sin = cos[:, None], sin[:, None]  # [batch, 1, tokens, head_dim]
    return _Rotation.apply(query, cos, sin), _Rotation.apply(key, cos, sin)


class _Rotation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        ctx.save_for_backward(cos, sin)
        return _turn(states, cos, sin.chunk(2, dim=-1), direction=1)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        cos, sin = ctx.saved_tensors
        return _turn(upstream, cos, sin.chunk(2, dim=-1)[::-1], direction=-1), None, None


def _turn(states: Tensor, cos: Tensor, sines: tuple[Tensor, ...], direction: int) -> Tensor:
    turned, half = states * cos, states.shape[-1] // 2
    turned[..., :half].addcmul_(states[..., half:], sines[0], value=-direction)
    turned[..., half:].addcmul_(states[..., :half], sines[1], value=direction)
    return turned


class _Gate(torch.autograd.Function):
    """A gated activation that computes the activation again in backward, instead of saving it."""

    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        ctx.save_for_backward(gate, up)
        ctx.activation = activation
        return _ACTIVATIONS[activation](gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        gate, up = ctx.saved_tensors
        gate_gradient = upstream * up
        _BACKWARDS[ctx.activation](gate_gradient, gate, grad_input=gate_gradient)
        return gate_gradient, _ACTIVATIONS[ctx.activation](gate).mul_(upstream), None


FUSED = Kernels("fused", _norm, _rotate, _Gate.apply)


def _plain_norm(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    normalised = F.rms_norm(states.float(), weight.shape, None, epsilon)
    return (normalised * (weight.float() + offset)).to(autocast_dtype(states) or states.dtype)


def _plain_rotation(states: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = states.chunk(2, dim=-1)  # Their dimension 1 is the heads, which cos lacks.
    return states * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None]


def _plain_gate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
    return _ACTIVATIONS[activation](gate) * up


def _plain_rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    return _plain_rotation(query, cos, sin), _plain_rotation(key, cos, sin)


PLAIN = Kernels("plain", _plain_norm, _plain_rotate, _plain_gate)


def _compiled_over_rows(function: Callable[..., Tensor], by_row: int) -> Callable[..., Tensor]:
    """Compile `function` once, with a dynamic dimension 0 in its first `by_row` arguments."""
    kernel = torch.compile(function, dynamic=False)

    def run(*arguments: Any) -> Tensor:
        # Given a size hint, torch sums a weight's gradient differently from 4,096 rows on.
        dynamo = torch._dynamo
        mark = dynamo.decorators.mark_unbacked if by_row == 1 else dynamo.maybe_mark_dynamic
        for tensor in arguments[:by_row]:
            mark(tensor, 0)
        return kernel(*arguments)

    return run


def _needs_recompiling(states: Tensor, rows: int) -> bool:
    """Return whether torch would compile again: for one row, or for a pass without gradients."""
    return rows < 2 or not states.requires_grad


@functools.cache
def compiled() -> Kernels:
    norm_rows = _compiled_over_rows(_plain_norm, by_row=1)
    rotate_rows = _compiled_over_rows(_plain_rotation, by_row=3)
    gate_rows = _compiled_over_rows(_plain_gate, by_row=2)

    def norm(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        if _needs_recompiling(states, states.shape[:-1].numel()):
            return FUSED.norm(states, weight, epsilon, offset)
        return norm_rows(states.flatten(0, -2), weight, epsilon, offset).view(states.shape)

    def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        if _needs_recompiling(query, len(query) * query.shape[2]):
            return FUSED.rotate(query, key, cos, sin)
        angles = [one.expand(len(query), -1, -1).flatten(0, 1) for one in (cos, sin)]
        query, key = (
            rotate_rows(one.flatten(0, 1), *angles).view(one.shape).transpose(1, 2)
            for one in (query.transpose(1, 2), key.transpose(1, 2))
        )
        return query, key

    def gate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        if _needs_recompiling(gate, gate.shape[:-1].numel()):
            return FUSED.gate(gate, up, activation)
        return gate_rows(gate.flatten(0, -2), up.flatten(0, -2), activation).view(gate.shape)

    return Kernels("compiled", norm, rotate, gate)


@functools.cache
def ligers() -> Kernels:
    from liger_kernel.transformers import functional as liger

    def norm(states: Tensor, weight: Tensor, epsilon: float, offset: float) -> Tensor:
        casting = "gemma" if offset else "llama"
        # Not in place: a norm after a block shares its upstream gradient with the residual.
        return liger.liger_rms_norm(states, weight, epsilon, offset, casting, False)

    def gate(gate: Tensor, up: Tensor, activation: Activation) -> Tensor:
        return (liger.liger_swiglu if activation == "silu" else liger.liger_geglu)(gate, up)

    return Kernels("Liger's", norm, liger.liger_rope, gate)
