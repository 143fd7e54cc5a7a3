"""The five parts that the loop drives, and the values that pass between them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch import Tensor, nn

from dstrain.core.errors import UserError, suggest

T = TypeVar("T")
Metrics = dict[str, float]
MODEL = "model"  # the name of a run's model, unless it has several
# From the updates so far to "lr" and the like. Under GROUPS it may list values for each parameter
# group, by the number that the group has under GROUP.
Schedule = Callable[[int], Mapping[str, Any]]
GROUP, GROUPS = "dstrain_group", "groups"

# A place in a tree of state, and what is stored there: a Slice, a tensor, JSON, or a nest of them.
Entry = tuple[tuple[str, ...], Any]


class LazyBatches(Sequence[Any]):
    """Micro-batches that are made when they are run, so that a step never holds them all."""

    def __init__(self, make: Callable[[Any], Any], parts: Sequence[Any]) -> None:
        self._make, self._parts = make, parts
        self._ready = {0: make(parts[0])} if parts else {}  # while the step before is still running

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: Any) -> Any:
        return self._ready.pop(index) if index in self._ready else self._make(self._parts[index])

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))


@dataclass(frozen=True)
class Step:
    """One update's examples, as this rank sees them."""

    number: int  # from 1
    epoch: float  # passes over the data once this step is done
    micro_batches: Sequence[Any]  # equally many on every rank
    totals: Mapping[str, float]  # each loss's denominator, over the whole step and all ranks
    size: int  # tokens without padding, or else examples, over all ranks
    ends_epoch: bool
    starts_epoch: bool = False
    flops: float = 0.0  # that this rank's micro-batches need, where that is known beforehand


class Sums(NamedTuple):
    """What one micro-batch adds to its step.

    A tuple, because DeepSpeed readies the backward pass by hooks on the tensors that it can find.
    """

    losses: Mapping[str, Tensor]  # each is divided by the step's total of the same name
    metrics: Mapping[str, Tensor] = {}  # for `Task.compute_metrics`
    flops: float = 0.0  # where only running the model tells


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
    """The steps that are complete."""
    epoch: float = 0.0
    save_requested: bool = False
    """Set it to save at the end of this step."""
    stop_requested: bool = False
    """Set it to finish training at the end of this step."""
    interruption: str | None = None
    """Set it to a reason, to save and leave with the run unfinished."""
    phase: str = MODEL
    """The model that is being updated."""
    engines: Mapping[str, "Engine"] = field(default_factory=dict, repr=False)

    def parameter(self, name: str) -> Tensor:
        """A copy of a whole weight, in fp32 on the CPU, on any layout. Call it on every rank."""
        engine, own_name = self._engine_of(name)
        return engine.parameter(own_name)

    def gradient(self, name: str) -> Tensor:
        """The same of its gradient over the whole step, before clipping. Only in `on_backward`."""
        engine, own_name = self._engine_of(name)
        return engine.gradient(own_name)

    def _engine_of(self, name: str) -> tuple["Engine", str]:
        if list(self.engines) == [MODEL]:
            return self.engines[MODEL], name
        model, _, own_name = name.partition(".")
        if model not in self.engines:
            raise UserError(
                f"{name} does not start with a model's name; {suggest(model, self.engines)}"
            )
        return self.engines[model], own_name


@runtime_checkable
class Stateful(Protocol):
    """Something whose state, of JSON values and tensors, is carried across a resume."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class BatchLoader(Protocol):
    """Yields steps from a cursor that means the same on any layout."""

    def __iter__(self) -> Iterator[Step]: ...


class Task(Protocol):
    """What is learnt from examples. It knows nothing of ranks or accumulation."""

    def sums(self, model: nn.Module, batch: Any) -> Sums: ...

    def compute_metrics(self, metrics: Mapping[str, Sequence[float]]) -> Metrics:
        """What is logged of the metrics' totals. By default each is a sum and its count."""
        return {name: total / count for name, (total, count) in metrics.items() if count}


class CollatingTask(Task, Protocol):
    """One that also makes its own micro-batches, of examples that every rank has."""

    def denominators(self, examples: Sequence[Any]) -> Mapping[str, float]:
        """What each loss sum is to be divided by, known without running the model."""

    def collate(self, examples: Sequence[Any]) -> Any:
        """A micro-batch. Given no examples, a filler whose losses are zero."""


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

    def step(
        self,
        hyperparameters: Mapping[str, Any],
        again: Callable[[], object],
        inspect: Callable[[], object],
    ) -> Update:
        """Apply the gradient, calling `inspect` first, once it is whole.

        `again` computes it anew, as an fp16 overflow or L-BFGS needs.
        """

    def parameter(self, name: str) -> Tensor:
        """A whole weight, in fp32 on the CPU."""

    def gradient(self, name: str) -> Tensor:
        """The same of its gradient, while that is being inspected."""

    def averaged(self) -> AbstractContextManager[None]:
        """While inside, the model has the moving average of its weights, if one is kept."""

    def state(self) -> Iterator[Entry]:
        """This rank's share of the state. A value is valid only until the next is asked for."""

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Take this rank's share from a stored tree; with no "optimizer" in it, weights alone."""


_E = TypeVar("_E", bound=Engine, covariant=True)


@dataclass(frozen=True)
class TrainModule(Generic[_E]):
    """One model that a run updates, with its task and schedule. A GAN has two."""

    task: Task
    engine: _E
    schedule: Schedule
    frozen: Callable[[], Iterable[Entry]]  # It yields the state that is stored only once.


class Checkpointer(Protocol):
    def __call__(self, progress: Progress) -> None:
        """Take the state for a checkpoint, which may then be written in the background."""

    def wait(self) -> None:
        """Return once the last checkpoint is published. If it failed, raise on every rank."""

    def wait_for_pending(self) -> None:
        """Give the last checkpoint a bounded time to finish, and never raise."""


@runtime_checkable
class Callback(Protocol):
    """Observes the run on every rank, and steers it through `Progress`. Override some hooks.

    With `state_dict` and `load_state_dict`, rank 0's state is checkpointed: JSON and tensors.
    """

    def on_start(self, progress: Progress) -> None:
        """Training starts or resumes."""
        return

    def on_epoch_start(self, progress: Progress) -> None:
        """Before an epoch's first step."""
        return

    def on_step_start(self, progress: Progress) -> None:
        """A step's data is loaded."""
        return

    def on_backward_start(self, progress: Progress) -> None:
        """Before the first of a step's forward and backward passes, for each model."""
        return

    def on_backward(self, progress: Progress) -> None:
        """After the last: the gradient is whole, and not yet applied."""
        return

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        """A line of training figures, over all ranks."""
        return

    def on_evaluate_start(self, progress: Progress) -> None:
        """Before an evaluation of all splits."""
        return

    def on_evaluate_batch_start(self, progress: Progress, batch: Any) -> None:
        """Before each of this rank's batches; the user's own is in `batch.data`."""
        return

    def on_evaluate_batch(self, progress: Progress, batch: Any) -> None:
        """After it."""
        return

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        """An evaluation's `eval_*` figures, over all ranks."""
        return

    def on_step(self, progress: Progress) -> None:
        """A step is applied, logged and evaluated, and not yet saved."""
        return

    def on_epoch_end(self, progress: Progress) -> None:
        """After `on_step` of an epoch's last step."""
        return

    def on_save_start(self, progress: Progress) -> None:
        """Before a checkpoint's state is taken."""
        return

    def on_save(self, progress: Progress) -> None:
        """After it is taken. The files may still be on their way to the disk."""
        return

    def on_end(self, progress: Progress) -> None:
        """However training ends, an exception included."""
        return


def callback_problems(callbacks: Iterable[Any]) -> Iterator[str]:
    """Yield a line for each of these that is no callback, and for each hook that is misspelt."""
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    for callback in callbacks:
        if isinstance(callback, type) or not isinstance(callback, Callback):
            yield f"{callback!r} is not an instance of dstrain.Callback"
            continue
        for name in dir(callback):
            if name.startswith("on_") and name not in hooks and callable(getattr(callback, name)):
                yield f"{type(callback).__name__}.{name} is never called; {suggest(name, hooks)}"
