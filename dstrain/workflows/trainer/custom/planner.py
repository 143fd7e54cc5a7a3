"""Plan a run of the user's own module, whose data is counted in examples."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace

from torch import nn

from dstrain.checkpoint.runs.resume import Start
from dstrain.config.consistency import check_fit_trainer
from dstrain.config.options import RunConfig, given_options
from dstrain.config.planning.batch import global_batch_size, micro_sizes
from dstrain.config.planning.facts import DataShape, Machine, ModelShape, Position
from dstrain.config.planning.footprint import RoughFootprint, Weights
from dstrain.config.planning.layouts import layouts
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.resolver import resolve
from dstrain.config.planning.run_plan import Plan, Tradeoffs
from dstrain.config.planning.settings import Settings
from dstrain.core.distributed.mesh import Mesh
from dstrain.core.errors import UserError
from dstrain.core.tensors import full_shape
from dstrain.models.memory.meta_model import count_weights
from dstrain.workflows.trainer.custom.splits import Split

_ANY_SHAPE = ModelShape(hidden_size=1024, num_layers=1)
_ANY_WEIGHTS = Weights(1, 1, 1, 1)
_UNTRACED = "a Trainer's module is not traced"


@dataclass
class ModulePlanner:
    settings: Settings
    machine: Machine
    splits: Sequence[Split]
    has_optimizer: bool
    shape: ModelShape = _ANY_SHAPE
    weights: Weights = _ANY_WEIGHTS

    @staticmethod
    def completed(options: RunConfig, has_evaluation: bool) -> RunConfig:
        """Fill in a Trainer's defaults, such as an evaluation after each epoch."""
        check_fit_trainer(options)
        if options.gradient_checkpointing == "auto":  # Without a trace, take every layer.
            options = options.with_options({"gradient_checkpointing": True})
        if has_evaluation and not (options.eval_steps or options.eval_strategy):
            return options.with_options({"eval_strategy": "epoch"})
        return options

    def __post_init__(self) -> None:
        sizes = {split.batch_size for split in self.splits if split.batch_size}
        if len(sizes | {self.settings.options.global_batch_size} - {None}) > 1 and sizes:
            raise UserError(
                "a DataLoader's batch size is the global batch, but another size is given too\n"
                "Make them agree, or pass its data set instead."
            )
        if sizes:
            defaults = {"global_batch_size": min(sizes)}
            self.settings = self.settings.with_defaults(defaults, "the DataLoader")

    def set_length(self, max_steps: int | None, epochs: float | None) -> None:
        if max_steps is None and epochs is None:
            return
        if max_steps is not None and epochs is not None:
            raise UserError("max_steps and num_train_epochs are both given\nKeep one.")
        options = self.settings.options
        kept = given_options(options, options.model_fields_set - {"max_steps", "num_train_epochs"})
        options = RunConfig(**kept, max_steps=max_steps, num_train_epochs=epochs)
        self.settings = replace(self.settings, options=options)

    def provisional_plan(self) -> Plan:
        """Return the least sharded plan, to build the model with before its size is known."""
        options, plan_inputs = self.settings.options, self._plan_inputs(Position(), None)
        every = sys.maxsize if options.gradient_checkpointing else 0
        tradeoffs = Tradeoffs(checkpointed_layers=options.gradient_checkpointing_layers or every)
        least = replace(plan_inputs, settings=layouts(self.settings, self.machine)[0])
        size, device = least.global_batch[0], self.machine.device
        (micro_size, *_) = micro_sizes(size, least.settings, 1, device, least.mesh)
        return resolve(least, micro_size, tradeoffs)

    def measure(self, model: nn.Module) -> None:
        self.shape = ModelShape.from_parameters(map(full_shape, model.parameters()))
        self.weights = count_weights(model)

    def counted_plan_inputs(self, start: Start) -> PlanInputs:
        """Return the inputs of the real plan, for which an iterable may have to be counted."""
        if not self.settings.options.max_steps:
            self.splits = [split.with_count() for split in self.splits]
        return self._plan_inputs(start.position, start.batch_size)

    def _plan_inputs(self, start: Position, kept_batch_size: int | None) -> PlanInputs:
        mesh, uncounted = Mesh.of(self.machine.world_size), DataShape(0, longest=1)
        size, _ = global_batch_size(self.settings, mesh, kept_batch_size, uncounted)
        steps = [split.count_steps(size) or 1 for split in self.splits] or [1]
        # To the resolver, an epoch of several splits is one of as many full steps.
        (index,) = start.streams or (0,)
        behind = (sum(steps[:index]) + math.ceil(start.offset / size)) * size
        data, start = DataShape(sum(steps) * size, longest=1), replace(start, offset=behind)
        footprint = RoughFootprint(self.weights, self.shape, data, _UNTRACED)
        facts = (self.settings, self.shape, data, self.machine, footprint, start, kept_batch_size)
        return PlanInputs(*facts, is_users_module=True, has_users_optimizer=self.has_optimizer)
