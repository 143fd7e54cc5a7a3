"""NEFTune and label smoothing."""

import math
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import dstrain
from dstrain import UserError
from dstrain.data.examples import Example
from dstrain.models.neftune import Noise, Noised, noise_arrays
from tests.rig import oracle, tiny
from tests.rig.runs import DDP1, DDP2, ZERO2, ZERO3, assert_same, on, outcome_of, stop_after

BOTH = {"neftune_noise_alpha": 5, "label_smoothing_factor": 0.1}


def noise_of(tokens, step, hidden_size=35, alpha=5):
    ids = np.array(tokens, np.int32)
    example = Noised(ids, ids, alpha, (42, step, zlib.crc32(ids.tobytes())))
    arrays = noise_arrays([example], [slice(None)], (1, len(ids)))
    return Noise.taken_from(arrays, torch.device("cpu")).values(hidden_size)[0]


def test_the_noise_is_uniform_at_the_papers_scale_and_new_at_each_step():
    first, second = (
        noise_of(range(400), step, 500) / (5 / math.sqrt(400 * 500)) for step in (1, 2)
    )
    counts = first.histc(10, -1, 1)
    assert counts.sum() == first.numel() and (counts / counts.mean() - 1).abs().max() < 0.03
    for one, other in ((first, second), (first[1:], first[:-1]), (first[:, 1:], first[:, :-1])):
        assert torch.corrcoef(torch.stack([one.flatten(), other.flatten()]))[0, 1].abs() < 0.01
    assert not noise_arrays([Example.of([1, 2], 0)], [slice(None)], (1, 2))


@pytest.fixture(scope="module")
def noisy(job, tmp_path_factory):
    """Rows with a common prompt, whose states the noise keeps from being shared."""
    rows = [row | {"prompt": f"w1 w2 w3 w4 w5 w6 {row['prompt']}"} for row in tiny.pairs(23)]
    job = job | {"dataset": tiny.write_rows(tmp_path_factory.mktemp("noisy") / "r.jsonl", rows)}
    steps = iter(range(1, 99))

    def loss_of(network, examples):
        step, total = next(steps), 0
        for tokens, start in examples:
            embeddings = network.get_input_embeddings()(tokens) + noise_of(tokens, step)
            logits = network(inputs_embeds=embeddings[None]).logits[0, start - 1 : -1]
            total += F.cross_entropy(logits, tokens[start:], reduction="sum", label_smoothing=0.1)
        return total / sum(len(tokens) - start for tokens, start in examples)

    return job | BOTH, oracle.train(**job, loss_of=loss_of)


@on(DDP1, ZERO3, DDP2.split(sequence=2))
def test_every_layout_matches_the_oracle_and_evaluates_without_them(train, noisy, layout):
    options, expected = noisy
    result = train(layout, options, eval_dataset=options["dataset"])
    assert_same(outcome_of(result.output_dir), expected)
    plain = oracle.eval_loss(result.output_dir, options["dataset"])
    assert result.metrics["eval_loss"] == pytest.approx(plain, abs=1e-5)


@on(ZERO2)
def test_a_resume_on_another_layout_adds_the_same_noise(train, noisy, layout, tmp_path):
    options, expected = noisy
    train(layout, options, stop_after(2), output_dir=tmp_path / "out")
    train(DDP1, options, output_dir=tmp_path / "out", packing=False)
    assert_same(outcome_of(tmp_path / "out"), expected)


def test_check_knows_of_them(pools, noisy, tmp_path):
    (result,) = pools[1].call(dstrain.check, **noisy[0], output_dir=tmp_path)
    assert result.passed, result.failures


def test_another_task_refuses_them(train, job, tmp_path):
    pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.preferences(4))
    with pytest.raises(UserError, match="--neftune_noise_alpha is for causal_lm"):
        train(DDP1, job | BOTH, dataset=pairs)
