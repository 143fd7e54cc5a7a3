"""Selective recomputation: the outputs of cheap kernels are not saved for the backward pass.

The projection after a norm, a gate or the joining of attention's blocks saves that output, though
its inputs are saved too. Computing it again from those frees about a third of the activations.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

_Rerun = Callable[[], Tensor]
# For the storage of each such output: how to compute it again, and its version at that time.
_OUTPUTS: ContextVar[WeakKeyDictionary[Any, tuple[_Rerun, int]]] = ContextVar("outputs")


@contextmanager
def selective_recomputation() -> Iterator[None]:
    """Wrap a forward pass. Activation checkpointing takes over in the layers that use it."""
    token = _OUTPUTS.set(WeakKeyDictionary())
    try:
        with torch.autograd.graph.saved_tensors_hooks(_pack, lambda packed: packed()):
            yield
    finally:
        _OUTPUTS.reset(token)


def recomputable(kernel: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Run a deterministic kernel whose tensor arguments are saved for the backward pass anyway."""
    output, outputs = kernel(*arguments), _OUTPUTS.get(None)
    if outputs is not None and output.requires_grad and output.is_contiguous():
        kept, dtype = list(map(_kept, arguments)), output.dtype
        # Several projections may share the output. It is freed after the last one's backward pass.
        rerun = functools.cache(lambda: kernel(*kept).to(dtype).contiguous())
        outputs[output.untyped_storage()] = rerun, output._version
    return output


def _kept(argument: Any) -> Any:
    if isinstance(argument, nn.Parameter):  # ZeRO-3 may have released it by the backward pass.
        return argument.detach().clone()
    return argument.detach() if torch.is_tensor(argument) else argument


def _pack(tensor: Tensor) -> _Rerun:
    known = tensor.layout == torch.strided and _OUTPUTS.get().get(tensor.untyped_storage())
    if known and tensor._version == known[1]:
        rerun, view = known[0], (tensor.shape, tensor.stride(), tensor.storage_offset())
        return lambda: rerun().as_strided(*view)
    # ZeRO-3 swaps a parameter's data, so it is saved as itself. Any other would make a cycle.
    saved = tensor if isinstance(tensor, nn.Parameter) else tensor.detach()
    return lambda: saved
