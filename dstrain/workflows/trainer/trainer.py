"""`dstrain.Trainer`: the user's own module, data and loss, on the same loop as every other run."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Self

from torch import Tensor, nn
from torch.optim import Optimizer

from dstrain.checkpoint import snapshot
from dstrain.config.run_file import Described, as_config
from dstrain.core.distributed.failure import propagate_errors
from dstrain.core.distributed.malloc import release_cached_memory
from dstrain.core.distributed.ranks import join_as_asked
from dstrain.core.distributed.world import World
from dstrain.core.errors import UserError
from dstrain.core.process import library_call
from dstrain.core.protocols import MODEL, Callback
from dstrain.workflows.run import TrainResult
from dstrain.workflows.trainer.custom.recipe import Recipe
from dstrain.workflows.trainer.custom.task import Task
from dstrain.workflows.trainer.run import ModuleRun

_Model = nn.Module | Callable[[], nn.Module]
_MakeOptimizer = Callable[..., Optimizer]
_MakeScheduler = Callable[[Optimizer], Any]


class Trainer:
    """Train any PyTorch module, the same way under `python`, `torchrun` and `deepspeed`.

    Make it, and call each method, on every rank. If `config.output_dir` holds a checkpoint of
    this run, the model starts from there.

    Args:
        model: A module; a function that builds one, which ZeRO-3 shards as it is made; or a
            mapping of either by name, to be updated one after the other in each step.
        loss: Called as `loss(output, target)`; a Task; or None if the model returns its loss.
        train_data: A sequence or Dataset, a tuple of tensors, an iterable, a DataLoader, a
            function that makes one of these, or a mapping of them by name.
        eval_data: The data to evaluate on, in any of the same forms.
        config: The path of a run file, or a RunConfig.
        callbacks: Instances of `dstrain.Callback`, which observe and steer the run.
        collate_fn: Makes a batch of a list of examples. The default is torch's.
        loader_options: DataLoader options by split, such as {"train": {"num_workers": 4}}.
        metrics: By name, torchmetrics objects or functions of the output and the target.
        optimizer: A function of the model, or an optimizer's class; or a mapping by model.
        scheduler: A function of the optimizer; or a mapping by model.
        scheduler_interval: "step", "epoch", or the evaluation metric that the scheduler follows.

    Example:
        >>> with dstrain.Trainer(model, nn.MSELoss(), (x, y), config="run.yaml") as trainer:
        ...     trainer.train()
        ...     outputs = trainer.predict(x)
    """

    def __init__(
        self,
        model: _Model | Mapping[str, _Model],
        loss: Callable[..., Tensor] | Task | None = None,
        train_data: Any = None,
        eval_data: Any = None,
        *,
        config: Described = None,
        callbacks: Sequence[Callback] = (),
        collate_fn: Callable[[list[Any]], Any] | None = None,
        loader_options: Mapping[str, Mapping[str, Any]] | None = None,
        metrics: Mapping[str, Any] | None = None,
        optimizer: _MakeOptimizer | Mapping[str, _MakeOptimizer] | None = None,
        scheduler: _MakeScheduler | Mapping[str, _MakeScheduler] | None = None,
        scheduler_interval: str | None = None,
    ) -> None:
        self._config = config = as_config(config, {})
        recipe = Recipe(
            dict(model) if isinstance(model, Mapping) else {MODEL: model},
            loss,
            list(callbacks),
            collate_fn,
            loader_options or {},
            dict((metrics or {}).items()),
            optimizer,
            scheduler,
            scheduler_interval,
        )
        self._ranks = join_as_asked(config)
        with self._guarded():
            run = ModuleRun(recipe, train_data, eval_data, config, self._ranks)
        self._open: ModuleRun | None = run

    @property
    def model(self) -> nn.Module:
        """Return the module, or a ModuleDict of several. Under ZeRO-3 its weights are empty."""
        return self._run.model

    @property
    def world(self) -> World:
        """Return the World: this rank, its peers, and the collectives between them."""
        return World()

    def train(
        self, *, max_steps: int | None = None, num_train_epochs: float | None = None
    ) -> TrainResult:
        """Train to the end, save a checkpoint, export the model, and return how the run ended.

        Args:
            max_steps: A new total of steps, counted from the run's start, to train further.
            num_train_epochs: A new total of epochs. Give at most one of the two.
        """
        with self._guarded():
            return self._run.train(max_steps, num_train_epochs)

    def evaluate(self, data: Any = None) -> dict[str, float]:
        """Return the `eval_*` metrics, in which each example counts once.

        Args:
            data: The data, in any form that `eval_data` takes. The default is `eval_data`.
        """
        with self._guarded():
            return self._run.evaluate(data)

    def predict(self, data: Any) -> Any:
        """Return the output of every example, in order, on the CPU and on every rank.

        Args:
            data: The data, in any form that `eval_data` takes. Targets are optional.
        """
        with self._guarded():
            return self._run.predict(data)

    def cpu_model(self, *, best: bool = False) -> nn.Module:
        """Return an unsharded copy of the model on the CPU, as it would be exported.

        Args:
            best: Whether to take the weights of the best evaluation instead of the current ones.
        """
        with self._guarded():
            return self._run.cpu_model(best)

    def state_dict(self) -> dict[str, Any]:
        """Return all that a checkpoint holds, with every tensor unsharded and on the CPU."""
        with self._guarded():
            return self._run.state()

    def to_bytes(self) -> bytes:
        """Return `state_dict()` serialised to bytes, without pickle."""
        return snapshot.to_bytes(self.state_dict())

    def load_state_dict(self, state: Mapping[str, Any] | bytes) -> None:
        """Resume from a state, which may have been taken on any ZeRO stage or number of ranks.

        Args:
            state: What `state_dict()` or `to_bytes()` returned.
        """
        with self._guarded():
            self._run.restore(snapshot.from_bytes(state) if isinstance(state, bytes) else state)

    def close(self) -> None:
        """Free the optimizer's and the engine's memory. Calling it twice is harmless."""
        if self._open:
            self._open.close()
            self._open = None
            release_cached_memory()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextlib.contextmanager
    def _guarded(self) -> Iterator[None]:
        if self._ranks.is_shut_down:
            raise UserError(
                "dstrain.shutdown() has ended this Trainer\n"
                "Make another; it resumes from output_dir."
            )
        with library_call(self._config), propagate_errors(self._ranks):
            yield

    @property
    def _run(self) -> ModuleRun:
        if self._open is None:
            raise UserError("this Trainer is closed\nMake another; it resumes from output_dir.")
        return self._open
