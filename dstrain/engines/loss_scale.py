"""dstrain does fp16 loss scaling itself, so that it is the same on every backend."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any


@dataclass
class LossScale:
    """This is a loss scale. The default, a fixed scale of 1, is what fp32 and bf16 use."""

    value: float = 1.0
    is_dynamic: bool = False
    minimum: float = 1.0
    window: int = 1000  # updates without an overflow after which the scale doubles
    clean_updates: int = 0

    @classmethod
    def for_fp16(cls, section: Mapping[str, Any]) -> "LossScale":
        """Return the scale that a DeepSpeed config's "fp16" section sets, with its defaults."""
        if section.get("loss_scale"):
            return cls(section["loss_scale"])
        return cls(
            2.0 ** section.get("initial_scale_power", 16),
            is_dynamic=True,
            minimum=section.get("min_loss_scale", 1),
            window=section.get("loss_scale_window", 1000),
        )

    def lower(self) -> bool:
        """Halve the scale after an overflow. Return False if it can go no lower."""
        if not self.is_dynamic or self.value <= self.minimum:
            return False
        self.value, self.clean_updates = max(self.minimum, self.value / 2), 0
        return True

    def count_clean_update(self) -> None:
        self.clean_updates += 1
        if self.is_dynamic and self.clean_updates >= self.window:
            self.value, self.clean_updates = self.value * 2, 0
