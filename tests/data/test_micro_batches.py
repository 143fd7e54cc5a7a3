"""Which rank and micro-batch each example of a step goes to."""

import itertools
import random

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from dstrain.config.planning.facts import ModelShape
from dstrain.data.balancing import pack
from dstrain.data.costs import CostModel, Costs
from dstrain.data.examples import Example, Preference
from dstrain.data.micro_batches import MicroBatchScheduler
from dstrain.models.paths import lay_out
from tests.rig import tiny

BY_LENGTH = CostModel(hidden_size=10**6)


def examples_of(lengths, prompt=0, targets=None):
    """Return examples that share only a prompt. `lengths` are of what follows it."""
    return [
        Example.of([0] * prompt + [number] * length, prompt + length - trained)
        for number, length, trained in zip(itertools.count(1), lengths, targets or lengths)
    ]


def by_rank(assignment, values):
    return [
        sum(values[position] for batches in assignment for position in batches[rank])
        for rank in (0, 1)
    ]


@given(
    lengths=st.lists(st.integers(2, 100), min_size=1, max_size=40),
    prompt=st.sampled_from([0, 3, 60]),
    world_size=st.integers(1, 5),
    micro_size=st.integers(1, 6),
    packed=st.booleans(),
)
def test_an_assignment_has_each_example_once_and_no_micro_batch_too_large(
    lengths, prompt, world_size, micro_size, packed
):
    examples, longest = examples_of(lengths, prompt), prompt + max(lengths)
    cost_model = CostModel(32, target=0.3, prefix_share=0.1)
    assignment = MicroBatchScheduler(world_size, micro_size, longest, cost_model, packed).assign(
        examples
    )
    batches = list(itertools.chain(*assignment))
    assert {len(micro_batch) for micro_batch in assignment} == {world_size}
    assert sorted(itertools.chain(*batches)) == list(range(len(lengths)))
    assert len(assignment) <= -(-len(lengths) // (world_size * micro_size))
    for batch in ([examples[position] for position in batch] for batch in batches if batch):
        tokens = sum(lay_out(batch)[1].lengths) if packed else len(batch) * max(map(len, batch))
        assert tokens <= micro_size * longest


def test_ranks_get_like_costs_not_like_counts():
    assignment = MicroBatchScheduler(2, 8, 100, BY_LENGTH, packed=True).assign(
        examples_of([20, 100, 30, 25, 25])
    )
    assert assignment == [[[1], [2, 3, 4, 0]]]


def test_swaps_fix_what_greedy_packing_leaves_uneven():
    lengths = [30, 30, 20, 20, 20]
    assignment = MicroBatchScheduler(2, 8, 30, BY_LENGTH, packed=True).assign(examples_of(lengths))
    assert by_rank(assignment, lengths) == [60, 60]


@given(
    sizes=st.lists(st.integers(1, 50), min_size=1, max_size=60),
    count=st.integers(1, 12),
    seed=st.integers(0, 9),
)
def test_packing_with_heaps_is_the_plain_greedy_rule(sizes, count, seed):
    times = [size + random.Random(seed + n).randrange(30) for n, size in enumerate(sizes)]
    batches = [[] for _ in range(count)]
    for position in sorted(range(len(sizes)), key=lambda position: -sizes[position]):
        fitting = [
            batch for batch in batches if sum(sizes[one] for one in [*batch, position]) <= 120
        ]
        if not fitting:
            batches = None
            break
        min(fitting, key=lambda batch: sum(times[one] for one in batch)).append(position)
    assert pack(Costs(times, sizes, 0), count, 120) == batches


@pytest.mark.parametrize(("world_size", "micro_size"), [(512, 8), (64, 2), (2, 4096)])
def test_a_large_step_is_as_even_as_a_small_one(world_size, micro_size):
    draw = random.Random(0)
    lengths = [draw.randint(20, 300) for _ in range(4096)]
    assignment = MicroBatchScheduler(world_size, micro_size, 300, BY_LENGTH, packed=True).assign(
        examples_of(lengths)
    )
    assert sorted(itertools.chain(*itertools.chain(*assignment))) == list(range(4096))
    tokens = [[sum(lengths[one] for one in batch) for batch in batches] for batches in assignment]
    assert max(map(max, tokens)) <= micro_size * 300
    assert sum(map(max, tokens)) * world_size <= 1.005 * sum(lengths)


def test_targets_are_shared_out_too():
    targets = [40, 1, 40, 1]
    scheduler = MicroBatchScheduler(2, 8, 50, CostModel(10**6, target=0.5), packed=True)
    assert by_rank(scheduler.assign(examples_of([50] * 4, targets=targets)), targets) == [41, 41]


@pytest.mark.parametrize(("prefix_share", "micro_batches"), [(0.04, 1), (0.2, 2), (1.0, 4)])
def test_a_shared_prompt_counts_once_and_then_only_for_its_keys(prefix_share, micro_batches):
    scheduler = MicroBatchScheduler(
        2, 2, 550, CostModel(576, prefix_share=prefix_share), packed=True
    )
    assert len(scheduler.assign(examples_of([50] * 16, prompt=500))) == micro_batches


def test_shared_targets_count_in_every_example():
    copies = [Example.of(range(100), untrained=0)] * 8
    scheduler = MicroBatchScheduler(2, 2, 100, CostModel(576, prefix_share=0), packed=True)
    assert len(scheduler.assign(copies)) == 2


def test_the_cost_model_follows_the_models_sizes():
    config = tiny.llama_config(vocab_size=420)
    assert CostModel.of(config, ModelShape(35, 2)) == CostModel(35, target=0.5, prefix_share=0.025)


def test_a_model_whose_layers_differ_in_their_heads_has_a_cost_model():
    config = transformers.Gemma4TextConfig(num_global_key_value_heads=1, attention_k_eq_v=True)
    assert 0 < CostModel.of(config, ModelShape(config.hidden_size, 30)).prefix_share <= 1 / 8


def batches_of(assignment, examples):
    batches = list(itertools.chain(*assignment))
    assert len({len(micro_batch) for micro_batch in assignment}) == 1
    assert sorted(itertools.chain(*batches)) == list(range(len(examples)))
    return [[examples[position] for position in batch] for batch in batches if batch]


@given(
    lengths=st.lists(st.integers(2, 300), min_size=1, max_size=60),
    world_size=st.integers(1, 5),
    micro_size=st.integers(1, 20),
)
def test_no_micro_batch_is_a_tenth_padding(lengths, world_size, micro_size):
    examples = examples_of(lengths)
    scheduler = MicroBatchScheduler(
        world_size, micro_size, 300, BY_LENGTH, packed=False, limits_padding=True
    )
    for batch in batches_of(scheduler.assign(examples), examples):
        assert len(batch) <= micro_size
        assert sum(map(len, batch)) > 0.9 * len(batch) * max(map(len, batch))


def test_examples_of_like_length_are_still_shared_among_the_ranks():
    scheduler = MicroBatchScheduler(4, 16, 50, BY_LENGTH, packed=False, limits_padding=True)
    (batches,) = scheduler.assign(examples_of([50] * 16))
    assert list(map(len, batches)) == [4] * 4


def test_a_pair_is_as_wide_as_its_longer_answer():
    pairs = [Preference(*examples_of(lengths)) for lengths in [(50, 50), (90, 10), (49, 20)]]
    scheduler = MicroBatchScheduler(1, 8, 100, BY_LENGTH, packed=False, limits_padding=True)
    assert scheduler.assign(pairs) == [[[0, 2]], [[1]]]


def conversations(shapes):
    """Return a shuffled example for every turn of each (turns, length of a turn)."""
    examples = [
        Example.of([number] * (turn * length), turn * length - length // 4)
        for number, (turns, length) in enumerate(shapes)
        for turn in range(1, turns + 1)
    ]
    return random.Random(0).sample(examples, len(examples))


def test_the_turns_of_a_conversation_go_together():
    examples = conversations([(4, 100)] * 4)
    batches = batches_of(
        MicroBatchScheduler(2, 2, 400, CostModel(576, prefix_share=0.05), True).assign(examples),
        examples,
    )
    assert [len({example.input_ids[0] for example in batch}) for batch in batches] == [1] * 4


def test_a_large_group_is_split_if_ranks_would_wait_for_it():
    examples = [Example.of([7] * 40 + [n] * 100, 40) for n in range(8, 16)] + examples_of([20])
    (batches,) = MicroBatchScheduler(2, 16, 140, BY_LENGTH, packed=True).assign(examples)
    assert sorted(map(len, batches)) == [4, 5]


@given(
    shapes=st.lists(st.tuples(st.integers(1, 6), st.integers(8, 120)), min_size=1, max_size=6),
    world_size=st.integers(1, 4),
    micro_size=st.integers(1, 6),
)
def test_a_group_never_overfills_a_micro_batch(shapes, world_size, micro_size):
    examples = conversations(shapes)
    longest = max(map(len, examples))
    assignment = MicroBatchScheduler(
        world_size, micro_size, longest, CostModel(32, 0.3, 0.1), True
    ).assign(examples)
    assert len(assignment) <= -(-len(examples) // (world_size * micro_size))
    for batch in batches_of(assignment, examples):
        row = lay_out(batch)[1]
        assert sum(row.lengths) + 0.1 * sum(row.shared_prefixes) <= micro_size * longest + 1e-6


def test_mixers_save_nothing_on_a_shared_prompt_and_count_in_full_chunks():
    examples, cost_model = (
        examples_of([10, 30, 80], prompt=60),
        CostModel(576, 0, 0.04, mixer_chunk=64),
    )
    costs = cost_model.costs(examples, longest=140)
    assert (costs.sizes, costs.shared_size, costs.links) == ([128, 128, 140], 0, ())
