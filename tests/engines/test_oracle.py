"""The promise: every layout makes the updates of one plain PyTorch process."""

import pytest
import torch
import transformers

from tests.rig import modules, oracle, tiny
from tests.rig.runs import (
    DDP1,
    DDP2,
    ZERO1,
    ZERO2,
    ZERO2_OFFLOAD,
    ZERO3,
    ZERO3_NVME,
    ZERO3_OFFLOAD,
    Layout,
    assert_same,
    metrics,
    on,
    outcome_of,
)

EVERY_ENGINE = (DDP1, DDP2, ZERO1, ZERO2, ZERO3)
OFFLOADED = (ZERO2_OFFLOAD, ZERO3_OFFLOAD)


@pytest.fixture(scope="module")
def expected(job):
    return oracle.train(**job)


@pytest.fixture
def skewed_job(job, tmp_path):
    rows = [{"prompt": "w1", "completion": " w2" * (count - 1)} for count in (2, 30, 5, 60)]
    return job | {"dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows), "global_batch_size": 4}


def assert_rounding_is_small(in_fp32, in_fp64):
    in_fp64.weights = {name: weight.float() for name, weight in in_fp64.weights.items()}
    torch.testing.assert_close(in_fp32.weights, in_fp64.weights, atol=1e-6, rtol=0)


@pytest.mark.parametrize("name", ["job", "skewed_job"])
def test_the_oracles_own_rounding_is_far_below_the_tolerance(request, name):
    job = request.getfixturevalue(name)
    exact = transformers.AutoModelForCausalLM.from_pretrained(job["model_name_or_path"]).double()
    assert_rounding_is_small(oracle.train(**job), oracle.train(**job, network=exact))


def test_so_is_that_of_the_plain_loop_for_a_users_module():
    batches = list(zip(modules.X.double().split(10), modules.Y.split(10), strict=True))
    exact = modules.plain(modules.network().double(), batches=batches)
    assert_rounding_is_small(modules.plain(), exact)


@on(*EVERY_ENGINE)
@pytest.mark.parametrize("micro_batch", [1, 2, 5])
@pytest.mark.parametrize("packing", [True, False], ids=["packed", "padded"])
def test_fp32_matches_the_oracle(train, job, expected, layout, micro_batch, packing):
    run = train(layout, job, per_device_train_batch_size=micro_batch, packing=packing)
    assert ("packed, chunked loss" if packing else "padded, chunked loss") in train.output
    assert ("ZeRO" in train.output) == bool(layout.config)
    assert_same(outcome_of(run.output_dir), expected)


@on(Layout(2, "zero0"), Layout(1, "zero3"), *OFFLOADED, ZERO3_NVME)
def test_the_other_shipped_configs_match_the_oracle(train, job, expected, layout):
    run = train(layout, job, per_device_train_batch_size=2)
    assert_same(outcome_of(run.output_dir), expected)


@on(DDP2, ZERO2, ZERO3)
def test_gradient_checkpointing_changes_nothing(train, job, expected, layout):
    run = train(layout, job, gradient_checkpointing=True, per_device_train_batch_size=2)
    assert_same(outcome_of(run.output_dir), expected)


@on(*EVERY_ENGINE[1:], *OFFLOADED)
@pytest.mark.parametrize("micro_batch", [2, 5])
def test_bf16_follows_the_oracle(train, job, expected, layout, micro_batch):
    """bf16 keeps 8 bits, so a number is off by up to 2^-8 = 0.4% of itself.

    The loss is a mean of many such errors, and gets that much. The gradient has been through
    several roundings in a row, and gets five times it. A lost micro-batch or a wrong factor is
    off by tens of percent. Adam moves each weight by about lr whatever its gradient, so single
    weights may go opposite ways; the directions of the full updates are compared instead.
    """
    options = {"precision": "bf16", "per_device_train_batch_size": micro_batch, "packing": False}
    actual = outcome_of(train(layout, job | options | {"packing": micro_batch == 5}).output_dir)
    assert actual.losses == pytest.approx(expected.losses, rel=2**-8)
    assert actual.grad_norms == pytest.approx(expected.grad_norms, rel=5 * 2**-8)
    start = oracle.train(**job | {"max_steps": 0}).weights
    matrices = [name for name in start if start[name].ndim == 2]
    updates = [
        torch.cat([(outcome.weights[name] - start[name]).flatten() for name in matrices])
        for outcome in (actual, expected)
    ]
    assert torch.cosine_similarity(*updates, dim=0) > 0.98


@on(DDP1, DDP2, ZERO2)
@pytest.mark.parametrize("accumulation", [1, 2, 4])
def test_a_step_is_no_mean_of_means(train, skewed_job, layout, accumulation):
    run = train(layout, skewed_job, gradient_accumulation_steps=accumulation, packing=False)
    assert_same(outcome_of(run.output_dir), oracle.train(**skewed_job))


@on(ZERO1, ZERO2, ZERO3, *OFFLOADED)
def test_every_micro_batch_reaches_the_update(train, job, tmp_path, layout):
    rows = [{"prompt": f"w{n} w{n + 6}", "completion": f" w{n + 12}"} for n in range(6)]
    job = job | {
        "model_name_or_path": tiny.save_model(
            tmp_path / "m", tiny.llama_config(tie_word_embeddings=False)
        ),
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows),
        "global_batch_size": 6,
        "weight_decay": 0.0,
        "max_steps": 1,
    }
    actual = outcome_of(train(layout, job, per_device_train_batch_size=1).output_dir)
    name = "model.embed_tokens.weight"
    moved = (actual.weights[name] != oracle.train(**job | {"max_steps": 0}).weights[name]).any(
        dim=1
    )
    assert moved.nonzero().flatten().tolist() == [len(tiny.SPECIAL) + n for n in range(18)]
    assert_same(actual, oracle.train(**job))


@on(DDP2, ZERO1, ZERO2, ZERO3)
def test_a_rank_with_no_example_runs_a_dummy_batch(train, job, layout):
    job = job | {"global_batch_size": 1}
    assert_same(outcome_of(train(layout, job).output_dir), oracle.train(**job))


@on(DDP1, DDP2, ZERO3)
def test_evaluation_counts_each_row_once_and_leaves_training_alone(
    train, job, expected, tmp_path, layout
):
    rows = tiny.write_rows(tmp_path / "test.jsonl", tiny.pairs(3, seed=1))
    evaluation = {"eval_steps": 2, "eval_on_start": True, "per_device_eval_batch_size": 1}
    run = train(layout, job | evaluation, eval_dataset=rows, packing=False)
    losses = {line["step"]: line["eval_loss"] for line in metrics(run.output_dir, "eval_loss")}
    assert list(losses) == [0, 2, 4, 5]
    assert losses[0] == pytest.approx(oracle.eval_loss(job["model_name_or_path"], rows), abs=1e-5)
    assert losses[5] == pytest.approx(oracle.eval_loss(run.output_dir, rows), abs=1e-5)
    assert_same(outcome_of(run.output_dir), expected)


@pytest.mark.deepspeed
@pytest.mark.parametrize("gather", [True, False, "auto"])
def test_the_export_is_unsharded_whatever_the_gather_flag(train, job, expected, gather):
    layout = Layout(2, "zero3", {"stage3_gather_16bit_weights_on_model_save": gather})
    assert_same(outcome_of(train(layout, job).output_dir), expected)


@on(DDP2, ZERO2, ZERO3, ZERO3_OFFLOAD)
@pytest.mark.parametrize("clipping", [(0, None), (0.2, None), (0, 0.005), (0.5, 0.005)], ids=str)
def test_clipping_by_norm_and_by_value(train, job, layout, clipping):
    # Adam would hide a wrong factor, unless epsilon outweighs the gradient.
    job = job | {"max_grad_norm": clipping[0], "max_grad_value": clipping[1], "learning_rate": 0.5}
    job["adam_epsilon"] = 1.0
    assert_same(outcome_of(train(layout, job).output_dir), oracle.train(**job))
