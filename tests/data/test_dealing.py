"""Which rank and micro-batch each example of a step goes to."""

import itertools

import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st

from dstrain.data.dealing import Dealer
from dstrain.data.examples import Example
from dstrain.data.prices import Prices
from dstrain.models.paths import lay_out
from dstrain.planning.facts import ModelShape
from tests.rig import tiny

BY_LENGTH = Prices(hidden_size=10**6)


def examples_of(lengths, prompt=0, targets=None):
    """They share a prompt and nothing more. `lengths` are of what follows it."""
    return [
        Example.of([0] * prompt + [number] * length, prompt + length - trained)
        for number, length, trained in zip(itertools.count(1), lengths, targets or lengths)
    ]


def by_rank(deal, figures):
    return [sum(figures[position] for hands in deal for position in hands[rank]) for rank in (0, 1)]


@given(
    lengths=st.lists(st.integers(2, 100), min_size=1, max_size=40),
    prompt=st.sampled_from([0, 3, 60]),
    world_size=st.integers(1, 5),
    micro_size=st.integers(1, 6),
    packed=st.booleans(),
)
def test_a_deal_has_each_example_once_and_no_hand_too_large(
    lengths, prompt, world_size, micro_size, packed
):
    examples, longest = examples_of(lengths, prompt), prompt + max(lengths)
    prices = Prices(32, target=0.3, borrowed=0.1)
    deal = Dealer(world_size, micro_size, longest, prices, packed).deal(examples)
    hands = list(itertools.chain(*deal))
    assert {len(micro_batch) for micro_batch in deal} == {world_size}
    assert sorted(itertools.chain(*hands)) == list(range(len(lengths)))
    assert len(deal) <= -(-len(lengths) // (world_size * micro_size))
    for hand in ([examples[position] for position in hand] for hand in hands if hand):
        tokens = sum(lay_out(hand)[1].lengths) if packed else len(hand) * max(map(len, hand))
        assert tokens <= micro_size * longest


def test_ranks_get_like_costs_not_like_counts():
    deal = Dealer(2, 8, 100, BY_LENGTH, packed=True).deal(examples_of([20, 100, 30, 25, 25]))
    assert deal == [[[1], [2, 3, 4, 0]]]


def test_swaps_mend_what_dealing_in_order_leaves_uneven():
    lengths = [30, 30, 20, 20, 20]
    deal = Dealer(2, 8, 30, BY_LENGTH, packed=True).deal(examples_of(lengths))
    assert by_rank(deal, lengths) == [60, 60]


def test_targets_are_shared_out_too():
    targets = [40, 1, 40, 1]
    dealer = Dealer(2, 8, 50, Prices(10**6, target=0.5), packed=True)
    assert by_rank(dealer.deal(examples_of([50] * 4, targets=targets)), targets) == [41, 41]


@pytest.mark.parametrize(("borrowed", "micro_batches"), [(0.04, 1), (0.2, 2), (1.0, 4)])
def test_a_shared_prompt_takes_room_once_and_then_for_its_keys(borrowed, micro_batches):
    dealer = Dealer(2, 2, 550, Prices(576, borrowed=borrowed), packed=True)
    assert len(dealer.deal(examples_of([50] * 16, prompt=500))) == micro_batches


def test_shared_targets_take_room_in_every_example():
    copies = [Example.of(range(100), untrained=0)] * 8
    assert len(Dealer(2, 2, 100, Prices(576, borrowed=0), packed=True).deal(copies)) == 2


def test_prices_follow_the_models_sizes():
    config = tiny.llama_config(vocab_size=420)
    assert Prices.of(config, ModelShape(35, 2)) == Prices(35, target=0.5, borrowed=0.025)


def test_a_model_whose_layers_differ_in_their_heads_has_prices():
    config = transformers.Gemma4TextConfig(num_global_key_value_heads=1, attention_k_eq_v=True)
    assert 0 < Prices.of(config, ModelShape(config.hidden_size, 30)).borrowed <= 1 / 8
