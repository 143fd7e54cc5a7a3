"""These are DeepSpeed's learning-rate schedules, as functions of the number of updates so far.

They give the values that its classes would, quirks included, and need no DeepSpeed.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveInt


@dataclass(frozen=True)
class _Run:
    peak: float
    warmup: int
    total: int


@dataclass(frozen=True)
class _Warmup(_Run):
    warmup_type: Literal["log", "linear"] = "log"

    def share(self, updates: int, afterwards: Callable[[int, int], float]) -> float:
        """Return the fraction of the way from floor to peak. DeepSpeed's count lags by one."""
        lagged, length = max(0, updates - 1), max(2, self.warmup)
        if lagged >= length:
            return afterwards(lagged - length, max(1, self.total - length))
        return lagged / length if self.warmup_type == "linear" else math.log(lagged + 1, length)


@dataclass(frozen=True)
class WarmupLR(_Warmup):
    warmup_min_lr: NonNegativeFloat = 0.0

    def __call__(self, updates: int) -> dict[str, Any]:
        share = self.share(updates, self._afterwards)
        return {"lr": self.warmup_min_lr + (self.peak - self.warmup_min_lr) * share}

    def _afterwards(self, done: int, length: int) -> float:
        return 1.0


class WarmupDecayLR(WarmupLR):
    def _afterwards(self, done: int, length: int) -> float:
        return max(0.0, (self.total - max(2, self.warmup) - done) / length)


@dataclass(frozen=True)
class WarmupCosineLR(_Warmup):
    warmup_min_ratio: NonNegativeFloat = 0.0
    cos_min_ratio: NonNegativeFloat = 1e-4

    def __call__(self, updates: int) -> dict[str, Any]:
        def cosine(done: int, length: int) -> float:
            return (1 + math.cos(math.pi * min(1, (done + 1) / length))) / 2

        floor = self.cos_min_ratio if updates > max(2, self.warmup) else self.warmup_min_ratio
        ratio = floor + (1 - floor) * self.share(updates, cosine)
        return {"lr": self.peak * ratio if updates else 0.0}


@dataclass(frozen=True)
class LRRangeTest(_Run):
    """This learning rate starts at `peak` and rises without end."""

    lr_range_test_step_size: PositiveInt = 2000
    lr_range_test_step_rate: float = 1.0
    lr_range_test_staircase: bool = False

    def __call__(self, updates: int) -> dict[str, Any]:
        intervals = updates / self.lr_range_test_step_size
        if self.lr_range_test_staircase:
            intervals = math.floor(intervals)
        return {"lr": self.peak * (1 + self.lr_range_test_step_rate * intervals)}


@dataclass(frozen=True)
class OneCycle(_Run):
    cycle_min_lr: NonNegativeFloat | None = None  # a tenth of the peak
    cycle_first_step_size: PositiveInt = 2000
    cycle_second_step_size: NonNegativeInt | None = None
    cycle_first_stair_count: NonNegativeInt = 0
    cycle_second_stair_count: NonNegativeInt | None = None
    decay_step_size: NonNegativeInt = 0
    decay_lr_rate: NonNegativeFloat = 0.0
    cycle_momentum: bool = True
    cycle_min_mom: NonNegativeFloat = 0.8
    cycle_max_mom: NonNegativeFloat = 0.9
    decay_mom_rate: float = 0.0

    def __call__(self, updates: int) -> dict[str, Any]:
        up = self.cycle_first_step_size
        down = _given_or(self.cycle_second_step_size, up)
        floor = _given_or(self.cycle_min_lr, self.peak / 10)
        if updates <= up + down:
            height = self._height(updates % (up + down), up, down)
            lr = floor + (self.peak - floor) * height
            # The first update alone takes the lowest momentum.
            fall = height if updates else 1
            momentum = self.cycle_max_mom - (self.cycle_max_mom - self.cycle_min_mom) * fall
        else:
            intervals = (updates - up - down) / self.decay_step_size if self.decay_step_size else 0
            lr = floor / (1 + self.decay_lr_rate * intervals)
            momentum = self.cycle_max_mom * (1 + self.decay_mom_rate * intervals)
        return {"lr": lr, "betas": (momentum, 0.99)} if self.cycle_momentum else {"lr": lr}

    def _height(self, position: int, up: int, down: int) -> float:
        if position <= up:
            distance, length, stairs = position, up, self.cycle_first_stair_count
        else:
            distance, length = up + down - position, down
            stairs = _given_or(self.cycle_second_stair_count, self.cycle_first_stair_count)
        return (distance * stairs // length) / stairs if stairs else distance / length


def _given_or(value: Any, default: Any) -> Any:
    return default if value is None else value
