"""Patching fused kernels into the modules whose code computes exactly the same thing.

transformers gives each family a copy of Llama's or Gemma's code, so a copy is recognised by its
bytecode, whatever its name. A family that differs by even a line keeps its own code.
"""

import dis
import functools
import inspect
import types
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers.activations import ACT2FN
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama as llama

from dstrain.core.tensors import autocast_dtype
from dstrain.models.fused_lora import fuse_lora, is_plain_lora
from dstrain.models.kernels import FUSED, Activation, Kernels
from dstrain.models.recomputation import recomputable

_ROTARY = "apply_rotary_pos_emb"
_ACTIVATIONS: dict[type, Activation] = {
    nn.SiLU: "silu",
    type(ACT2FN["silu"]): "silu",
    type(ACT2FN["gelu_pytorch_tanh"]): "gelu",
}


def fuse(model: nn.Module, kernels: Kernels | None) -> None:
    """Patch the kernels into the model, or restore the model's own code if `kernels` is None."""
    for module in model.modules():
        if forward := _fused_forward(module):
            vars(module).pop("forward", None)
            if kernels:
                module.forward = partial(forward, module, kernels)
    fuse_lora(model, is_on=bool(kernels))


def can_fuse(model: nn.Module) -> bool:
    return any(_fused_forward(module) or is_plain_lora(module) for module in model.modules())


def _fused_forward(module: nn.Module) -> Callable[..., Any] | None:
    kind: type = type(module)
    forward = _forward_for(kind)
    return None if forward is _gated and type(module.act_fn) not in _ACTIVATIONS else forward


@functools.cache
def _forward_for(kind: Any) -> Callable[..., Any] | None:
    if _is_copy(kind.forward, llama.LlamaRMSNorm.forward):
        return _llamas_norm
    if _is_copy(kind.forward, GemmaRMSNorm.forward) and _is_copy(kind._norm, GemmaRMSNorm._norm):
        return _gemmas_norm
    if _is_copy(kind.forward, llama.LlamaMLP.forward):
        return _gated
    forward = inspect.unwrap(kind.forward)
    calls_rotary = isinstance(forward, types.FunctionType) and _ROTARY in forward.__code__.co_names
    is_known = calls_rotary and _rotates_halves(forward.__globals__.get(_ROTARY))
    return _attention if is_known else None


def _rotates_halves(rotate: Any) -> bool:
    """Compare outputs, since the `kernels` package hides the function's code behind a module."""
    with _disable_current_modes():  # The memory tracer calls this under FakeTensorMode.
        numbers = torch.arange(144.0, device="cpu").sin()
        states, angles = numbers[:96].view(2, 1, 2, 3, 8), numbers[96:].view(2, 1, 3, 8)
        try:
            theirs, ours = (torch.stack(one(*states, *angles)) for one in (rotate, FUSED.rotate))
            return torch.allclose(theirs, ours, atol=1e-6)
        except Exception:  # It takes other arguments or other shapes.
            return False


def _llamas_norm(norm: Any, kernels: Kernels, hidden_states: Tensor) -> Tensor:
    return recomputable(_norm, kernels, hidden_states, norm.weight, norm.variance_epsilon, 0.0)


def _gemmas_norm(norm: Any, kernels: Kernels, x: Tensor) -> Tensor:
    return recomputable(_norm, kernels, x, norm.weight, norm.eps, 1.0)


def _norm(kernels: Kernels, *arguments: Any) -> Tensor:
    """Cast the output once, where autocast would cast and keep it for each projection."""
    states = kernels.norm(*arguments)
    return states.to(autocast_dtype(states) or states.dtype)


def _gated(block: Any, kernels: Kernels, x: Tensor) -> Any:
    activation = _ACTIVATIONS[type(block.act_fn)]
    gate, up = block.gate_proj(x), block.up_proj(x)
    return block.down_proj(recomputable(kernels.gate, gate, up, activation))


def _attention(layer: nn.Module, kernels: Kernels, *arguments: Any, **keywords: Any) -> Any:
    return _with_rotary(type(layer).forward, kernels)(layer, *arguments, **keywords)


@functools.lru_cache(maxsize=16)
def _with_rotary(forward: Any, kernels: Kernels) -> Callable[..., Any]:
    """Copy `forward` with new globals, since patching its module would affect every model."""
    own = inspect.unwrap(forward)

    def rotate(*arguments: Any, **keywords: Any) -> Any:
        if len(arguments) == 4 and not keywords:
            query, key, cos, sin = arguments  # cos: [batch, tokens, head_dim]
            if cos.shape[1:] == query.shape[2:]:  # Otherwise the layout differs or RoPE is partial.
                # Under autocast the angles are in fp32, and would promote the states to it.
                return kernels.rotate(query, key, cos.to(query.dtype), sin.to(query.dtype))
        return own.__globals__[_ROTARY](*arguments, **keywords)

    names = own.__globals__ | {_ROTARY: rotate}
    copy = types.FunctionType(own.__code__, names, None, own.__defaults__, own.__closure__)
    copy.__kwdefaults__ = own.__kwdefaults__
    return copy


def _is_copy(function: Any, original: Any) -> bool:
    ours, theirs = (getattr(one, "__code__", None) for one in (function, original))
    if not (ours and theirs) or function.__defaults__ != original.__defaults__:
        return False
    return ours.co_names == theirs.co_names and _instructions(ours) == _instructions(theirs)


def _instructions(code: types.CodeType) -> list[tuple[str, Any]]:
    return [(one.opname, one.argval) for one in dis.get_instructions(code)]
