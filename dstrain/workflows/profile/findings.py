"""Defines the result of `dstrain.profile`."""

from dataclasses import dataclass
from pathlib import Path

from dstrain.workflows.profile.operators import Operator
from dstrain.workflows.profile.timeline import PARTS


@dataclass(frozen=True)
class Profile:
    """Holds the measurements of one step. Speed and peak memory are measured without tracing."""

    step_seconds: float
    tokens_per_second: float
    utilisation: float
    """This is the MFU, or 0 if the model's FLOPs cannot be counted."""
    peak_bytes: int
    """This is the highest peak memory of any rank."""
    total_steps: int
    """The full run would take this many steps."""
    micro_batches: float
    ranks: list[dict[str, float]]
    """Each rank's entry gives the seconds of each part of a traced step."""
    seconds_between_operators: float
    """Rank 0 runs no operator for this long during the forward and backward passes."""
    operators: list[Operator]
    """These are rank 0's operators, slowest first."""
    trace: Path
    advice: tuple[str, ...] = ()

    @property
    def seconds(self) -> dict[str, float]:
        """Return the seconds of each part of a step, averaged over the ranks."""
        return {part: sum(own[part] for own in self.ranks) / len(self.ranks) for part in PARTS}

    @property
    def shares(self) -> dict[str, float]:
        total = sum(self.seconds.values())
        return {part: seconds / total for part, seconds in self.seconds.items()}
