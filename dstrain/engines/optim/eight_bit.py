"""AdamW whose moments are held in 8 bits, and updated by bitsandbytes' kernel.

This is Dettmers et al. 2021, "8-bit Optimizers via Block-wise Quantization". Its blocks follow the
tensors that the engine hands it, which under ZeRO are flat shards. A checkpoint therefore holds the
moments dequantised, as AdamW's, and any layout quantises them into blocks of its own.
"""

import functools
import math
from collections.abc import Iterator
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


class AdamW8bit(Optimizer):
    def __init__(self, params: Any, lr: float, betas: tuple[float, float], eps: float) -> None:
        self._update = bitsandbytes("--optim adamw_8bit").optimizer_update_8bit_blockwise
        super().__init__(params, {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0})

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
        moments = {name: torch.empty_like(weight) for name in _IS_SIGNED}
        for name, moment in moments.items():
            codebook, (codes, scales) = (
                _checkpoint_codebook(name, weight.device),
                _parts(state, name),
            )
            for part, blocks in _chunks(weight):
                each = scales[blocks].repeat_interleave(_BLOCK)[: len(codes[part])]
                moment.view(-1)[part] = codebook[codes[part].int()] * each
        return moments | {"step": state["step"]}

    def quantise_state(self, weight: Tensor) -> None:
        """Replace the fp32 moments that an engine has loaded into the state with 8-bit ones."""
        state = self.state[weight]
        for name in _IS_SIGNED.keys() & state.keys():
            moment, codebook = state.pop(name).view(-1), _checkpoint_codebook(name, weight.device)
            codes, scales = _allocate(state, name, weight)
            for part, blocks in _chunks(weight):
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
                _allocate(state, name, weight)
        count = int(state["step"].add_(1))
        (first, first_scales), (second, second_scales) = (_parts(state, n) for n in _IS_SIGNED)
        assert weight.grad is not None
        values, gradient = weight.view(-1), weight.grad.reshape(-1)
        for part, blocks in _chunks(weight):
            self._update(
                "adam",
                *(gradient[part], values[part], first[part], second[part]),
                *(*group["betas"], 0.0, 0.0, group["eps"], count, group["lr"]),
                *(_codebook(name, weight.device) for name in _IS_SIGNED),
                *(first_scales[blocks], second_scales[blocks]),
                weight_decay=group["weight_decay"],
            )


def state_to_save(optimizer: Optimizer, weight: Tensor) -> dict[str, Any]:
    """Return a weight's optimizer state in the form that every layout reads."""
    if isinstance(optimizer, AdamW8bit):
        return optimizer.dequantised_state(weight)
    return dict(optimizer.state.get(weight, {}))


def finish_loading(optimizer: Optimizer, weight: Tensor) -> None:
    """Call this once a weight's optimizer state has been loaded in that form."""
    if isinstance(optimizer, AdamW8bit):
        optimizer.quantise_state(weight)


def _allocate(state: dict[str, Any], name: str, weight: Tensor) -> tuple[Tensor, Tensor]:
    state[f"{name}_codes"] = weight.new_zeros(weight.numel(), dtype=torch.uint8)
    state[f"{name}_scales"] = weight.new_zeros(math.ceil(weight.numel() / _BLOCK))
    return _parts(state, name)


def _parts(state: dict[str, Any], name: str) -> tuple[Tensor, Tensor]:
    return state[f"{name}_codes"], state[f"{name}_scales"]


def _chunks(weight: Tensor) -> Iterator[tuple[slice, slice]]:
    """Yield each chunk's range of elements, and its range of blocks."""
    size = _CHUNK[weight.device.type]
    for start in range(0, weight.numel(), size):
        yield slice(start, start + size), slice(start // _BLOCK, (start + size) // _BLOCK)


@functools.cache
def _codebook(name: str, device: torch.device) -> Tensor:
    codebook: Tensor = bitsandbytes().create_dynamic_map(signed=_IS_SIGNED[name])
    return codebook.to(device)


def _checkpoint_codebook(name: str, device: torch.device) -> Tensor:
    """Return the codebook with -1 for its lowest -0.993, so that a block keeps its scale."""
    codebook = _codebook(name, device).clone()
    codebook[0] = -1.0 if _IS_SIGNED[name] else 0.0
    return codebook
