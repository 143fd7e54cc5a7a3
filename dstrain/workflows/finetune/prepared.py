"""The task that the options name, for a loaded model: to train, to score, or to predict with."""

import functools
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.logs import log_file
from dstrain.core.logs.messages import notice, say
from dstrain.core.protocols import CollatingTask, Inference
from dstrain.data.examples import Labelled, Preference
from dstrain.data.micro_batches import MicroBatchScheduler
from dstrain.models.flops import ClassifierFlops, DecoderFlops, Seq2SeqFlops
from dstrain.models.loading import ModelLoader
from dstrain.models.model_spec import ModelSpec
from dstrain.models.probe import Probe
from dstrain.models.router_loss import has_router_loss
from dstrain.models.scheduling import scheduler_for
from dstrain.models.tasks import dpo
from dstrain.models.tasks.causal_lm import CausalLM
from dstrain.models.tasks.classification import Classification, Regression
from dstrain.models.tasks.references import References
from dstrain.models.tasks.seq2seq import Seq2Seq
from dstrain.workflows.backends import Backend
from dstrain.workflows.finetune.inputs import is_installed, open_reference


def metric_names(spec: ModelSpec) -> tuple[str, ...]:
    if spec.classes:
        return "loss", *(Regression if spec.classes.is_regression else Classification).METRICS
    return "loss", *(dpo.METRICS if spec.options.task == "dpo" else ())


@dataclass(frozen=True)
class PreparedModel:
    """A model on its engine."""

    spec: ModelSpec
    model: Any
    engine: Inference
    plan: Plan
    ranks: Ranks

    @classmethod
    def to_infer(
        cls, spec: ModelSpec, backend: Backend, plan: Plan, ranks: Ranks
    ) -> "PreparedModel":
        ranks.one_first(spec.source.fetch_weights)
        model = backend.load(ModelLoader(spec, backend.whole)).model
        return cls(spec, model, backend.inference(model), plan, ranks)

    def task(self, references: References) -> CollatingTask:
        options, device = self.spec.options, self.ranks.device
        if options.task == "classification":
            return self._classifier()
        if options.task == "seq2seq":
            return Seq2Seq(self.model.config.pad_token_id or 0, device)
        limit = self.spec.source.max_length(None)
        probe = Probe(self.model, self.engine, self.ranks, self.plan.precision, limit)
        path = probe.choose_path(options, has_liger=is_installed("liger_kernel"))
        if options.task == "dpo":
            return dpo.DPO(path, device, options, references, self._router_loss_weight())
        return CausalLM(path, device, self._router_loss_weight())

    def flop_counter(self) -> Callable[[Sequence[Any]], float]:
        task = self.spec.options.task
        try:
            if task == "classification":
                return ClassifierFlops(self.model, is_causal=not self.spec.source.is_encoder)
            return Seq2SeqFlops(self.model) if task == "seq2seq" else DecoderFlops(self.model)
        except Exception:  # a config can name its sizes in any way
            log_file.write(traceback.format_exc())
            notice("this model's utilisation cannot be worked out from its config, and reads 0")
            return lambda _: 0.0

    def scheduler(self, task: CollatingTask | None, longest: int) -> MicroBatchScheduler:
        path = task.path if isinstance(task, CausalLM | dpo.DPO) else None
        return scheduler_for(self.spec, self.model, path, self.plan.batch, longest)

    def scorer(
        self, task: CollatingTask, scheduler: MicroBatchScheduler
    ) -> Callable[[Sequence[Preference]], list[Any]]:
        """Gives pairs their references, from this model as it is now."""
        assert isinstance(task, dpo.DPO)

        def score(pairs: list[Preference]) -> list[list[float]]:
            return self.engine.infer(partial(task.log_probabilities, pairs=pairs))

        return lambda pairs: scheduler.map(score, pairs, self.ranks)

    def _classifier(self) -> Classification | Regression:
        classes, tokenizer = self.spec.classes, self.spec.source.tokenizer
        assert classes is not None
        tokens = tokenizer("a")
        takes_types = "token_type_ids" in inspect.signature(self.model.forward).parameters
        types = tokens.get("token_type_ids", ()) if takes_types else ()
        dummy = Labelled(np.array(tokens["input_ids"]), np.array(types), "")
        kind = Regression if classes.is_regression else Classification
        return kind(classes, self.model.config.pad_token_id, dummy, self.ranks.device)

    def _router_loss_weight(self) -> float:
        asked = self.spec.options.router_aux_loss_coef
        if has_router_loss(self.model):
            own = getattr(self.model.config.get_text_config(), "router_aux_loss_coef", 0.0)
            return float(own if asked is None else asked)
        if asked:
            raise UserError(
                f"{self.spec.source.name} has no balance loss\nLeave --router_aux_loss_coef out."
            )
        return 0.0


def announce_task(task: CollatingTask, spec: ModelSpec) -> None:
    classes = spec.classes
    kind = "regression" if classes and classes.is_regression else spec.options.task
    detail = f", {len(classes.names)} classes" if classes and classes.names else ""
    say(f"Task       {kind}{detail}")
    say(f"Forward    {getattr(task, 'path', 'padded')}")


def for_evaluation(
    scheduler: MicroBatchScheduler, longest: int, size: int | None
) -> MicroBatchScheduler:
    """By default evaluation gets the tokens that training does, though its rows may be longer."""
    fitting = max(1, scheduler.micro_size * scheduler.longest // longest)
    return replace(scheduler, micro_size=size or fitting, longest=longest)


def score_by_another(
    where: Mapping[str, Any],
    policy: ModelSpec,
    prepare: Callable[[ModelSpec], PreparedModel],
    ranks: Ranks,
    longest: int,
) -> Callable[[Sequence[Preference]], list[Any]]:
    """A scorer that loads its model when first called, and frees it when it is dropped."""
    spec = ranks.one_first(lambda: open_reference(where, policy))

    @functools.cache
    def scorer() -> Callable[[Sequence[Preference]], list[Any]]:
        prepared = prepare(spec)
        task = prepared.task(References())
        return prepared.scorer(task, prepared.scheduler(task, longest))

    return lambda pairs: scorer()(pairs)
