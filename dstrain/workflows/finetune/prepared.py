"""A loaded model on its engine, and the task, scheduler and FLOP counter that go with it."""

import traceback
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.logs import log_file
from dstrain.core.logs.messages import notice, say
from dstrain.core.protocols import CollatingTask, Inference, StagedTask
from dstrain.data.loader import Stage
from dstrain.data.micro_batches import MicroBatchScheduler
from dstrain.models.classifier_probe import ClassifierProbe
from dstrain.models.loading import ModelLoader
from dstrain.models.model_spec import ModelSpec
from dstrain.models.packed_classifier import classifier_path
from dstrain.models.paths import ForwardPath
from dstrain.models.probe import KernelLibraries, Probe
from dstrain.models.scheduling import scheduler_for
from dstrain.models.tasks.references import References
from dstrain.models.tasks.rollout import Environment
from dstrain.models.tasks.task_spec import TaskContext
from dstrain.models.teacher import Teacher
from dstrain.models.vision.inputs import Vision
from dstrain.workflows.build import Backend
from dstrain.workflows.finetune.on_xla import check_runs_on_xla
from dstrain.workflows.preflight import is_installed


@dataclass
class PreparedModel:
    spec: ModelSpec
    model: Any
    engine: Inference
    plan: Plan
    ranks: Ranks
    path: ForwardPath | None = None  # It is chosen when the task is built.
    _attention: str | None = None

    @classmethod
    def for_inference(cls, spec: ModelSpec, backend: Backend, plan: Plan, ranks: Ranks) -> Self:
        if ranks.device.type == "xla":
            check_runs_on_xla(spec)
        ranks.one_first(spec.source.fetch_weights)
        model, _ = backend.load(ModelLoader(spec, backend.placement()), trains_base=False)
        backend.set_dtypes(model.requires_grad_(False))
        return cls(spec, model, backend.inference(model), plan, ranks)

    def build_task(
        self,
        references: References,
        teacher: Teacher | None = None,
        environment: Environment | None = None,
    ) -> CollatingTask:
        """Build the task. The model first gets the fastest forward path that is exact for it."""
        spec, device = self.spec, self.ranks.device
        setting = self.model, self.engine, self.ranks, self.plan.precision
        libraries = KernelLibraries(is_installed("liger_kernel"), is_installed("triton"))
        if device.type == "xla":  # The faster paths all have shapes that follow the examples.
            self.path = None
        elif spec.task.is_decoder:
            probe = Probe(*setting, spec.source.max_length(None), Vision.of(self.model, spec))
            self.path = probe.choose_path(spec.options, libraries)
            if probe.vision and self.plan.sharding.shards_weights and self.ranks.size > 1:
                probe.check_tower_keeps_step(self.path)
        elif spec.task.is_classifier and (tuned := classifier_path(spec, self.model)):
            probe = ClassifierProbe(*setting, spec.source.max_length(None))
            self.path = probe.try_packing(tuned, libraries)
        if self.path:
            self._attention = probe.attention_in_training(self.path)
        if self.ranks.mesh.sequence.size > 1:
            self.path = probe.split_sequence(self.path)
        return spec.task.build(
            TaskContext(spec, self.model, device, self.path, references, teacher, environment)
        )

    def map(
        self,
        work: Callable[[Any, list[Any]], Sequence[Any]],
        examples: Sequence[Any],
        longest: int = 1,
    ) -> list[Any]:
        """Run `work(model, micro_batch)` without gradients, and give all ranks every result."""

        def run(batch: list[Any]) -> Sequence[Any]:
            return self.engine.infer(lambda model: work(model, batch))

        return self.scheduler(max(longest, *map(len, examples))).map(run, examples, self.ranks)

    def evaluation_stage(self, task: CollatingTask) -> Stage:
        """Only a task that samples needs its stage to evaluate."""
        return (self.spec.task.samples and self.stage_of(task)) or list

    def stage_of(self, task: CollatingTask) -> Stage | None:
        return partial(task.stage, self.map) if isinstance(task, StagedTask) else None

    def announce(self) -> None:
        say(f"Task       {self.spec.task.describe(self.spec)}\nForward    {self.path or 'padded'}")
        if self._attention:
            say(f"Attention  {self._attention}")

    def scheduler(self, longest: int) -> MicroBatchScheduler:
        return scheduler_for(self.spec, self.model, self.path, self.plan.batch, longest)

    def flop_counter(self) -> Callable[[Sequence[Any]], float]:
        try:
            return self.spec.task.flop_counter(self.spec, self.model)
        except Exception:  # A config can name its sizes in any way.
            log_file.write(traceback.format_exc())
            notice("this model's MFU cannot be worked out from its config, and reads 0")
            return lambda _: 0.0


def for_evaluation(
    scheduler: MicroBatchScheduler, longest: int, size: int | None
) -> MicroBatchScheduler:
    """Return a scheduler that by default keeps the token budget of training for longer rows."""
    fitting = max(1, scheduler.micro_size * scheduler.longest // longest)
    return replace(scheduler, micro_size=size or fitting, longest=longest)
