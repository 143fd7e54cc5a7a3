"""Warns when the loss climbs far above its lowest value so far."""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple

from dstrain.core.logs.messages import warn
from dstrain.core.protocols import Callback, Progress

_STEPS_AVERAGED = 10
# The moving average must exceed its lowest by both of these. Noise between batches stays below.
_RISE, _RELATIVE_RISE = 2.0, 1.5


class _Point(NamedTuple):
    loss: float
    step: int


@dataclass
class _State:
    count: int = 0
    average: float = 0.0
    lowest: _Point = _Point(math.inf, 0)  # noqa: RUF009 - it is immutable
    before: _Point | None = None  # the lowest, when the loss first diverged
    highest: _Point | None = None  # of single steps since then


class Divergence(Callback):
    def __init__(self) -> None:
        self.last_loss: Callable[[], float] = lambda: math.nan
        self._state = _State()

    def on_step(self, progress: Progress) -> None:
        state, now = self._state, _Point(self.last_loss(), progress.step)
        if not math.isfinite(now.loss):  # The engine skips such a step, and says so.
            return
        state.count += 1
        state.average += (now.loss - state.average) / min(state.count, _STEPS_AVERAGED)
        state.lowest = min(state.lowest, _Point(state.average, now.step))
        if not self._is_high:
            return
        state.highest = max(state.highest or now, now)
        if state.before is None:
            state.before = state.lowest
            warn(f"the loss is diverging: {self._rise()}. The learning rate may be too high.")

    def verdict(self) -> str | None:
        """Return a sentence for the run's summary, if the loss has diverged."""
        if self._state.before is None:
            return None
        if self._is_high:
            return f"the loss diverged: {self._rise()}. Train again with a lower --learning_rate."
        return f"the loss spiked and came down again: {self._rise()}."

    def state_dict(self) -> dict[str, Any]:
        return asdict(self._state)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        points: dict[str, Any] = {
            name: _Point(*one) for name, one in state.items() if isinstance(one, list)
        }
        self._state = _State(**state | points)

    @property
    def _is_high(self) -> bool:
        lowest = self._state.lowest.loss
        return self._state.average > lowest + max(_RISE, _RELATIVE_RISE * abs(lowest))

    def _rise(self) -> str:
        before, highest = self._state.before, self._state.highest
        assert before and highest
        return (
            f"it was about {before.loss:.4g} at step {before.step}, and reached "
            f"{highest.loss:.4g} at step {highest.step}"
        )
