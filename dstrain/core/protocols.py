"""Defines the five parts that the loop drives, and the values that pass between them."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, Protocol, TypeVar, runtime_checkable

from torch import Tensor, nn

from dstrain.core.errors import UserError, suggest
from dstrain.core.stripes import Stripes

T = TypeVar("T")
Metrics = dict[str, float]
MODEL = "model"  # This names a run's model, unless it has several.
# A schedule maps the number of updates so far to hyperparameters such as "lr". Under the key GROUPS
# it may list values for each parameter group, indexed by the number in the group's GROUP key.
Schedule = Callable[[int], Mapping[str, Any]]
GROUP, GROUPS = "dstrain_group", "groups"

# An entry is a path in a state tree and its value: a Slice, a tensor, JSON, or a nest of them.
Entry = tuple[tuple[str, ...], Any]


class LazyBatches(Sequence[Any]):
    """Builds each micro-batch when it is needed, so that a step never holds them all."""

    def __init__(
        self, make: Callable[[Any], Any], parts: Sequence[Any], prefetches: bool = False
    ) -> None:
        """With `prefetches`, a thread builds each while the one before it runs."""
        self._make, self._parts, self._prefetches = make, parts, prefetches
        self._ready = {0: make(parts[0])} if parts else {}  # Prefetch the first one.

    def __len__(self) -> int:
        return len(self._parts)

    def __getitem__(self, index: Any) -> Any:
        return self._ready.pop(index) if index in self._ready else self._make(self._parts[index])

    def __iter__(self) -> Iterator[Any]:
        batches = map(self.__getitem__, range(len(self)))
        if not self._prefetches:
            yield from batches
            return
        with ThreadPoolExecutor(1, "dstrain-collator") as worker:
            upcoming = worker.submit(next, batches, None)
            for _ in self._parts:
                batch, upcoming = upcoming.result(), worker.submit(next, batches, None)
                yield batch

    def pad(self, count: int) -> None:
        """Add micro-batches without examples, until there are `count`."""
        self._parts = [*self._parts, *[[]] * (count - len(self))]


@dataclass(frozen=True)
class Step:
    """Holds this rank's data for one optimizer step."""

    number: int  # from 1
    epoch: float  # passes over the data once this step is done
    micro_batches: Sequence[Any]  # equally many on every rank
    totals: Mapping[str, float]  # each loss's denominator, over the whole step and all ranks
    size: int  # tokens without padding, or else examples, over all ranks
    ends_epoch: bool
    starts_epoch: bool = False
    flops: float = 0.0  # that this rank's micro-batches need, where that is known beforehand


class Sums(NamedTuple):
    """Holds what one micro-batch adds to its step's losses and metrics.

    It is a tuple so that DeepSpeed finds its tensors, on which it registers backward hooks.
    """

    losses: Mapping[str, Tensor]  # each is divided by the step's total of the same name
    metrics: Mapping[str, Tensor] = {}  # for `Task.compute_metrics`
    flops: float = 0.0  # if known only from running the model


@dataclass(frozen=True)
class Update:
    grad_norm: float  # before clipping
    applied: bool  # false if the gradient was not finite


@dataclass(frozen=True)
class Slice:
    """Holds one rank's shard of a tensor: a range of its flattened elements."""

    shape: tuple[int, ...]
    start: int
    values: Tensor
    stripes: Stripes | None = None  # If it is set, the range is one of only these elements.
    is_copy: bool = False  # Another rank has the same shard, and speaks for it.


@dataclass
class Progress:
    """Tells a callback where the run stands, and takes its requests to save or stop.

    dstrain passes it to every hook. A request that is made on any one rank applies to all.
    `total_steps` is the length of the run, and `epoch` counts the passes over the data so far.

    Example:
        >>> class StopEarly(dstrain.Callback):
        ...     def on_log(self, progress, metrics):
        ...         progress.stop_requested |= metrics["loss"] < 0.1
    """

    total_steps: int
    step: int = 0
    """The number of steps that are complete."""
    epoch: float = 0.0
    save_requested: bool = False
    """Set it to save a checkpoint at the end of this step."""
    stop_requested: bool = False
    """Set it to finish training at the end of this step."""
    interruption: str | None = None
    """Set it to a reason, to save and exit so that the run can be resumed."""
    phase: str = MODEL
    """The name of the model that is being updated."""
    engines: Mapping[str, "Engine"] = field(default_factory=dict, repr=False)

    def parameter(self, name: str) -> Tensor:
        """Return a full, unsharded copy of a parameter, in fp32 on the CPU. Call it on every rank.

        Args:
            name: As in `named_parameters()`. With several models, prefix it with the model's name
                and a dot.
        """
        engine, own_name = self._engine_of(name)
        return engine.parameter(own_name)

    def gradient(self, name: str) -> Tensor:
        """Return the full, unsharded gradient of the parameter `name` for this step, unclipped.

        Call it on every rank, and only in `on_backward`.
        """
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
    """Has state, made of JSON values and tensors, that is checkpointed and restored on resume."""

    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state: dict[str, Any]) -> None: ...


class BatchLoader(Protocol):
    """Yields steps from a cursor that means the same on any layout."""

    def __iter__(self) -> Iterator[Step]: ...


class Task(Protocol):
    """Computes losses and metrics from a batch. It knows nothing of ranks or accumulation."""

    def sums(self, model: nn.Module, batch: Any) -> Sums: ...

    def compute_metrics(self, metrics: Mapping[str, Sequence[float]]) -> Metrics:
        """Return the metrics to log. By default each is a sum divided by its count."""
        return {name: total / count for name, (total, count) in metrics.items() if count}


class CollatingTask(Task, Protocol):
    """This task also collates its micro-batches, from examples that every rank has."""

    def denominators(self, examples: Sequence[Any]) -> Mapping[str, float]:
        """Return the denominator of each loss for these examples, without running the model."""

    def collate(self, examples: Sequence[Any]) -> Any:
        """Return a micro-batch, or for no examples a dummy batch whose losses are zero."""


class ModelMap(Protocol):
    """Runs `work(model, micro_batch)` without gradients, and gives all ranks each JSON result."""

    def __call__(
        self, work: Callable[[Any, list[Any]], Sequence[Any]], examples: Sequence[Any]
    ) -> list[Any]: ...


@runtime_checkable
class StagedTask(Protocol):
    """This task runs a model before a step's loss. Its batches are collated in the main thread."""

    def stage(self, run: ModelMap, examples: list[Any]) -> list[Any]:
        """Return the examples to train on. Every rank calls this with the whole step's."""


class Inference(Protocol):
    """Runs a distributed model. Under ZeRO-3 every rank must run it equally often."""

    def infer(self, compute: Callable[[nn.Module], T]) -> T:
        """Run `compute(model)` in evaluation mode, without gradients."""


class Engine(Inference, Protocol):
    """Drives a distributed model and its optimizer. Every method is a collective."""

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
        """Call `inspect` once the gradient is reduced, and then take the optimizer step.

        `again` repeats the forward and backward passes, after an fp16 overflow or for L-BFGS.
        """

    def parameter(self, name: str) -> Tensor:
        """Return a full, unsharded parameter, in fp32 on the CPU."""

    def gradient(self, name: str) -> Tensor:
        """Return the full, unsharded gradient of a parameter. Call it only from `inspect`."""

    def averaged(self) -> AbstractContextManager[None]:
        """Swap in the moving average (EMA) of the weights for the block, if one is kept."""

    def state(self) -> Iterator[Entry]:
        """Yield this rank's shard of the state. Each value is valid only until the next."""

    def load_state(self, state: Mapping[str, Any]) -> None:
        """Load this rank's shard of a state tree, or only weights if it has no "optimizer"."""


_E = TypeVar("_E", bound=Engine, covariant=True)


@dataclass(frozen=True)
class TrainModule(Generic[_E]):
    """Holds one model that a run updates, with its task and schedule. A GAN has two."""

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
    """Observes a run on every rank, and steers it through `Progress`. Override any of the hooks.

    Pass instances as `callbacks` to `train` or `Trainer`. If one defines `state_dict` and
    `load_state_dict`, rank 0's state is checkpointed. It may hold JSON values and tensors.

    To add a metric, put a number into the `metrics` dict in `on_log`, or in `on_evaluate` under a
    name that starts with `eval_`. It is then logged wherever the built-in metrics are, and
    `metric_for_best_model` can name one that `on_evaluate` adds.

    The `batch` of the evaluation hooks has `batch.data`, your own batch, only under a `Trainer`.

    Example:
        >>> class BitsPerToken(dstrain.Callback):
        ...     def on_evaluate(self, progress, metrics):
        ...         metrics["eval_bits"] = metrics["eval_loss"] / math.log(2)
        >>> dstrain.train("run.yaml", callbacks=[BitsPerToken()])
    """

    def on_start(self, progress: Progress) -> None:
        """Runs when training starts or resumes."""
        return

    def on_epoch_start(self, progress: Progress) -> None:
        """Runs before an epoch's first step."""
        return

    def on_step_start(self, progress: Progress) -> None:
        """Runs at the start of a step, once its data is loaded."""
        return

    def on_backward_start(self, progress: Progress) -> None:
        """Runs before a step's first forward pass, once for each model."""
        return

    def on_backward(self, progress: Progress) -> None:
        """Runs after a step's last backward pass, when the gradient is reduced but not applied."""
        return

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        """Runs at a log step with the training metrics of all ranks. It may add to `metrics`."""
        return

    def on_evaluate_start(self, progress: Progress) -> None:
        """Runs before an evaluation of all splits."""
        return

    def on_evaluate_batch_start(self, progress: Progress, batch: Any) -> None:
        """Runs before each evaluation batch of this rank. Only a `Trainer` gives `batch.data`."""
        return

    def on_evaluate_batch(self, progress: Progress, batch: Any) -> None:
        """Runs after each evaluation batch of this rank. Only a `Trainer` gives `batch.data`."""
        return

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        """Runs after an evaluation with the `eval_*` metrics of all ranks. It may add more."""
        return

    def on_step(self, progress: Progress) -> None:
        """Runs once a step is applied, logged and evaluated, and before it is saved."""
        return

    def on_epoch_end(self, progress: Progress) -> None:
        """Runs after `on_step` of an epoch's last step."""
        return

    def on_save_start(self, progress: Progress) -> None:
        """Runs before the state is copied for a checkpoint."""
        return

    def on_save(self, progress: Progress) -> None:
        """Runs after the state is copied for a checkpoint, whose files may not be written yet."""
        return

    def on_end(self, progress: Progress) -> None:
        """Runs when training ends, even with an exception."""
        return


def callback_problems(callbacks: Iterable[Any]) -> Iterator[str]:
    """Yield a message for each object that is not a callback, and for each misspelt hook."""
    hooks = [name for name in vars(Callback) if name.startswith("on_")]
    for callback in callbacks:
        if isinstance(callback, type) or not isinstance(callback, Callback):
            yield f"{callback!r} is not an instance of dstrain.Callback"
            continue
        for name in dir(callback):
            if name.startswith("on_") and name not in hooks and callable(getattr(callback, name)):
                yield f"{type(callback).__name__}.{name} is never called; {suggest(name, hooks)}"
