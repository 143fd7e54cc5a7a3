"""Estimating a rank's heaviest load, by assigning the run's first steps to micro-batches."""

import heapq
import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dstrain.config.planning.batch import Batch
from dstrain.config.planning.facts import Position
from dstrain.config.planning.footprint import Load
from dstrain.data.corpus import Corpus
from dstrain.data.micro_batches import MicroBatchScheduler
from dstrain.models.paths import lay_out

_EXAMPLES_SAMPLED = 2048
_LARGEST_STEP_SAMPLED = 2**16
_MICRO_BATCHES_COLLATED = 8
_UNSEEN_STEPS = 1.15  # A later step may be this much heavier than the heaviest sampled one.


def heaviest_load(
    corpus: Corpus, scheduler: MicroBatchScheduler, batch: Batch, total_steps: int
) -> Load:
    """Return the peak load: exact for a short run, and with a margin for a longer one."""
    options, longest, global_size = corpus.encoder.options, corpus.shape.longest, batch.global_size
    cost_model, is_packed = scheduler.cost_model, scheduler.packed
    bound = Load.at_most(batch, longest)
    if batch.completions:  # Their lengths are not known beforehand.
        return replace(bound, is_bound=True)
    if scheduler.limits_padding and global_size > batch.data_size:  # Unlike lengths run apart.
        bound = replace(bound, micro_batches=max(2, bound.micro_batches))
    count = min(total_steps, max(1, _EXAMPLES_SAMPLED // global_size))
    is_sample = count * global_size < corpus.shape.examples and count < total_steps
    is_too_large = min(global_size, corpus.shape.examples) > _LARGEST_STEP_SAMPLED
    is_too_large |= batch.reading_group < batch.data_size  # No rank reads a whole step then.
    if options.streaming or is_too_large or (is_sample and not options.shuffle):
        return replace(bound, is_bound=True)

    draws = itertools.islice(corpus.training.draws(Position(), global_size), count)
    steps = [draw.examples for draw in draws]
    assignments = list(map(scheduler.assign, steps))
    by_step = [  # [step][micro-batch][example]
        [[step[index] for index in indices] for indices in itertools.chain(*assignment) if indices]
        for step, assignment in zip(steps, assignments, strict=True)
    ]
    micro_batches = max(map(len, assignments))
    step_tokens = max(sum(map(len, step)) for step in steps) // scheduler.data_size
    if count == total_steps:
        first, later = (_fullest(part, scheduler) for part in (by_step[:1], by_step[1:]))
        return Load(*later, micro_batches, step_tokens, first)

    tokens, targets = _fullest(by_step, scheduler)
    unseen = longest - max(len(example) for step in steps for example in step)
    sizes = (cost_model.costs(one, longest).sizes if is_packed else map(len, one) for one in steps)
    in_a_step = max(map(sum, sizes)) / scheduler.data_size * _UNSEEN_STEPS
    # A lighter step may need one micro-batch fewer, and so fill the others more.
    heavier = max(tokens * _UNSEEN_STEPS + unseen, in_a_step)
    most = min(bound.tokens, round(heavier)) if is_packed else bound.tokens
    needed = min(math.ceil(in_a_step / bound.tokens), bound.micro_batches)
    share = min(1.0, targets / tokens * _UNSEEN_STEPS)
    return Load(most, round(most * share), max(micro_batches, needed), step_tokens)


def _fullest(steps: Sequence[Any], scheduler: MicroBatchScheduler) -> tuple[int, int]:
    """Return the most tokens and the most targets in any micro-batch of these steps."""
    batches = itertools.chain(*steps)
    fullest = heapq.nlargest(_MICRO_BATCHES_COLLATED, batches, lambda one: _cost(one, scheduler))
    tokens = max((_tokens(one, scheduler) for one in fullest), default=0)
    return tokens, max((one[0].padded_size(one)[1] for one in fullest), default=0)


def _cost(examples: Sequence[Any], scheduler: MicroBatchScheduler) -> int:
    """Return how much of the scheduler's token budget a micro-batch takes."""
    if not scheduler.packed:
        return len(examples) * max(map(len, examples))
    costs = scheduler.cost_model.costs(examples, scheduler.longest)
    return costs.shared_size + sum(costs.sizes) - sum(link.size for link in costs.links)


def _tokens(examples: Sequence[Any], scheduler: MicroBatchScheduler) -> int:
    """Count the tokens that the model gets: with padding, or with shared prefixes counted once."""
    if not scheduler.packed:
        return int(examples[0].padded_size(examples)[0])
    if not scheduler.cost_model.shares_prefixes:
        return _cost(examples, scheduler)
    _, row = lay_out(
        [sequence for example in examples for sequence in example.sequences or [example]]
    )
    return sum(row.lengths) + round(scheduler.cost_model.prefix_share * sum(row.shared_prefixes))
