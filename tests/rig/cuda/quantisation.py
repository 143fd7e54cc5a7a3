"""bitsandbytes' CUDA operators, computed by its CPU kernels. Their limits are assertions."""

import functools
import importlib.util

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

_library = torch.library.Library("bitsandbytes", "IMPL")
_IN_PLACE = "optimizer_update_8bit_blockwise"
_OTHERS = ("quantize_4bit", "dequantize_4bit", "dequantize_blockwise", "int8_vectorwise_quant")


def install():
    """Call this before the device appears, or bitsandbytes looks for CUDA's libraries."""
    if importlib.util.find_spec("bitsandbytes"):
        importlib.import_module("bitsandbytes")
        for name in (_IN_PLACE, *_OTHERS):
            _library.impl(name, functools.partial(_on_host, name), "CUDA")


def _on_host(name, *arguments):
    tensors = list(filter(torch.is_tensor, arguments))
    assert all(one.is_cuda and one.is_contiguous() for one in tensors), f"{name} takes pointers"
    assert name != "int8_vectorwise_quant" or tensors[0].dtype == torch.float16
    copies = tree_map_only(torch.Tensor, torch.Tensor.cpu, arguments)
    result = getattr(torch.ops.bitsandbytes, name).default(*copies)
    if name == _IN_PLACE:
        for tensor, copy in zip(tensors, filter(torch.is_tensor, tree_leaves(copies)), strict=True):
            tensor.copy_(copy)
    return tree_map_only(torch.Tensor, lambda one: one.to(tensors[0].device), result)
