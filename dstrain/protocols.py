"""The five parts that the loop drives, and the values that pass between them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeVar, runtime_checkable

from torch import Tensor, nn

T = TypeVar("T")
Metrics = dict[str, float]

# A place in a tree of state, and what is stored there: a Slice, a tensor, JSON, or a nest of them.
Entry = tuple[tuple[str, ...], Any]


@dataclass(frozen=True)
class Step:
    """One update's examples, as this rank sees them."""

    number: int  # from 1
    epoch: float  # passes over the data once this step is done
    micro_batches: Sequence[Any]  # equally many on every rank
    totals: Mapping[str, float]  # each loss's denominator, over the whole step and all ranks
    num_tokens: int  # over all ranks, without padding
    ends_epoch: bool


@dataclass(frozen=True)
class Sums:
    """What one micro-batch adds to its step."""

    losses: Mapping[str, Tensor]  # each is divided by the step's total of the same name
    metrics: Mapping[str, Tensor] = field(default_factory=dict)  # for `Task.figures`


@dataclass(frozen=True)
class Update:
    grad_norm: float  # before clipping
    applied: bool  # false if the gradient was not finite


@dataclass(frozen=True)
class Slice:
    """The part of a tensor that one rank owns: a range of its flattened elements."""

    shape: tuple[int, ...]
    start: int
    values: Tensor


@dataclass
class Progress:
    """Where the run stands, and what callbacks have asked of it. Any one rank may ask."""

    total_steps: int
    step: int = 0
    epoch: float = 0.0
    save_requested: bool = False
    stop_requested: bool = False  # training is done, ahead of its last step
    interruption: str | None = None  # why the run must save and leave, to be resumed later


@runtime_checkable
class Stateful(Protocol):
    """Something whose state, of JSON values and tensors, is carried across a resume."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class Feed(Protocol):
    """Yields steps from a cursor that means the same on any layout."""

    def __iter__(self) -> Iterator[Step]: ...


class Task(Protocol):
    """What is learnt from examples. It knows nothing of ranks or accumulation."""

    def denominators(self, examples: Sequence[Any]) -> Mapping[str, float]:
        """What each loss sum is to be divided by, known without running the model."""

    def collate(self, examples: Sequence[Any]) -> Any:
        """A micro-batch. Given no examples, a filler whose losses are zero."""

    def sums(self, model: nn.Module, batch: Any) -> Sums: ...

    def figures(self, metrics: Mapping[str, Sequence[float]]) -> Metrics:
        """What is logged of the metrics' totals. By default each is a sum and its count."""
        return {name: total / count for name, (total, count) in metrics.items() if count}


class Inference(Protocol):
    """A model spread over the ranks. Under ZeRO-3 all must run it equally often."""

    def infer(self, compute: Callable[[nn.Module], T]) -> T:
        """Run `compute(model)` in evaluation mode, without gradients."""


class Engine(Inference, Protocol):
    """A model and its optimizer, spread over the ranks. Every method is a collective."""

    def forward(self, compute: Callable[[nn.Module], T], *, last: bool) -> T:
        """Run `compute(model)` for training; `last` marks a step's final micro-batch."""

    def backward(self, loss: Tensor) -> None:
        """Add the gradient of this share of the step's loss. Shares are summed over ranks."""

    def step(self, hyperparameters: Mapping[str, Any], again: Callable[[], object]) -> Update:
        """Apply the gradient. `again` computes it anew, as an fp16 overflow or L-BFGS needs."""

    def state(self) -> Iterator[Entry]:
        """This rank's share of the state. A value is valid only until the next is asked for."""

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Take this rank's share from a stored tree; with no "optimizer" in it, weights alone."""


@runtime_checkable
class Callback(Protocol):
    """Observes the run, and steers it through `Progress`. Subclass it and override some hooks."""

    def on_start(self, progress: Progress) -> None:
        return

    def on_step(self, progress: Progress) -> None:
        return

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        return

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        return

    def on_end(self, progress: Progress) -> None:
        """Called however the run ends, an exception included."""
        return
