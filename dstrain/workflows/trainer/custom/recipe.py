"""The Trainer's arguments, which are checked before anything is built."""

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from torch.optim import Optimizer

from dstrain.config.options import RunConfig
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError, suggest
from dstrain.core.protocols import MODEL, Callback, callback_problems
from dstrain.core.seeding import seed_everything
from dstrain.workflows.trainer.custom.fingerprints import described
from dstrain.workflows.trainer.custom.optimizing import is_optimizer_class
from dstrain.workflows.trainer.custom.splits import Split
from dstrain.workflows.trainer.custom.task import Task

_OF_THE_OPTIMIZER = ("optim", "optim_args", "adam_beta1", "adam_beta2", "adam_epsilon")
_OF_THE_SCHEDULE = ("lr_scheduler_type", "lr_scheduler_kwargs", "warmup_steps", "warmup_ratio")


@dataclass(frozen=True)
class Recipe:
    models: Mapping[str, Any]  # Each is a module, or a function that builds one.
    loss: Any
    callbacks: Sequence[Callback]
    collate: Any
    loader_options: Mapping[str, Mapping[str, Any]]
    metrics: Mapping[str, Any]
    optimizer: Any
    scheduler: Any
    scheduler_interval: str | None

    @property
    def has_phases(self) -> bool:
        return list(self.models) != [MODEL]

    def factory(self, kind: str, model: str) -> Any:
        given = getattr(self, kind)
        return given.get(model) if isinstance(given, Mapping) else given

    def check(self, options: RunConfig) -> None:
        if problems := [*self._wrong_kinds(), *self._overruled(options)]:
            raise UserError.listing("the Trainer's arguments do not fit", problems)

    def open_splits(
        self, data: Any, default_name: str, options: RunConfig, ranks: Ranks
    ) -> list[Split]:
        is_training = default_name == "train"
        made = _made(data, options.seed, ranks)
        named = made if isinstance(made, Mapping) else {} if made is None else {default_name: made}
        named = {str(name): _made(one, options.seed, ranks) for name, one in named.items()}
        common: dict[str, Any] = {"collate_fn": self.collate} if self.collate else {}
        if options.dataloader_num_workers:
            common["num_workers"] = options.dataloader_num_workers
        if is_training and not options.shuffle:
            common["shuffle"] = False
        own = self.loader_options
        with ranks.sync_errors():
            common.update(own.get(default_name, {}))
            splits = [
                Split.of(name, one, {**common, **own.get(name, {})}, is_training)
                for name, one in named.items()
            ]
            # A worker has a copy of the data set, which a callback's changes would not reach.
            is_open = not (options.is_given("dataloader_num_workers") or self.callbacks)
            if is_training and is_open and ranks.device.type == "cuda":
                return [split.with_worker(options.seed) for split in splits]
            return splits

    def check_names(self, splits: Sequence[Split]) -> None:
        names = ["train", "eval", "predict", *(split.name for split in splits)]
        for name in self.loader_options.keys() - set(names):
            raise UserError(f"loader_options has {name}, which is no split; {suggest(name, names)}")

    def described(self) -> Any:
        """Return the code and settings to fingerprint. Call this before the model is built."""
        parts = [*self.models.values(), self.loss, self.optimizer, self.scheduler, self.collate]
        return [described(part) for part in parts]

    def _wrong_kinds(self) -> Iterator[str]:
        if not self.models or not all(map(callable, self.models.values())):
            yield "model should be a module, a function that builds one, or a mapping of them"
        if any("." in name for name in self.models):
            yield "a model's name cannot hold a dot"
        loss = self.loss
        if self.has_phases and not isinstance(loss, Task):
            yield "several models need a dstrain.Task, whose train_step reads context.phase"
        if isinstance(loss, type):
            yield f"the loss is a class; write {loss.__name__}()"
        elif not (loss is None or callable(loss) or isinstance(loss, Task)):
            yield "the second argument should be a loss, a dstrain.Task, or None"
        elif isinstance(loss, nn.Module) and any(p.requires_grad for p in loss.parameters()):
            yield "the loss has weights that would not be trained; make it part of the model"
        yield from callback_problems(self.callbacks)
        for kind in ("optimizer", "scheduler"):
            if isinstance(given := getattr(self, kind), Mapping):
                for name in given.keys() - self.models.keys():
                    yield f"{kind} has {name}, which is no model; {suggest(name, self.models)}"
            factories = filter(None, (self.factory(kind, name) for name in self.models))
            if any(isinstance(one, Optimizer) or not callable(one) for one in factories):
                argument = "model" if kind == "optimizer" else "optimizer"
                yield f"{kind} should be a function that makes one: `lambda {argument}: ...`"
        if self.scheduler_interval and not self.scheduler:
            yield "scheduler_interval needs a scheduler"

    def _overruled(self, options: RunConfig) -> Iterator[str]:
        optimizers = [self.factory("optimizer", name) for name in self.models]
        names = list(_OF_THE_OPTIMIZER) if all(optimizers) else []
        for option, key in (("learning_rate", "lr"), ("weight_decay", "weight_decay")):
            if all(
                one and (not is_optimizer_class(one) or key in getattr(one, "keywords", ()))
                for one in optimizers
            ):
                names.append(option)
        for name in filter(options.is_changed, names):
            yield f"{name} has no effect beside your own optimizer; set it there"
        if all(self.factory("scheduler", name) for name in self.models):
            for name in filter(options.is_changed, (*_OF_THE_SCHEDULE, "lr_reference_batch_size")):
                yield f"{name} has no effect beside your own scheduler; leave it out"


def _made(data: Any, seed: int, ranks: Ranks) -> Any:
    """Call a function that makes the data, on one rank at a time and with the same seed."""
    if not callable(data) or inspect.isgeneratorfunction(data) or hasattr(data, "__getitem__"):
        return data
    seed_everything(seed, "data")
    return ranks.in_turn(data)
