"""TaskSpec, which holds all that dstrain knows of a task, and the registry of tasks."""

import importlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, TypeVar

import torch
from torch import Tensor

from dstrain.config.options import TASK_NAMES, RunConfig, options_in
from dstrain.core.errors import UserError
from dstrain.core.protocols import CollatingTask
from dstrain.data.encoders.base import Encoder

if TYPE_CHECKING:
    from dstrain.data.corpus import Corpus
    from dstrain.models.model_spec import ModelSpec
    from dstrain.models.paths import ForwardPath
    from dstrain.models.plain import PlainModel
    from dstrain.models.source import ModelSource
    from dstrain.models.tasks.references import References
    from dstrain.models.tasks.rollout import Environment
    from dstrain.models.teacher import Teacher

TOKEN_ACCURACY = "mean_token_accuracy"  # This is TRL's name for it.
GENERATION_OPTIONS = tuple(name for name in options_in("Generation") if name != "eval_metrics")
# A function from a model to the loss of one example, and that example's tokens and targets.
TraceSample = tuple[Callable[[Any], Tensor], int, int]
_Spec = TypeVar("_Spec", bound="type[TaskSpec]")
_registry: dict[str, "TaskSpec"] = {}


@dataclass(frozen=True)
class TaskContext:
    """What a task is built from, once its model is loaded."""

    spec: "ModelSpec"
    model: Any
    device: torch.device
    path: "ForwardPath | None"  # The probe chooses one for a decoder, or to pack a classifier.
    references: "References"  # They are empty unless the task `uses_reference`.
    teacher: "Teacher | None" = None
    environment: "Environment | None" = None  # A task that `samples` has one.


class TaskSpec(ABC):
    """Subclass this, or a built-in task's spec, and decorate the class with `register_task`."""

    name: ClassVar[str]
    encoder: ClassVar[type[Encoder]]  # It turns rows into examples, and lists the options for that.
    options: ClassVar[tuple[str, ...]] = ()  # A task that does not list one of these refuses it.
    implied_by: ClassVar[tuple[str, ...]] = ()  # Giving one of these options selects this task.
    defaults: ClassVar[Mapping[str, Any]] = {}
    tags: ClassVar[tuple[str, ...]] = ()  # They go on the model card.
    model_kind: ClassVar[str]  # It completes the message "X is a bert model, not ...".
    peft_task_type: ClassVar[str]
    is_decoder: ClassVar[bool] = False  # It runs a causal language model through a ForwardPath.
    is_classifier: ClassVar[bool] = False  # It can run `PackedInputs`, if given a ForwardPath.
    generates: ClassVar[bool] = True  # If not, `predict` calls the built task's `predict`.
    uses_reference: ClassVar[bool] = False  # The built task then has `log_probabilities`.
    samples: ClassVar[bool] = False  # Its rows are prompts, and it trains on what it generates.
    monitored: ClassVar[str] = "loss"  # By default, this metric picks the best checkpoint.

    def recognises_model(self, source: "ModelSource") -> bool:
        """Return whether the model was made for this task, whatever the rows look like."""
        return False

    def recognises_row(self, fields: Any, options: RunConfig, is_encoder: bool) -> bool:
        """Return whether a row, with its keys in lower case, is meant for this task."""
        return False

    def is_default_for(self, is_encoder: bool) -> bool:
        """Return whether this is the task to try when no row is recognised."""
        return False

    def make_encoder(self, source: "ModelSource", options: RunConfig, **own: Any) -> Encoder:
        limits = source.max_length(options.max_length), source.vocabulary_size(options)
        return self.encoder(source.tokenizer, options, *limits, **own)

    def check_model(self, spec: "ModelSpec", is_trained: bool) -> None:  # noqa: B027
        """Refuse a model that has the right class but cannot do the task."""

    def check_trainable(self, spec: "ModelSpec") -> None:  # noqa: B027
        """Refuse options with which the task cannot be trained."""

    def teacher_options(self, spec: "ModelSpec") -> Mapping[str, Any] | None:
        """Return the options that open a second model, if one runs beside the trained one."""
        return None

    def adapted(self, corpus: "Corpus") -> "Corpus":
        """Return the corpus with the steps and the sizes that training really has."""
        return corpus

    def needing_references(self, spec: "ModelSpec", step: Sequence[Any]) -> Sequence[Any]:
        """Return what the reference scores for a step: its examples, then any that each implies."""
        return step

    def metrics(self, spec: "ModelSpec") -> Sequence[str]:
        """Return the names of the metrics that an evaluation gives besides the loss."""
        return ()

    def describe(self, spec: "ModelSpec") -> str:
        return self.name

    @abstractmethod
    def model_classes(self, config: Any) -> Sequence[str]:
        """Return the endings of the `AutoModelFor...` classes to try, in order."""

    @abstractmethod
    def build(self, context: TaskContext) -> CollatingTask:
        """Return the `Task` that the loop drives."""

    @abstractmethod
    def flop_counter(self, spec: "ModelSpec", model: Any) -> Callable[[Sequence[Any]], float]:
        """Return a function from a micro-batch's examples to their FLOPs, for MFU."""

    @abstractmethod
    def trace_sample(
        self, corpus: "Corpus", path: "ForwardPath | None", tokens: Callable[[int], Any]
    ) -> TraceSample:
        """Return one long example for the memory tracer. `tokens(n)` makes about n token ids."""

    @abstractmethod
    def plain_losses(self, plain: "PlainModel", example: Any) -> Tensor:
        """Return each target's loss for `check`, with none of the code that training uses."""

    def plain_share(self, plain: "PlainModel", example: Any, step: Sequence[Any]) -> Tensor:
        """Return an example's share of its step's loss for `check`, without the training code."""
        return self.plain_losses(plain, example).sum() / sum(one.num_targets for one in step)

    def takes(self, option: str) -> bool:
        return option in (*self.options, *self.encoder.row_options)


def register_task(spec: _Spec) -> _Spec:
    """Make a TaskSpec subclass available as `--task NAME`."""
    _registry[spec.name] = spec()
    if spec.name not in TASK_NAMES:
        TASK_NAMES.append(spec.name)
    return spec


def task_named(name: str) -> TaskSpec:
    if name not in _registry:
        importlib.import_module(f"dstrain.models.tasks.{name}")
    return _registry[name]


def all_tasks() -> list[TaskSpec]:
    return list(map(task_named, TASK_NAMES))


def check_options_fit(options: RunConfig) -> None:
    """Refuse the options that belong to other tasks than `options.task`."""
    problems = []
    for option in filter(options.is_changed, RunConfig.model_fields):
        owners = [task.name for task in all_tasks() if task.takes(option)]
        if owners and options.task not in owners:
            problems.append(f"--{option} is for {' and '.join(owners)}")
    if problems:
        heading = f"some options do not fit the task, {options.task}"
        raise UserError.listing(heading, problems, "Leave them out, or set --task.")
