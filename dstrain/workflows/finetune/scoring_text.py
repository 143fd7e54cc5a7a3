"""Sampling completions and scoring them on all ranks: GRPO's rollouts, and --eval_metrics."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from operator import itemgetter
from typing import Any

import numpy as np

from dstrain.config.consistency import FILTERS
from dstrain.config.planning.batch import SAMPLED_AT_ONCE
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.protocols import Metrics
from dstrain.data.corpus import evaluation_sources, tokenised
from dstrain.data.images.references import readable
from dstrain.data.loader import in_groups
from dstrain.data.micro_batches import MicroBatchScheduler
from dstrain.data.order import Examples, Subset
from dstrain.data.prompts import Prompt, PromptEncoder
from dstrain.data.rows import Bookmark, Row
from dstrain.models.decoding import Decoded
from dstrain.models.generation import Request
from dstrain.models.memory.meta_model import count_weights, marked_meta_model
from dstrain.models.rewards import Reply, TextScorer, is_model, names_of
from dstrain.models.sampling import Sampling
from dstrain.models.tasks.references import References
from dstrain.workflows.build import Backend
from dstrain.workflows.finetune.inputs import Inputs, open_reward_model
from dstrain.workflows.finetune.predicting import Predictor, build_generator
from dstrain.workflows.finetune.prepared import PreparedModel

_Scorer = Callable[[Sequence[Reply], int], list[float | None]]
_SHARE_OF_MEMORY = 0.85  # that the gathered weights may bring a rank to while it samples


class RolloutEnvironment:
    """Make this before the task, which may replace the attention."""

    def __init__(self, prepared: PreparedModel, backend: Backend) -> None:
        options = prepared.spec.options
        if not options.reward_funcs:
            raise UserError("grpo is evaluated by its rewards\nPass --reward_funcs.")
        self._prepared, self._gathers = prepared, _may_gather(prepared)
        self._first_group: list[tuple[float, Reply]] = []
        self.reward_names = names_of(options.reward_funcs)
        asked = {name: getattr(options, name) for name in filter(options.is_changed, FILTERS)}
        generator = build_generator(prepared)
        self._generator = replace(
            generator,
            max_new_tokens=options.max_completion_length,
            in_lockstep=generator.in_lockstep and not self._gathers,
            sampling=Sampling(options.seed, **asked),
        )
        self._scorers = [
            _reward_model(str(given), prepared, backend)
            if is_model(given)
            else _function(given, prepared)
            for given in options.reward_funcs
        ]

    def sample(self, prompts: Sequence[Prompt], keys: Sequence[int] | None) -> list[Decoded]:
        engine: Any = self._prepared.engine
        ranks, generator = self._prepared.ranks, self._generator
        generator = generator if keys else replace(generator, sampling=None)
        keyed = zip(prompts, keys or itertools.count(), strict=False)
        requests = [Request(prompt.input_ids, key, prompt.images) for prompt, key in keyed]
        # An image token in a completion would have no image when it is trained on.
        banned = generator.vision.processor.token_id if generator.vision else None
        size = SAMPLED_AT_ONCE if generator.can_batch(self._prepared.model, requests) else 1
        own, most = _share(requests, 1, ranks), math.ceil(len(requests) / ranks.mesh.data.size)
        replies: list[Decoded] = []
        with engine.unsharded() if self._gathers else nullcontext():
            for start in range(0, most if generator.in_lockstep else len(own), size):
                replies += engine.infer(
                    partial(generator.roll_out, requests=own[start : start + size], banned=banned)
                )
        return list(itertools.starmap(Decoded, _joined(replies, ranks)))

    def score(self, prompts: Sequence[Prompt], replies: Sequence[Decoded], group: int) -> Any:
        decode = partial(self._generator.tokenizer.decode, skip_special_tokens=True)
        texts = [
            Reply(prompt, one.tokens, decode(one.tokens[: len(one.tokens) - one.has_stopped]))
            for prompt, one in zip(prompts, replies, strict=True)
        ]
        scores = np.array([score(texts, group) for score in self._scorers], float).T
        if group > 1:  # An evaluation has one reply to each prompt.
            weights = self._prepared.spec.options.reward_weights or 1.0
            self._first_group = list(
                zip(np.nansum(scores * weights, 1), texts[:group], strict=False)
            )
        return scores

    def best_and_worst(self) -> list[tuple[str, str, float]]:
        """Return the prompt, text and reward of two completions of a rollout's first prompt."""
        ranked = sorted(self._first_group, key=itemgetter(0))
        shown = partial(readable, tokenizer=self._generator.tokenizer)
        return [
            (shown(reply.prompt.input_ids, reply.prompt.images), reply.text, float(reward))
            for reward, reply in ranked[-1:] + ranked[:1]
        ]


def text_metrics(
    inputs: Inputs, predictor: Predictor, prepared: PreparedModel, scheduler: MicroBatchScheduler
) -> Callable[[], Metrics]:
    """Return a function that generates for each evaluation row, and averages --eval_metrics."""
    spec, options, limit = inputs.spec, inputs.options, prepared.plan.evaluation_limit
    sets: Mapping[str, Examples] = inputs.corpus.evaluation
    if not spec.task.samples:  # Its examples have lost their rows' columns.
        lengths = spec.source.generation_limits(options)[0], inputs.corpus.encoder.vocabulary
        encoder = PromptEncoder(
            spec.source.tokenizer, options, *lengths, processor=spec.source.processor
        )
        sets = prepared.ranks.one_first(
            lambda: {
                key: tokenised(one, encoder) for key, one in evaluation_sources(encoder).items()
            }
        )
    scorers = [_function(given, prepared) for given in options.eval_metrics]
    encode = partial(spec.source.tokenizer.encode, add_special_tokens=False)

    def compute() -> Metrics:
        metrics = {}
        for prefix, rows in sets.items():
            replies: list[Reply] = []
            for group in in_groups(Subset(rows, range(len(rows))[:limit]), scheduler.group_size):
                texts = [line["prediction"] for line in predictor(group, scheduler, len(replies))]
                replies += map(Reply, group, map(encode, texts), texts)
            for name, score in zip(names_of(options.eval_metrics), scorers, strict=True):
                known = [one for one in score(replies, 1) if one is not None]
                metrics[f"{prefix}_{name}"] = sum(known) / len(known) if known else math.nan
        return metrics

    return compute


def _function(given: Any, prepared: PreparedModel) -> _Scorer:
    ranks = prepared.ranks
    with ranks.sync_errors():
        scorer = TextScorer.of(given, prepared.spec.options)

    def score(replies: Sequence[Reply], group: int) -> list[float | None]:
        with ranks.sync_errors():
            own = (
                scorer(_share(replies, group, ranks)) if ranks.mesh.is_first_of_its_examples else []
            )
        return _joined(own, ranks)

    return score


def _reward_model(name: str, policy: PreparedModel, backend: Backend) -> _Scorer:
    spec, encoder = policy.ranks.one_first(lambda: open_reward_model(name, policy.spec.options))
    prepared = PreparedModel.for_inference(spec, backend, policy.plan, policy.ranks)
    task: Any = prepared.build_task(References())

    def score(replies: Sequence[Reply], _: int) -> list[float | None]:
        pairs = (
            {"prompt": one.prompt.fields["prompt"], "completion": one.completion} for one in replies
        )
        texts = encoder.encode(
            Row(f"a reply for {name}", pair, Bookmark()) for pair in pairs
        ).examples
        return [line["prediction"] for line in prepared.map(task.predict, texts)]

    return score


def _may_gather(prepared: PreparedModel) -> bool:
    """Return whether ZeRO-3's weights can stay gathered for a whole rollout."""
    plan = prepared.plan
    if not plan.sharding.shards_weights or plan.mesh.splits_weights or not plan.memory:
        return False
    pool, width = plan.memory.device, 4 if plan.precision == "fp32" else 2
    if "sampling" not in pool.phases:  # Outside training, nothing says how much room there is.
        return False
    weights = count_weights(marked_meta_model(prepared.spec)).bytes_at(width)
    fits = not pool.limit or pool.total("sampling") + weights <= _SHARE_OF_MEMORY * pool.limit
    return all(prepared.ranks.gather(fits))


def _share(items: Sequence[Any], group: int, ranks: Ranks) -> Sequence[Any]:
    """Return this rank's consecutive part, in whole groups."""
    data, groups = ranks.mesh.data, len(items) // group
    start, end = (groups * rank // data.size * group for rank in (data.rank, data.rank + 1))
    return items[start:end]


def _joined(own: Sequence[Any], ranks: Ranks) -> list[Any]:
    parts = ranks.gather(own if ranks.mesh.is_first_of_its_examples else [])
    return list(itertools.chain(*parts))
