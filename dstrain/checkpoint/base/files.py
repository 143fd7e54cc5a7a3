"""Lists the weights in a model's files. Quantised ones are dequantised when they are read.

A quantised weight is stored as several tensors, which are listed here as the one that they encode.
"""

import json
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from transformers.integrations.mxfp4 import convert_moe_packed_tensors
from transformers.modeling_utils import load_state_dict

from dstrain.checkpoint.base.packing import Packing
from dstrain.checkpoint.stored import LazyTensor, StoredSlice, StoredTensor
from dstrain.config.quantisation import Quantisation
from dstrain.core.errors import UserError
from dstrain.core.extras import bitsandbytes

_BNB_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(nf4|fp4)")
_BNB_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
# These serve only kernels that quantise activations or the key-value cache.
_FOR_KERNELS = re.compile(r".*[._](activation_scale|input_scale(_ub)?|[kv]_scale|weight_format)")
_MX_BLOCK_BYTES = 16  # 32 weights of 4 bits share an exponent.


def weights_in(files: Sequence[Path], stored_as: Mapping[str, Any] | None) -> dict[str, LazyTensor]:
    """Return the weights by key. `stored_as` is the quantization_config of the model, if any."""
    tensors: dict[str, LazyTensor] = {}
    for file in files:
        is_safe = file.suffix == ".safetensors"
        # transformers lacks some of safetensors' dtypes. No page of the mapped file is touched.
        listed = load_file(file) if is_safe else load_state_dict(file, map_location="meta")
        for key, meta in listed.items():
            shape, whole = tuple(meta.shape), [StoredSlice(file, key, 0, meta.numel())]
            tensors[key] = (StoredTensor if is_safe else _Pickled)(shape, meta.dtype, whole)
    if not stored_as:
        return tensors
    for key in list(tensors):
        if key in tensors:
            _join_parts(key, tensors, stored_as)
    return {key: one for key, one in tensors.items() if not _FOR_KERNELS.fullmatch(key)}


def _join_parts(key: str, tensors: dict[str, LazyTensor], stored_as: Mapping[str, Any]) -> None:
    """If `key` marks a quantised weight, replace all of that weight's tensors by one."""
    module, tensor = key.rpartition(".")[0], tensors[key]
    scale_keys = (f"{key}_scale_inv", f"{key}_scale", f"{module}.scale", f"{module}.qscale_weight")
    scale_key = next((one for one in scale_keys if one in tensors and one != key), None)
    if found := _BNB_STATE.fullmatch(key):
        name, state = found[1], json.loads(tensors.pop(key).read_full().numpy().tobytes())
        keys = {part: f"{name}.{part}" for part in _BNB_PARTS}
        parts = {part: tensors.pop(one) for part, one in keys.items() if one in tensors}
        scheme = Quantisation(state["quant_type"], "nested_absmax" in parts, state["blocksize"])
        shape, parts["codes"] = tuple(state["shape"]), tensors[name]
        tensors[name] = Prequantised(shape, scheme, parts, state.get("nested_offset"))
    elif key.endswith(".SCB"):
        parts = {"codes": tensors[f"{module}.weight"], "absmax": tensors.pop(key)}
        tensors[f"{module}.weight"] = Prequantised(
            parts["codes"].shape, Quantisation("int8"), parts
        )
    elif key.endswith("_blocks") and (name := key.removesuffix("_blocks")) + "_scales" in tensors:
        experts, outputs, blocks, size = tensor.shape
        shape = (experts, 2 * blocks * size, outputs)
        tensors[name] = _MXFP4(shape, tensors.pop(key), tensors.pop(f"{name}_scales"))
    elif scale_key and tensor.dtype == torch.int8:  # DeepSeek's experts, among its FP8 weights
        tensors[key] = _MXFP4(
            (tensor.shape[0], 2 * tensor.shape[1]), tensor, tensors.pop(scale_key)
        )
    elif scale_key and tensor.dtype.itemsize == 1 and tensor.dtype.is_floating_point:
        block = tuple(stored_as.get("weight_block_size") or ())
        tensors[key] = _FP8(tensor.shape, tensor, tensors.pop(scale_key), block, key)


class _Pickled(StoredTensor):
    def read_full(self, dtype: torch.dtype | None = None) -> Tensor:
        (whole,) = self.slices
        mapped: Tensor = load_state_dict(whole.file)[whole.key]
        return mapped.to(dtype or self.dtype, copy=True, memory_format=torch.contiguous_format)


@dataclass(frozen=True)
class Prequantised(LazyTensor):
    """A weight that bitsandbytes has quantised."""

    shape: tuple[int, ...]
    quantisation: Quantisation
    parts: Mapping[str, LazyTensor]
    offset: float | None = None
    dtype: torch.dtype = torch.float32

    @property
    def packing(self) -> Packing:
        return Packing(self.quantisation, self.shape)

    def read_packed(self) -> Tensor:
        parts = {name: part.read_full() for name, part in self.parts.items()}
        if not self.quantisation.is_nested:
            return self.packing.pack(parts["codes"], parts["absmax"])
        nested = bitsandbytes().QuantState(parts["nested_absmax"], code=parts["nested_quant_map"])
        return self.packing.pack(parts["codes"], parts["absmax"], nested, torch.tensor(self.offset))

    def read_full(self, dtype: torch.dtype | None = None) -> Tensor:
        return self.packing.dequantise(self.read_packed(), dtype or self.dtype).view(self.shape)


@dataclass(frozen=True)
class _FP8(LazyTensor):
    """A weight in FP8, with a scale for each block, for each row, or for all of it."""

    shape: tuple[int, ...]
    codes: LazyTensor
    scales: LazyTensor
    block: tuple[int, ...]  # [rows, columns], if the config says
    key: str
    dtype: torch.dtype = torch.float32

    def read_full(self, dtype: torch.dtype | None = None) -> Tensor:
        scales = self.scales.read_full(torch.float32)
        if self.scales.dtype == torch.uint8:  # These are exponents alone.
            scales = (scales - 127).exp2()
        scales = scales.view(*scales.shape, *[1] * (len(self.shape) - scales.ndim))
        for axis, size in zip((-2, -1), self.block or (0, 0), strict=True):
            length, count = self.shape[axis], scales.shape[axis]
            if not size or math.ceil(length / size) != count:
                size = length // count if length % count == 0 else 0
            if not size:
                raise UserError(
                    f"the scales of {self.key} do not divide it into blocks of a known size\n"
                    "Set weight_block_size in the quantization_config of its config.json."
                )
            if count > 1:
                scales = scales.repeat_interleave(size, axis).narrow(axis, 0, length)
        return self.codes.read_full(torch.float32).mul_(scales).to(dtype or self.dtype)


@dataclass(frozen=True)
class _MXFP4(LazyTensor):
    """A stack of experts as [experts, in, out], or a matrix as [out, in]. bf16 is exact."""

    shape: tuple[int, ...]
    codes: LazyTensor
    exponents: LazyTensor
    dtype: torch.dtype = torch.bfloat16

    def read_full(self, dtype: torch.dtype | None = None) -> Tensor:
        exponents = self.exponents.read_full()
        if exponents.dtype.itemsize > 1:  # They are stored as the powers of two themselves.
            exponents = exponents.to(torch.float8_e8m0fnu)
        exponents = exponents.view(torch.uint8).view(-1, *exponents.shape[-2:])
        codes = self.codes.read_full().view(torch.uint8).view(*exponents.shape, _MX_BLOCK_BYTES)
        stack: Tensor = convert_moe_packed_tensors(codes, exponents, dtype=self.dtype)
        return (stack if len(self.shape) == 3 else stack[0].T).contiguous().to(dtype or self.dtype)
