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
from dstrain.data.micro_batches import Dealer
from dstrain.models.flops import ClassifierFlops, DecoderFlops, Seq2SeqFlops
from dstrain.models.loading import Loader
from dstrain.models.model_spec import Blueprint
from dstrain.models.probe import Probe
from dstrain.models.router_loss import has_balance_loss
from dstrain.models.scheduling import dealer_for
from dstrain.models.tasks import dpo
from dstrain.models.tasks.causal_lm import CausalLM
from dstrain.models.tasks.classification import Classification, Regression
from dstrain.models.tasks.references import References
from dstrain.models.tasks.seq2seq import Seq2Seq
from dstrain.workflows.backends import Backend
from dstrain.workflows.finetune.inputs import is_installed, open_reference


def metric_names(blueprint: Blueprint) -> tuple[str, ...]:
    if blueprint.classes:
        return "loss", *(Regression if blueprint.classes.is_regression else Classification).METRICS
    return "loss", *(dpo.METRICS if blueprint.options.task == "dpo" else ())


@dataclass(frozen=True)
class Mounted:
    """A model on its engine."""

    blueprint: Blueprint
    model: Any
    engine: Inference
    plan: Plan
    ranks: Ranks

    @classmethod
    def to_infer(
        cls, blueprint: Blueprint, backend: Backend, plan: Plan, ranks: Ranks
    ) -> "Mounted":
        ranks.one_first(blueprint.source.fetch_weights)
        model = backend.load(Loader(blueprint, backend.whole)).model
        return cls(blueprint, model, backend.inference(model), plan, ranks)

    def task(self, references: References) -> CollatingTask:
        options, device = self.blueprint.options, self.ranks.device
        if options.task == "classification":
            return self._classifier()
        if options.task == "seq2seq":
            return Seq2Seq(self.model.config.pad_token_id or 0, device)
        limit = self.blueprint.source.max_length(None)
        probe = Probe(self.model, self.engine, self.ranks, self.plan.precision, limit)
        path = probe.choose_path(options, has_liger=is_installed("liger_kernel"))
        if options.task == "dpo":
            return dpo.DPO(path, device, options, references, self._balance_weight())
        return CausalLM(path, device, self._balance_weight())

    def flop_counter(self) -> Callable[[Sequence[Any]], float]:
        task = self.blueprint.options.task
        try:
            if task == "classification":
                return ClassifierFlops(self.model, is_causal=not self.blueprint.source.is_encoder)
            return Seq2SeqFlops(self.model) if task == "seq2seq" else DecoderFlops(self.model)
        except Exception:  # a config can name its sizes in any way
            log_file.write(traceback.format_exc())
            notice("this model's utilisation cannot be worked out from its config, and reads 0")
            return lambda _: 0.0

    def dealer(self, task: CollatingTask | None, longest: int) -> Dealer:
        path = task.path if isinstance(task, CausalLM | dpo.DPO) else None
        return dealer_for(self.blueprint, self.model, path, self.plan.batch, longest)

    def scorer(
        self, task: CollatingTask, dealer: Dealer
    ) -> Callable[[Sequence[Preference]], list[Any]]:
        """Gives pairs their references, from this model as it is now."""
        assert isinstance(task, dpo.DPO)

        def score(pairs: list[Preference]) -> list[list[float]]:
            return self.engine.infer(partial(task.log_probabilities, pairs=pairs))

        return lambda pairs: dealer.map(score, pairs, self.ranks)

    def _classifier(self) -> Classification | Regression:
        classes, tokenizer = self.blueprint.classes, self.blueprint.source.tokenizer
        assert classes is not None
        tokens = tokenizer("a")
        takes_types = "token_type_ids" in inspect.signature(self.model.forward).parameters
        types = tokens.get("token_type_ids", ()) if takes_types else ()
        filler = Labelled(np.array(tokens["input_ids"]), np.array(types), "")
        kind = Regression if classes.is_regression else Classification
        return kind(classes, self.model.config.pad_token_id, filler, self.ranks.device)

    def _balance_weight(self) -> float:
        asked = self.blueprint.options.router_aux_loss_coef
        if has_balance_loss(self.model):
            own = getattr(self.model.config.get_text_config(), "router_aux_loss_coef", 0.0)
            return float(own if asked is None else asked)
        if asked:
            raise UserError(
                f"{self.blueprint.source.name} has no balance loss\n"
                "Leave --router_aux_loss_coef out."
            )
        return 0.0


def announce_task(task: CollatingTask, blueprint: Blueprint) -> None:
    classes = blueprint.classes
    kind = "regression" if classes and classes.is_regression else blueprint.options.task
    detail = f", {len(classes.names)} classes" if classes and classes.names else ""
    say(f"Task       {kind}{detail}")
    say(f"Forward    {getattr(task, 'path', 'padded')}")


def for_evaluation(dealer: Dealer, longest: int, size: int | None) -> Dealer:
    """By default evaluation gets the tokens that training does, though its rows may be longer."""
    fitting = max(1, dealer.micro_size * dealer.longest // longest)
    return replace(dealer, micro_size=size or fitting, longest=longest)


def score_by_another(
    where: Mapping[str, Any],
    policy: Blueprint,
    mount: Callable[[Blueprint], Mounted],
    ranks: Ranks,
    longest: int,
) -> Callable[[Sequence[Preference]], list[Any]]:
    """A scorer that loads its model when first called, and frees it when it is dropped."""
    blueprint = ranks.one_first(lambda: open_reference(where, policy))

    @functools.cache
    def scorer() -> Callable[[Sequence[Preference]], list[Any]]:
        mounted = mount(blueprint)
        task = mounted.task(References())
        return mounted.scorer(task, mounted.dealer(task, longest))

    return lambda pairs: scorer()(pairs)
