"""`dstrain.World` gives a user's script its rank and a few collectives."""

from collections.abc import Callable
from typing import Any, Literal, TypeVar

import torch
import torch.distributed as dist

from dstrain.core.distributed.failure import propagate_errors
from dstrain.core.distributed.ranks import join
from dstrain.core.errors import UserError, suggest

T = TypeVar("T")
_REDUCTIONS: dict[str, Callable[..., Any]] = {
    "sum": torch.sum,
    "mean": torch.mean,
    "min": torch.amin,
    "max": torch.amax,
}


class World:
    """Gives this process's rank and device, and collectives over all ranks.

    It takes no arguments, and joins an existing process group or the launcher's. Without either,
    this process is the only rank. Call each method on every rank.

    Example:
        >>> world = dstrain.World()
        >>> mean_score = world.reduce(score, "mean")
    """

    def __init__(self) -> None:
        self._ranks = join()

    @property
    def rank(self) -> int:
        """Return this process's rank, from 0."""
        return self._ranks.rank

    @property
    def size(self) -> int:
        """Return the number of ranks."""
        return self._ranks.size

    @property
    def device(self) -> torch.device:
        """Return this rank's GPU or XLA device, or the CPU."""
        return self._ranks.device

    def barrier(self) -> None:
        """Wait until every rank is here, however long that takes."""
        self._ranks.gather(None)

    def gather(self, value: T) -> list[T]:
        """Return every rank's `value`, which must be picklable, in the order of the ranks."""
        return self._ranks.gather_objects(value)

    def reduce(self, value: Any, how: Literal["sum", "mean", "min", "max"] = "sum") -> Any:
        """Combine `value` over the ranks element by element, and return the result on each.

        Args:
            value: A number or a tensor, of the same shape on every rank.
            how: The reduction. The mean of integers is a float.
        """
        if how not in _REDUCTIONS:
            raise UserError(f"{how} is not a reduction; {suggest(how, _REDUCTIONS)}")
        is_tensor = isinstance(value, torch.Tensor)
        exact = torch.float64 if isinstance(value, float) else None
        device = "cpu" if self.device.type == "xla" else self.device  # gloo knows no XLA tensor.
        own = torch.as_tensor(value, dtype=exact).detach().to(device).contiguous()
        parts = [torch.empty_like(own) for _ in range(self.size)]
        dist.all_gather(parts, own)
        every = torch.stack(parts)
        needs_fractions = how == "mean" and not every.is_floating_point()
        result = _REDUCTIONS[how](every.double() if needs_fractions else every, dim=0)
        return result.to(value.device) if is_tensor else result.tolist()

    def run(self, function: Callable[[], T]) -> list[T]:
        """Call `function` on every rank, and return all results. If one raises, all do."""
        with propagate_errors(self._ranks):
            return self.gather(function())

    def one_first(self, function: Callable[[], T]) -> T:
        """Call `function` on one rank at a time, rank 0 first, and return this rank's result.

        Use it to fill a cache once. A file lock also makes other jobs on this machine wait.
        """
        return self._ranks.in_turn(function)
