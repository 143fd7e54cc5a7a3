"""Group relative policy optimisation (Shao et al. 2024), with DAPO's and Dr. GRPO's variants."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.config.options import RunConfig, options_in
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice
from dstrain.core.protocols import CollatingTask, ModelMap, Sums
from dstrain.core.tensors import to_device
from dstrain.data.corpus import Corpus
from dstrain.data.encoders.base import Encoder
from dstrain.data.examples import IGNORED
from dstrain.data.prompts import Prompt, PromptEncoder, Rollouts
from dstrain.models.decoding import cache_argument
from dstrain.models.model_spec import ModelSpec
from dstrain.models.paths import ForwardPath, TokenBatch
from dstrain.models.plain import PlainModel
from dstrain.models.rewards import TextScorer, is_model, names_of
from dstrain.models.router_loss import router_loss_weight
from dstrain.models.source import ModelSource
from dstrain.models.tasks.causal_lm import DecoderSpec, decoder_sample
from dstrain.models.tasks.preferences import by_answer, with_count
from dstrain.models.tasks.rollout import Completion, Environment, roll_out
from dstrain.models.tasks.task_spec import TaskContext, TraceSample, register_task
from dstrain.models.teacher import Teacher
from dstrain.models.tokenizer import TOKENIZER_OPTIONS

LOSSES = ("dapo", "grpo", "dr_grpo")
_FLAT_ROLLOUTS = 10  # After this many in a row without an advantage, the user is told.
_AS_THE_POLICY = (*TOKENIZER_OPTIONS, "rope_scaling")


@dataclass(frozen=True)
class PolicyBatch:
    tokens: TokenBatch
    owners: Tensor  # [targets], each one's completion
    advantages: Tensor  # [targets]
    old_log_probs: Tensor | None  # [targets]
    reference_log_probs: Tensor | None  # [targets]
    summary: dict[str, Tensor]


@dataclass
class GRPO(CollatingTask):
    """Its state is the present rollout, if there are several steps to take on one."""

    path: ForwardPath
    device: torch.device
    options: RunConfig
    environment: Environment
    reference: Teacher | None
    router_loss_weight: float
    _rollout: int = 0
    _completions: list[Completion] = field(default_factory=list)
    _flat_rollouts: int = 0

    def stage(self, run: ModelMap, examples: list[Prompt]) -> list[Completion]:
        if (number := examples[0].rollout) and number == self._rollout:
            images = [image for prompt in examples for image in prompt.images]  # None is saved.
            return [one.with_images(images) for one in self._completions]
        completions = roll_out(examples, self.environment, self.options)
        if not number:  # This is an evaluation.
            return completions
        flat, groups = completions[0].summary["frac_reward_zero_std"]
        self._flat_rollouts = (self._flat_rollouts + 1) * (flat == groups)
        if self._flat_rollouts == _FLAT_ROLLOUTS:
            notice(
                f"in the last {_FLAT_ROLLOUTS} rollouts all completions of a prompt scored alike, "
                "so they taught nothing. Check the rewards, or raise --temperature."
            )
        if self.options.num_iterations > 1:
            olds = zip(completions, run(self._log_probs, completions), strict=True)
            completions = [replace(one, old_log_probs=np.float32(old)) for one, old in olds]
            self._rollout, self._completions = number, completions
        return completions

    def denominators(self, examples: Sequence[Completion]) -> dict[str, float]:
        return {"policy": examples[0].denominator}

    def collate(self, examples: Sequence[Completion]) -> PolicyBatch:
        counts = [one.num_targets for one in examples]
        advantages = np.repeat([one.advantage for one in examples], counts)
        olds = [one.old_log_probs for one in examples if one.old_log_probs is not None]
        summary = {name: sums for one in examples for name, sums in one.summary.items()}
        return PolicyBatch(
            self.path.collate(examples, self.device),
            to_device(np.repeat(np.arange(len(examples)), counts), self.device, torch.int64),
            to_device(advantages, self.device, torch.float32),
            to_device(np.concatenate(olds), self.device) if olds else None,
            self.reference.log_probs(examples) if self.reference else None,
            {name: to_device(sums, self.device, torch.float64) for name, sums in summary.items()},
        )

    def sums(self, model: torch.nn.Module, batch: PolicyBatch) -> Sums:
        if not model.training:  # An evaluation has rewards, and no loss.
            return Sums({}, batch.summary)
        options, tokens, has_aux = self.options, batch.tokens, bool(self.router_loss_weight)
        each, _, aux_losses = self.path.losses(model, tokens, router_loss=has_aux)
        log_probs, lengths = -each, tokens.counts[batch.owners]  # each [targets]
        old = log_probs.detach() if batch.old_log_probs is None else batch.old_log_probs
        pooled = log_ratios = log_probs - old
        if options.importance_sampling_level == "sequence":
            pooled = (by_answer(log_ratios, tokens)[batch.owners] / lengths).float()
        high = options.epsilon if options.epsilon_high is None else options.epsilon_high
        free = pooled.exp() * batch.advantages
        clipped = pooled.exp().clamp(1 - options.epsilon, 1 + high) * batch.advantages
        losses = -torch.minimum(free, clipped)
        by_token = {"clip_ratio/region_mean": clipped < free}
        if batch.reference_log_probs is not None:
            gap = batch.reference_log_probs - log_probs
            by_token["kl"] = (gap.expm1() - gap) * log_ratios.exp()
            losses = losses + options.beta * by_token["kl"]
        if aux_losses is not None:
            losses = losses + self.router_loss_weight * aux_losses[batch.owners]
        total = (losses / lengths if options.loss_type == ("grpo",) else losses).sum()
        metrics = {name: with_count(one) for name, one in by_token.items()}
        return Sums({"policy": total}, metrics | batch.summary)

    def state_dict(self) -> dict[str, Any]:
        if not (completions := self._completions):
            return {}
        arrays = {
            name: torch.from_numpy(np.concatenate([getattr(one, name) for one in completions]))
            for name in ("input_ids", "labels", "old_log_probs")
        }
        facts = [[len(one), one.advantage] for one in completions]
        first = {"denominator": completions[0].denominator, "summary": completions[0].summary}
        return {"number": self._rollout, "completions": facts, **first, **arrays}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not state:
            return
        self._rollout, self._completions, start, done = state["number"], [], 0, 0
        for length, advantage in state["completions"]:
            ids, labels = (
                state[key][start : start + length].numpy() for key in ("input_ids", "labels")
            )
            one = Completion(ids, labels, advantage, state["denominator"])
            old = state["old_log_probs"][done : done + one.num_targets].numpy()
            summary = {} if start else state["summary"]
            self._completions.append(replace(one, old_log_probs=old, summary=summary))
            start, done = start + length, done + one.num_targets

    def _log_probs(self, model: Any, examples: Sequence[Completion]) -> list[list[float]]:
        log_probs = -self.path.losses(model, self.path.collate(examples, self.device)).cross_entropy
        return [part.tolist() for part in log_probs.split([one.num_targets for one in examples])]


@register_task
class GRPOSpec(DecoderSpec):
    name, tags, encoder = "grpo", ("grpo",), PromptEncoder
    implied_by = tuple(name for name in options_in("GRPO") if name != "reward_timeout")
    options = (*DecoderSpec.options, *implied_by, "beta", "loss_type", "ref_model")
    defaults: ClassVar[dict[str, Any]] = {
        "learning_rate": 1e-6,
        "disable_dropout": True,
        "beta": 0.0,
        "loss_type": ("dapo",),
    }
    samples, monitored = True, "reward"

    def make_encoder(self, source: ModelSource, options: RunConfig, **own: Any) -> Encoder:
        encoder = super().make_encoder(source, options)
        room = (source.positions or 2**31) - options.max_completion_length
        return replace(encoder, max_length=min(encoder.max_length, room)) if room > 0 else encoder

    def check_trainable(self, spec: ModelSpec) -> None:
        super().check_trainable(spec)
        options, source = spec.options, spec.source
        if not options.reward_funcs:
            raise UserError("grpo needs a reward\nPass --reward_funcs, such as last_number.")
        if len(options.loss_type) > 1 or options.loss_type[0] not in LOSSES:
            raise UserError(f"grpo takes one --loss_type\nChoose from {', '.join(LOSSES)}.")
        if options.ref_model and not options.beta:
            raise UserError("--ref_model is for the KL term\nGive a --beta, or leave it out.")
        if options.beta and options.load_weights_from and not options.ref_model:
            raise UserError(
                "the KL term cannot take its reference from a checkpoint\n"
                "Export that, and name it with --ref_model."
            )
        if source.positions and options.max_completion_length >= source.positions:
            raise UserError(
                f"--max_completion_length is {options.max_completion_length}, but {source.name} "
                f"has {source.positions} positions\nGive fewer."
            )
        if not cache_argument(spec.meta_model()):
            raise UserError(f"{source.name} has no key-value cache to sample with\nName another.")
        for given in options.reward_funcs:
            if not is_model(given):
                TextScorer.of(given, options)

    def teacher_options(self, spec: ModelSpec) -> Mapping[str, Any] | None:
        options = spec.options
        if not options.beta:
            return None
        starts = ("model_name_or_path", "model_revision", "from_scratch", "seed")
        names = (
            *_AS_THE_POLICY,
            *options_in("Quantisation"),
            *(() if options.ref_model else starts),
        )
        own = {"model_name_or_path": options.ref_model} if options.ref_model else {}
        return {name: getattr(options, name) for name in filter(options.is_changed, names)} | own

    def adapted(self, corpus: Corpus) -> Corpus:
        options, shape = corpus.encoder.options, corpus.shape
        longest, repeats = shape.longest + options.max_completion_length, options.num_iterations
        shape = replace(
            shape, longest=longest, completions=options.num_generations, repeats=repeats
        )
        return replace(corpus, training=Rollouts(corpus.training, repeats), shape=shape)

    def metrics(self, spec: ModelSpec) -> Sequence[str]:
        each = (f"rewards/{name}/mean" for name in names_of(spec.options.reward_funcs))
        return ("reward", *each, "completions/mean_length", "completions/clipped_ratio")

    def build(self, context: TaskContext) -> CollatingTask:
        assert context.path is not None and context.environment is not None
        options, weight = context.spec.options, router_loss_weight(context.model, context.spec)
        temperature, teacher = options.temperature or 1.0, context.teacher
        path = context.path.at_temperature(context.model, temperature)
        if teacher:
            teacher = replace(teacher, path=teacher.path.at_temperature(teacher.model, temperature))
        return GRPO(path, context.device, options, context.environment, teacher, weight)

    def trace_sample(self, corpus: Corpus, path: ForwardPath | None, tokens: Any) -> TraceSample:
        return decoder_sample(tokens(corpus.shape.longest), path, summed=False)

    def plain_losses(self, plain: PlainModel, example: Any) -> Tensor:
        logits = plain.forward(**plain.inputs(example)).logits[0, :-1].float()
        labels, temperature = plain.row(example.labels)[0, 1:], plain.spec.options.temperature or 1
        return F.cross_entropy(logits / temperature, labels, reduction="none")[labels != IGNORED]

    def plain_share(self, plain: PlainModel, example: Any, step: Sequence[Any]) -> Tensor:
        options, own = plain.spec.options, -self.plain_losses(plain, example)
        old = (
            own.detach() if example.old_log_probs is None else own.new_tensor(example.old_log_probs)
        )
        moved = own - old
        if options.importance_sampling_level == "sequence":
            moved = (moved.sum() / max(1, len(own))).expand_as(own)
        high = options.epsilon if options.epsilon_high is None else options.epsilon_high
        bound = {"max": 1 + high} if example.advantage > 0 else {"min": 1 - options.epsilon}
        losses = -example.advantage * moved.exp().clamp(**bound)
        if options.beta:
            gap = -self.plain_losses(replace(plain, forward=plain.teacher), example) - own
            losses = losses + options.beta * (gap.exp() - gap - 1) * (own - old).exp()
        losses = losses + plain.next_token_losses(example)[1]
        share: Tensor = losses.sum() / (max(1, len(own)) if "grpo" in options.loss_type else 1)
        return share / float(example.denominator)
