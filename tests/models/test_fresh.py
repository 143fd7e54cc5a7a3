"""Training from a config alone."""

import pytest
import torch
import transformers

from dstrain import UserError
from tests.rig import oracle, tiny
from tests.rig.runs import DDP1, DDP2, ZERO2, ZERO3, assert_same, on, outcome_of, stop_after


@pytest.fixture
def job(sgd_job, model, tmp_path):
    tiny.llama_config().to_json_file(tmp_path / "tiny.json")
    source = {"model_name_or_path": tmp_path / "tiny.json", "tokenizer_name_or_path": model}
    return sgd_job | source | {"from_scratch": True}


def start_of(train, layout, job):
    return train(layout, job, learning_rate=0, max_steps=1).output_dir


@on(DDP2, ZERO2, ZERO3)
def test_every_layout_starts_from_the_same_weights_and_resumes(train, job, tmp_path, layout):
    start = start_of(train, DDP1, job)
    expected = oracle.train(**job | {"model_name_or_path": start}, make_optimizer=torch.optim.SGD)
    train(layout, job, stop_after(2), output_dir=tmp_path / "out")
    assert_same(outcome_of(train(DDP1, job, output_dir=tmp_path / "out").output_dir), expected)


@on(DDP1, ZERO3)
def test_the_weights_follow_the_familys_own_rules(train, job, layout):
    config = transformers.GPT2Config(vocab_size=101, n_embd=64, n_layer=8, n_head=2)
    config.to_json_file(job["model_name_or_path"])
    drawn = outcome_of(start_of(train, layout, job)).weights
    own = transformers.GPT2LMHeadModel(config).state_dict()
    for name, weight in own.items():  # the projections of each block are four times narrower
        assert drawn[name].std().item() == pytest.approx(weight.std().item(), rel=0.1), name
        assert drawn[name].mean().item() == pytest.approx(weight.mean().item(), abs=0.002), name
    first, second = (drawn[f"transformer.h.{layer}.mlp.c_fc.weight"] for layer in (0, 1))
    assert not torch.equal(first, second)


def test_a_config_alone_needs_the_option_and_a_tokenizer(train, job):
    with pytest.raises(UserError, match="pass --from_scratch"):
        train(DDP1, job, from_scratch=False)
    with pytest.raises(UserError, match="--tokenizer_name_or_path"):
        train(DDP1, job, tokenizer_name_or_path=None)
