"""Quantises a weight with bitsandbytes into one flat tensor of bytes, and dequantises it again.

The scales are in that tensor too, so ZeRO-3 shards and gathers them with the codes:

    int8           codes [rows x columns]   fp32 scales [rows]
    4-bit          codes [blocks x 32]      fp32 scales [blocks]
    4-bit, nested  codes [blocks x 32]      fp32 scales of scales [blocks / 256], their codebook
                                            [256] and offset [1]          8-bit scales [blocks]
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from dstrain.config.quantisation import Quantisation
from dstrain.core.extras import bitsandbytes

_NESTED_BLOCK = _CODEBOOK = 256
_ALIGNMENT = 16
_CHUNK = 2**20  # Weights are quantised this many at a time, which bounds the temporary memory.


@dataclass(frozen=True)
class Packing:
    """The layout of one quantised weight. A linear layer's `shape` is [out, in]."""

    quantisation: Quantisation
    shape: tuple[int, ...]

    @cached_property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return sum(self._sections)

    def quantise(self, weight: Tensor, device: torch.device | str = "cpu") -> Tensor:
        """Return the packed bytes on `device`. They are the same for any dtype of equal values."""
        bnb, scheme = bitsandbytes(), self.quantisation
        codes, scales = [], []
        for chunk in weight.reshape(-1).split(max(1, _CHUNK // self._block) * self._block):
            chunk = chunk.to(device)
            if scheme.kind == "int8":
                part, scale, _ = bnb.int8_vectorwise_quant(chunk.view(-1, self._block).half())
            else:
                settings = {"blocksize": self._block, "quant_type": scheme.kind}
                part, state = bnb.quantize_4bit(chunk.float(), **settings)
                scale = state.absmax
            codes.append(part.view(-1))
            scales.append(scale)
        absmax = torch.cat(scales)
        if not scheme.is_nested:
            return self.pack(torch.cat(codes), absmax)
        # The kernels for this step round differently on each device, and so does a parallel mean.
        absmax = absmax.cpu()
        with _one_thread():
            offset = absmax.mean()
        absmax, nested = bnb.quantize_blockwise(absmax - offset, blocksize=_NESTED_BLOCK)
        return self.pack(torch.cat(codes), absmax, nested, offset)

    def pack(self, codes: Tensor, absmax: Tensor, nested: Any = None, offset: Any = None) -> Tensor:
        """Join the parts of a weight that is already quantised. `nested` is a QuantState."""
        parts = [codes, absmax.float()]
        if nested is not None:
            parts = [codes, torch.cat([nested.absmax, nested.code, offset[None]]).float(), absmax]
        packed = codes.new_zeros(self.nbytes, dtype=torch.uint8)
        for section, part in zip(packed.split(self._sections), parts, strict=True):
            content = part.reshape(-1).view(torch.uint8)[: len(section)]
            section[: len(content)] = content
        return packed

    def dequantise(
        self, packed: Tensor, dtype: torch.dtype, start: int = 0, stop: int | None = None
    ) -> Tensor:
        """Return a range of the flattened weight, at the cost of only that range."""
        scheme, block = self.quantisation, self._block
        stop = self.numel if stop is None else stop
        group = _NESTED_BLOCK if scheme.is_nested else 1
        first, last = start // block // group * group, math.ceil(stop / block)
        codes, floats, *nested_scales = packed.split(self._sections)
        floats = floats.view(torch.float32)
        if scheme.kind == "int8":
            rows = codes[first * block : last * block].view(torch.int8).view(-1, block)
            values = rows.float().mul_(floats[first:last, None] / 127).to(dtype)
        else:
            bnb, absmax = bitsandbytes(), floats[first:last]
            if scheme.is_nested:
                count = math.ceil(self._blocks / group)
                absmax = bnb.dequantize_blockwise(
                    nested_scales[0][first:last],
                    absmax=floats[first // group : math.ceil(last / group)],
                    code=floats[count : count + _CODEBOOK],
                    blocksize=group,
                ).add_(floats[count + _CODEBOOK])
            # One block to a row, because the CPU kernel has no fast path for rows of odd length.
            shape = torch.Size((last - first, block))
            state = bnb.QuantState(absmax, shape, None, block, scheme.kind, dtype)
            values = bnb.dequantize_4bit(codes[first * block // 2 : last * block // 2, None], state)
        return values.view(-1)[start - first * block : stop - first * block]

    @cached_property
    def _block(self) -> int:
        return self.shape[-1] if self.quantisation.kind == "int8" else self.quantisation.block_size

    @cached_property
    def _blocks(self) -> int:
        return math.ceil(self.numel / self._block)

    @cached_property
    def _sections(self) -> list[int]:
        """Return the bytes of each part, padded so that the next is aligned."""
        blocks, scheme = self._blocks, self.quantisation
        sizes = [blocks * self._block // (1 if scheme.kind == "int8" else 2), 4 * blocks]
        if scheme.is_nested:
            sizes[1:] = [4 * (math.ceil(blocks / _NESTED_BLOCK) + _CODEBOOK + 1), blocks]
        return [math.ceil(size / _ALIGNMENT) * _ALIGNMENT for size in sizes]


@contextmanager
def _one_thread() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)
