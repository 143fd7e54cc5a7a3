"""AdamW whose moments are held in 8 bits, and updated by bitsandbytes' kernel.

This is Dettmers et al. 2021, "8-bit Optimizers via Block-wise Quantization". Under ZeRO it is
handed flat shards, and cuts them into the blocks that the parameters have on one process. Only a
block that two ranks share is rounded differently. A checkpoint holds the moments dequantised.
"""

import functools
import itertools
import math
from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.optim import Optimizer

from dstrain.core.extras import bitsandbytes

_BLOCK = 256
# The CPU kernel makes fp32 copies of what it updates, and CUDA's counts elements in 32 bits.
_CHUNK = {"cpu": 2**18, "cuda": 2**26}
_IS_SIGNED = {"exp_avg": True, "exp_avg_sq": False}
_Chunk = tuple[slice, slice]  # What one call of the kernel updates: its elements, and its blocks.


class AdamW8bit(Optimizer):
    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float) -> None:
        self._update = bitsandbytes("--optim adamw_8bit").optimizer_update_8bit_blockwise
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})
        self._chunks: dict[Tensor, list[_Chunk]] = {}

    def set_pieces(self, flat: Tensor, pieces: Iterable[tuple[int, slice]]) -> None:
        """Say where each piece of a flat shard starts in its parameter, and where it is here.

        A block that spanned two parameters would round the smaller one's moments away.
        """
        size, chunks, count = _CHUNK[flat.device.type], [], 0
        for start, within in pieces:
            aligned = min(within.start + -start % _BLOCK, within.stop)
            bounds = sorted({within.start, *range(aligned, within.stop, size), within.stop})
            for first, last in itertools.pairwise(bounds):
                blocks = slice(count, count := count + math.ceil((last - first) / _BLOCK))
                chunks.append((slice(first, last), blocks))
        self._chunks[flat] = chunks

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                if weight.grad is not None:
                    self._step(weight, group)

    def dequantised_state(self, weight: Tensor) -> dict[str, Any]:
        """Return the state that torch's AdamW would have. `quantise_state` restores it exactly."""
        if not (state := self.state.get(weight)):
            return {}
        moments = {name: torch.zeros_like(weight) for name in _IS_SIGNED}
        for name, moment in moments.items():
            codebook, (codes, scales) = (
                _checkpoint_codebook(name, weight.device),
                _parts(state, name),
            )
            for part, blocks in self._chunks_of(weight):
                each = scales[blocks].repeat_interleave(_BLOCK)[: len(codes[part])]
                moment.view(-1)[part] = codebook[codes[part].int()] * each
        return moments | {"step": state["step"]}

    def quantise_state(self, weight: Tensor) -> None:
        """Replace the fp32 moments that an engine has loaded into the state with 8-bit ones."""
        state = self.state[weight]
        for name in _IS_SIGNED.keys() & state.keys():
            moment, codebook = state.pop(name).view(-1), _checkpoint_codebook(name, weight.device)
            codes, scales = self._allocate(state, name, weight)
            for part, blocks in self._chunks_of(weight):
                values = moment[part]
                rows = F.pad(values, (0, -len(values) % _BLOCK)).view(-1, _BLOCK)
                scales[blocks] = rows.abs().amax(1)
                normalised = (rows / scales[blocks, None]).nan_to_num_().view(-1)[: len(values)]
                codes[part] = torch.bucketize(normalised, (codebook[1:] + codebook[:-1]) / 2)

    def _step(self, weight: Tensor, group: dict[str, Any]) -> None:
        state = self.state[weight]
        if not state:
            state["step"] = torch.tensor(0.0)
            for name in _IS_SIGNED:
                self._allocate(state, name, weight)
        count = int(state["step"].add_(1))
        (first, first_scales), (second, second_scales) = (_parts(state, n) for n in _IS_SIGNED)
        assert weight.grad is not None
        values, gradient = weight.view(-1), weight.grad.reshape(-1)
        for part, blocks in self._chunks_of(weight):
            self._update(
                "adam",
                *(gradient[part], values[part], first[part], second[part]),
                *(*group["betas"], 0.0, 0.0, group["eps"], count, group["lr"]),
                *(_codebook(name, weight.device) for name in _IS_SIGNED),
                *(first_scales[blocks], second_scales[blocks]),
                weight_decay=group["weight_decay"],
            )

    def _chunks_of(self, weight: Tensor) -> list[_Chunk]:
        if weight not in self._chunks:
            self.set_pieces(weight, [(0, slice(0, weight.numel()))])
        return self._chunks[weight]

    def _allocate(self, state: dict[str, Any], name: str, weight: Tensor) -> tuple[Tensor, Tensor]:
        blocks = max((blocks.stop for _, blocks in self._chunks_of(weight)), default=0)
        state[f"{name}_codes"] = weight.new_zeros(weight.numel(), dtype=torch.uint8)
        state[f"{name}_scales"] = weight.new_zeros(blocks)
        return _parts(state, name)


def state_to_save(optimizer: Optimizer, weight: Tensor) -> dict[str, Any]:
    """Return a weight's optimizer state in the form that every layout reads."""
    if isinstance(optimizer, AdamW8bit):
        return optimizer.dequantised_state(weight)
    return dict(optimizer.state.get(weight, {}))


def finish_loading(optimizer: Optimizer, weight: Tensor) -> None:
    """Call this once a weight's optimizer state has been loaded in that form."""
    if isinstance(optimizer, AdamW8bit):
        optimizer.quantise_state(weight)


def _parts(state: dict[str, Any], name: str) -> tuple[Tensor, Tensor]:
    return state[f"{name}_codes"], state[f"{name}_scales"]


@functools.cache
def _codebook(name: str, device: torch.device) -> Tensor:
    codebook: Tensor = bitsandbytes().create_dynamic_map(signed=_IS_SIGNED[name])
    return codebook.to(device)


def _checkpoint_codebook(name: str, device: torch.device) -> Tensor:
    """Return the codebook with -1 for its lowest -0.993, so that a block keeps its scale."""
    codebook = _codebook(name, device).clone()
    codebook[0] = -1.0 if _IS_SIGNED[name] else 0.0
    return codebook
