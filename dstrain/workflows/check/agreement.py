"""Whether a step's loss and gradient are the reference's, and if not, how they differ."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dstrain.workflows.check.reference import PlainStep

# These are relative to the reference's value. Rounding in fp32 stays well below them.
_LOSS_TOLERANCE, _GRADIENT_TOLERANCE = 1e-4, 1e-3
_ROUNDED_LOSS_TOLERANCE, _ROUNDED_GRADIENT_TOLERANCE = 2**-8, 5 * 2**-8
# A run may be off by this many times as much as the reference itself is in bf16.
NOISE_FACTOR = 3
_PIECE = 2**22  # Tensors are compared in pieces of this many elements, to keep fp64 copies small.


@dataclass
class Difference:
    """The difference between a gradient and the reference's, added up one tensor at a time."""

    expected: dict[str, Tensor]
    errors: dict[str, float] = field(default_factory=dict)  # Errors and sizes are squared norms.
    sizes: dict[str, float] = field(default_factory=dict)
    overlap: float = 0.0

    def add(self, name: str, actual: Tensor) -> None:
        self.errors[name] = self.sizes[name] = 0.0
        pieces = (one.flatten().split(_PIECE) for one in (actual, self.expected[name]))
        for ours, theirs in zip(*pieces, strict=True):
            ours, theirs = ours.to(theirs.device, torch.float64), theirs.double()
            self.errors[name] += float((ours - theirs).square().sum())
            self.sizes[name] += float(theirs.square().sum())
            self.overlap += float(ours @ theirs)

    @property
    def norm(self) -> float:
        return math.sqrt(sum(self.sizes.values())) or 1e-30

    @property
    def error(self) -> float:
        return math.sqrt(sum(self.errors.values())) / self.norm

    @property
    def scale(self) -> float:
        """Return the factor that would bring the reference's gradient closest to the run's."""
        return self.overlap / self.norm**2 if any(self.sizes.values()) else 1.0

    @property
    def error_apart_from_scale(self) -> float:
        rest = math.sqrt(max(0.0, self.error**2 - (self.scale - 1) ** 2))
        return rest / abs(self.scale) if self.scale else 0.0

    def outliers(self, tolerance: float) -> list[str]:
        """Return the tensors that are off, worst first. The total would hide a small one."""
        # While lora_B is near 0, all of lora_A's gradients are tiny, so they get their own floor.
        lora_a = {name for name in self.sizes if ".lora_A." in name}
        a_norm = math.sqrt(sum(self.sizes[name] for name in lora_a)) or self.norm
        floors = {name: 0.1 * (a_norm if name in lora_a else self.norm) for name in self.sizes}
        excess = {
            name: math.sqrt(error) / (5 * math.sqrt(self.sizes[name]) + floors[name])
            for name, error in self.errors.items()
        }
        off = (name for name in excess if not excess[name] <= tolerance)  # NaN counts as off.
        return sorted(off, key=lambda name: -excess[name])


@dataclass
class Comparison:
    """One step beside the reference. `rounded` is None in fp32, and is called only if needed."""

    expected: PlainStep
    rounded: Callable[[], PlainStep] | None
    difference: Difference
    ranks: int

    def loss_fault(self, loss: float) -> str | None:
        expected = float(self.expected.shares.sum())
        share = _ROUNDED_LOSS_TOLERANCE if self.rounded else _LOSS_TOLERANCE
        excess = abs(loss - expected) - share * max(1.0, abs(expected))
        if excess <= 0 or excess <= NOISE_FACTOR * self._noise[0]:
            return None
        return f"the loss is {loss:.6g}, and the reference's {expected:.6g}"

    def gradient_fault(self, norm: float) -> str | None:
        """Return what is wrong with the gradient, or with the `norm` that the run clips by."""
        least = _ROUNDED_GRADIENT_TOLERANCE if self.rounded else _GRADIENT_TOLERANCE
        return self._fault(norm, least, least) and self._fault(
            norm, max(least, NOISE_FACTOR * self._noise[1]), max(least, self._noise[1])
        )

    @property
    def remark(self) -> str:
        is_measured = self.rounded and "_noise" in vars(self)
        return f" (bf16 puts the reference itself {self._noise[1]:.1%} off)" if is_measured else ""

    def _fault(self, norm: float, tolerance: float, scale_tolerance: float) -> str | None:
        difference = self.difference
        if not math.isfinite(norm):
            return "the gradient is not finite"
        is_scaled = not abs(difference.scale - 1) <= scale_tolerance
        if is_scaled and difference.error_apart_from_scale <= tolerance:
            return f"the gradient is scaled wrongly: it is {self._times(difference.scale)}"
        outliers = difference.outliers(tolerance)
        if outliers or not difference.error <= tolerance:
            worst = next(iter(outliers), max(difference.errors, key=difference.errors.__getitem__))
            return (
                f"the gradient is off by {difference.error:.2%} of its norm, where {tolerance:.2%} "
                f"is allowed; {len(outliers)} of {len(difference.errors)} tensors stand out, "
                f"{worst} most"
            )
        if abs(norm - difference.norm) > tolerance * difference.norm + 1e-12:
            times = self._times(norm / difference.norm)
            return f"the gradient's norm is scaled wrongly: it is {times}"
        return None

    def _times(self, factor: float) -> str:
        text = f"{factor:.3g} times the reference's"
        for guess, how in ((self.ranks, "multiplied"), (1 / self.ranks, "divided")):
            if self.ranks > 1 and math.isclose(factor, guess, rel_tol=0.03):
                return f"{text}, as if {how} by the number of ranks once too often"
        return text

    @functools.cached_property
    def _noise(self) -> tuple[float, float]:
        """Return the error that rounding alone causes in this step's loss and gradient."""
        if self.rounded is None:
            return 0.0, 0.0
        rounded, difference = self.rounded(), Difference(self.expected.gradient)
        for name, gradient in rounded.gradient.items():
            difference.add(name, gradient)
        return float((rounded.shares - self.expected.shares).abs().sum()), difference.error
