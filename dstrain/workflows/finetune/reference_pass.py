"""The reference pass: scoring examples once with the reference model, for tasks such as DPO."""

import functools
import gc
import itertools
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dstrain.config.options import RunConfig, options_in
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.files import fingerprint
from dstrain.core.protocols import CollatingTask, Engine
from dstrain.core.run_files import REFERENCES
from dstrain.data.loader import in_groups
from dstrain.data.order import Examples
from dstrain.models.model_spec import ModelSpec
from dstrain.models.source import ModelSource
from dstrain.models.tasks.references import References
from dstrain.models.tokenizer import TOKENIZER_OPTIONS
from dstrain.workflows.build import Backend, start_weights
from dstrain.workflows.finetune.inputs import Inputs
from dstrain.workflows.finetune.prepared import PreparedModel
from dstrain.workflows.job import Job

Scorer = Callable[[Sequence[Any]], list[Any]]
AS_THE_POLICY = (*TOKENIZER_OPTIONS, "seed")


def open_reference(where: Mapping[str, Any], policy: ModelSpec) -> ModelSpec:
    """Open the model that the options in `where` name. The other options are the policy's."""
    shared = ["task", "packing", "trust_remote_code", "rope_scaling", *AS_THE_POLICY]
    shared += filter(policy.options.is_changed, options_in("Quantisation"))
    options = RunConfig(**{key: getattr(policy.options, key) for key in shared} | dict(where))
    try:
        spec = ModelSpec(ModelSource.open(options), options)
        spec.check()
    except UserError as error:
        cause = str(error).partition("\n")[0]
        raise UserError(f"the reference cannot be used: {cause}\nSet --ref_model.") from None
    if spec.source.tokenizer.get_vocab() != policy.source.tokenizer.get_vocab():
        raise UserError(
            f"the reference {options.model_name_or_path} has another vocabulary than "
            f"{policy.source.name}\nGive --ref_model a model with the same tokenizer."
        )
    return spec.beside(policy)


def scorer_of(prepared: PreparedModel, task: Any, longest: int) -> Scorer:
    """Return a function that scores examples on all ranks, with this model as it is then."""
    return lambda examples: prepared.map(task.log_probabilities, examples, longest)


def lazy_scorer(
    spec: ModelSpec, backend: Backend, plan: Plan, ranks: Ranks, longest: int
) -> Scorer:
    """Return a scorer that loads its model when first called, and frees it when it is dropped."""

    @functools.cache
    def scorer() -> Scorer:
        prepared = PreparedModel.for_inference(spec, backend, plan, ranks)
        return scorer_of(prepared, prepared.build_task(References()), longest)

    return lambda examples: scorer()(examples)


@dataclass
class TrainingReferences:
    """The reference scores of a training run. At most one of the two methods computes any."""

    job: Job
    inputs: Inputs
    tests: Iterable[Examples]
    known: References = field(default_factory=References)

    def score_with_ref_model(self, backend: Backend) -> None:
        plan, ranks = self.job.plan, self.job.ranks
        if plan.options.ref_model and self.inputs.spec.task.uses_reference:
            where = {"model_name_or_path": plan.options.ref_model}
            spec = ranks.one_first(lambda: open_reference(where, self.inputs.spec))
            self._complete(lazy_scorer(spec, backend, plan, ranks, self._longest))
            gc.collect()

    def score_with_start_weights(
        self, prepared: PreparedModel, task: CollatingTask, engine: Engine
    ) -> None:
        """Score with the engine's initial weights. Call this before a checkpoint is loaded."""
        if self.job.plan.options.ref_model or not prepared.spec.task.uses_reference:
            return

        @functools.cache
        def scorer() -> Scorer:
            # A resumed run needs --load_weights_from only if it meets a new example.
            if self.job.start.checkpoint and (weights := start_weights(self.job)):
                engine.load_state(weights)
            return scorer_of(prepared, task, self._longest)

        self._complete(lambda examples: scorer()(examples))

    @property
    def _longest(self) -> int:
        return max(self.inputs.corpus.shape.longest, self.inputs.corpus.longest_in_evaluation)

    def _complete(self, score: Scorer) -> None:
        """Take the scores that are stored, and compute the others that the run will need."""
        job, plan, options = self.job, self.job.plan, self.job.plan.options
        file, position = job.folder.path / REFERENCES, job.start.position
        starts = (options.ref_model, options.load_weights_from, options.seed, plan.precision)
        origin = fingerprint([job.identity["model_fingerprint"], *starts])
        if job.start.checkpoint and (state := job.start.checkpoint.state("references")):
            self.known.load_state_dict(state)
        (stored := References()).read(file, origin)
        if len(set(job.ranks.gather(len(stored)))) == 1:  # Else ranks would score different rows.
            self.known.load_state_dict(stored.state_dict())

        def keep() -> None:
            if job.ranks.is_main:
                job.folder.store.check_claim()
                self.known.write(file, origin)

        size, steps_left = plan.batch.global_size, plan.total_steps - position.step
        draws = itertools.islice(self.inputs.corpus.training.draws(position, size), steps_left)
        tests = (in_groups(rows, size) for rows in self.tests)
        spec = self.inputs.spec
        steps = (spec.task.needing_references(spec, one.examples) for one in draws)
        self.known.complete(itertools.chain(steps, *tests), score, keep)
