"""Lazy tensors that are put together from pieces of another trainer's flat buffers."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from dstrain.checkpoint.stored import LazyTensor, StoredTensor
from dstrain.core.stripes import Stripes

_BNB_MOMENTS = {"1": "exp_avg", "2": "exp_avg_sq"}
_BNB_BLOCKS = (256, 2048)  # The second is that of releases before 0.44.


class Flat(Protocol):
    def __getitem__(self, part: slice, /) -> Tensor: ...


class Piece(NamedTuple):
    flat: Flat
    start: int
    length: int


@dataclass(frozen=True)
class Pieced(StoredTensor):
    """The flattened tensor is its pieces, one after another."""

    pieces: Sequence[Piece]

    @classmethod
    def of(cls, whole: Tensor | LazyTensor) -> "Pieced":
        flat = whole.reshape(-1) if isinstance(whole, Tensor) else _Unread(whole)
        shape = tuple(whole.shape)
        return cls(shape, whole.dtype, (), [Piece(flat, 0, torch.Size(shape).numel())])

    def read(
        self,
        start: int,
        length: int,
        dtype: torch.dtype | None = None,
        stripes: Stripes | None = None,
    ) -> Tensor:
        if stripes:
            return super().read(start, length, dtype, stripes)
        values, at = torch.empty(length, dtype=dtype or self.dtype), 0
        for flat, origin, size in self.pieces:
            first, end = max(start, at), min(start + length, at + size)
            if first < end:
                values[first - start : end - start] = flat[origin + first - at : origin + end - at]
            at += size
        return values


@dataclass(frozen=True)
class _Unread:
    tensor: LazyTensor

    def __getitem__(self, part: slice) -> Tensor:
        return self.tensor.read_full().flatten()[part]


@dataclass(frozen=True)
class _EightBit:
    """A moment of bitsandbytes: a code for each element, and a scale for each block."""

    codes: Tensor
    values: Tensor
    scales: Tensor

    def __getitem__(self, part: slice) -> Tensor:
        block = next(n for n in _BNB_BLOCKS if n * len(self.scales) >= len(self.codes))
        blocks = torch.arange(part.start, part.stop) // block
        return self.values[self.codes[part].long()] * self.scales[blocks]


def moments_of(state: Mapping[str, Any]) -> dict[str, Flat | int]:
    """Return one parameter's optimizer state under torch's names, with each tensor flattened."""
    state = {**state, **state.get("__bnb_optimizer_quant_state__", {})}
    moments: dict[str, Flat | int] = {"step": int(state["step"])} if "step" in state else {}
    if "state1" not in state:
        tensors = {key: one for key, one in state.items() if torch.is_tensor(one) and key != "step"}
        return moments | {key: one.reshape(-1) for key, one in tensors.items()}
    for number, name in _BNB_MOMENTS.items():
        if (flat := state.get(f"state{number}")) is not None:
            moments[name] = flat = flat.reshape(-1)
            if flat.dtype == torch.uint8:
                moments[name] = _EightBit(flat, state[f"qmap{number}"], state[f"absmax{number}"])
    return moments
