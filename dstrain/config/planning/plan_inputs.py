"""PlanInputs holds everything that a plan is made from."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Self

from dstrain.config.planning.batch import global_batch_size, steps_for
from dstrain.config.planning.facts import DataShape, Machine, ModelShape, Position
from dstrain.config.planning.footprint import Footprint, Load, Weights
from dstrain.config.planning.parallelism import Splitting, mesh_for
from dstrain.config.planning.run_plan import Plan
from dstrain.config.planning.settings import Settings
from dstrain.core.distributed.mesh import Mesh


@dataclass(frozen=True)
class PlanInputs:
    settings: Settings
    model: ModelShape
    data: DataShape
    machine: Machine
    footprint: Footprint
    start: Position = field(default_factory=Position)
    kept_batch_size: int | None = None  # of the checkpoint being resumed
    is_users_module: bool = False
    has_users_optimizer: bool = False  # whose state is taken to be as large as --optim's
    splitting: Splitting = field(default_factory=Splitting)
    companions: tuple[Weights, ...] = ()  # models that are only run: a teacher, a reward model
    # It gives the inputs of the same run with QLoRA, if the run could use that and does not.
    with_qlora: "Callable[[], PlanInputs] | None" = None

    @functools.cached_property
    def mesh(self) -> Mesh:
        return mesh_for(self.settings.options, self.machine, self.splitting)

    @property
    def global_batch(self) -> tuple[int, str]:
        """Return the global batch size and where it comes from."""
        return global_batch_size(self.settings, self.mesh, self.kept_batch_size, self.data)

    @property
    def total_steps(self) -> int:
        options, size = self.settings.options, self.global_batch[0]
        start = replace(self.start, step=self.start.step // self.data.repeats)
        by_epochs = steps_for(options.num_train_epochs, self.data.examples, size, start)
        return options.max_steps or max(1, by_epochs) * self.data.repeats

    @property
    def layers(self) -> int:
        """Return the layers that can be checkpointed; of an encoder-decoder, the deeper side's."""
        return self.footprint.weights.layers or self.model.num_layers

    @property
    def limit(self) -> int:
        """Return the bytes that a rank may use on its device."""
        return self.settings.options.memory_limit or self.machine.memory_per_rank

    def with_options(self, changes: Mapping[str, object]) -> Self:
        options = self.settings.options.model_copy(update=changes)
        return replace(self, settings=replace(self.settings, options=options))

    def load(self, plan: Plan) -> Load:
        return self.footprint.load(plan.batch, plan.total_steps).split(plan.mesh.sequence.size)
