"""The heaviest work that a rank is dealt, found by dealing the run's first steps."""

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

_EXAMPLES_DEALT = 2048
_LARGEST_STEP_DEALT = 2**16
_HANDS_COLLATED = 8
_UNSEEN_STEPS = 1.15  # how much heavier than the heaviest of those a later step may be


def heaviest_load(
    corpus: Corpus, scheduler: MicroBatchScheduler, batch: Batch, total_steps: int
) -> Load:
    """Exact for a short run. For a longer one it allows for the steps that were not dealt."""
    options, longest, global_size = corpus.encoder.options, corpus.shape.longest, batch.global_size
    cost_model, is_packed, bound = (
        scheduler.cost_model,
        scheduler.packed,
        Load.at_most(batch, longest),
    )
    if scheduler.limits_padding and global_size > batch.data_size:  # unlike lengths run apart
        bound = replace(bound, micro_batches=max(2, bound.micro_batches))
    count = min(total_steps, max(1, _EXAMPLES_DEALT // global_size))
    is_sample = count * global_size < corpus.shape.examples and count < total_steps
    is_too_large = min(global_size, corpus.shape.examples) > _LARGEST_STEP_DEALT
    if options.streaming or is_too_large or (is_sample and not options.shuffle):
        return replace(bound, is_bound=True)

    draws = itertools.islice(corpus.training.draws(Position(), global_size), count)
    steps = [draw.examples for draw in draws]
    assignments = list(map(scheduler.assign, steps))
    hands = [
        [[step[position] for position in hand] for hand in itertools.chain(*assignment) if hand]
        for step, assignment in zip(steps, assignments, strict=True)
    ]
    micro_batches = max(map(len, assignments))
    step_tokens = max(sum(map(len, step)) for step in steps) // scheduler.data_size
    if count == total_steps:
        first, later = (_fullest(part, scheduler) for part in (hands[:1], hands[1:]))
        return Load(*later, micro_batches, step_tokens, first)

    tokens, targets = _fullest(hands, scheduler)
    unseen = longest - max(len(example) for step in steps for example in step)
    sizes = (
        cost_model.costs(step, longest).sizes if is_packed else map(len, step) for step in steps
    )
    in_a_step = max(map(sum, sizes)) / scheduler.data_size * _UNSEEN_STEPS
    # A lighter step may need a micro-batch less, and so fill the others more.
    heavier = max(tokens * _UNSEEN_STEPS + unseen, in_a_step)
    most = min(bound.tokens, round(heavier)) if is_packed else bound.tokens
    needed = min(math.ceil(in_a_step / bound.tokens), bound.micro_batches)
    share = min(1.0, targets / tokens * _UNSEEN_STEPS)
    return Load(most, round(most * share), max(micro_batches, needed), step_tokens)


def _fullest(steps: Sequence[Any], scheduler: MicroBatchScheduler) -> tuple[int, int]:
    """The most tokens in any hand of these steps, and the most targets."""
    hands = itertools.chain(*steps)
    fullest = heapq.nlargest(_HANDS_COLLATED, hands, key=lambda hand: _priced(hand, scheduler))
    tokens = max((_tokens(hand, scheduler) for hand in fullest), default=0)
    return tokens, max((hand[0].padded_size(hand)[1] for hand in fullest), default=0)


def _priced(hand: Sequence[Any], scheduler: MicroBatchScheduler) -> int:
    """The tokens that the dealer counts a micro-batch as."""
    if not scheduler.packed:
        return len(hand) * max(map(len, hand))
    costs = scheduler.cost_model.costs(hand, scheduler.longest)
    return costs.shared_size + sum(costs.sizes) - sum(link.room for link in costs.links)


def _tokens(hand: Sequence[Any], scheduler: MicroBatchScheduler) -> int:
    """As the model gets them: padded, or with what examples share counted once."""
    if not scheduler.packed:
        return int(hand[0].padded_size(hand)[0])
    if scheduler.cost_model.mixer_chunk:
        return _priced(hand, scheduler)
    _, row = lay_out([sequence for example in hand for sequence in example.sequences])
    return sum(row.lengths) + round(scheduler.cost_model.prefix_share * sum(row.shared_prefixes))
