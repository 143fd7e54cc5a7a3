"""What a profile found."""

from dataclasses import dataclass
from pathlib import Path

from dstrain.workflows.profile.operators import Operator
from dstrain.workflows.profile.timeline import PARTS


@dataclass(frozen=True)
class Profile:
    """Its figures are for one step, and the same on every rank."""

    step_seconds: float
    """Without tracing, as are the next three."""
    tokens_per_second: float
    utilisation: float
    """0 if the model's operations cannot be counted."""
    peak_bytes: int
    """On the rank that needs most."""
    total_steps: int
    """That the whole run would take."""
    micro_batches: float
    ranks: list[dict[str, float]]
    """For each rank, the seconds of each part of a traced step."""
    seconds_between_operators: float
    """Of the forward and backward passes. On rank 0, as are the operators."""
    operators: list[Operator]
    trace: Path
    advice: tuple[str, ...] = ()

    @property
    def seconds(self) -> dict[str, float]:
        """Each part's mean over the ranks."""
        return {part: sum(own[part] for own in self.ranks) / len(self.ranks) for part in PARTS}

    @property
    def shares(self) -> dict[str, float]:
        whole = sum(self.seconds.values())
        return {part: seconds / whole for part, seconds in self.seconds.items()}
