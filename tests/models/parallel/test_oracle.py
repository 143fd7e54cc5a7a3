"""Sequence, tensor and expert parallelism learn what one plain process learns."""

import pytest
import transformers

import dstrain
from dstrain.models.parallel.splitting import EXPERT_FAMILIES
from tests.models.families import plain
from tests.models.test_packed_families import dpo, full, job_for, lora
from tests.rig import adapters, families, oracle, quantised, tiny
from tests.rig.runs import (
    DDP1,
    DDP2,
    DDP3,
    ZERO1,
    ZERO2,
    ZERO2_OFFLOAD,
    ZERO3,
    ZERO3_OFFLOAD,
    assert_same,
    metrics,
    on,
    outcome_of,
    stop_after,
)

slow = pytest.mark.slow
SEQUENCE, SEQUENCE_ZERO3 = DDP2.split(sequence=2), ZERO3.split(sequence=2)
TENSOR, EXPERT = ZERO1.split(tensor=2), ZERO2.split(expert=2)
AXES = ("sequence", "tensor", "expert")


@pytest.fixture(scope="module")
def moe_job(job, tmp_path_factory):
    """Every axis can split this model. The optimizer is AdamW, whose states are split too."""
    folder = families.save("qwen3_moe", tmp_path_factory.mktemp("moe"))
    return job | {"model_name_or_path": folder}


@pytest.fixture(scope="module")
def moe_outcome(moe_job):
    return oracle.train(**moe_job, loss_of=plain.own_loss)


def follows_the_oracle(train, layout, job, expected):
    run = train(layout, job, eval_dataset=job["dataset"], eval_steps=2, eval_on_start=True)
    assert "Forward    packed, chunked loss" in train.output
    assert all(f"{axis} parallel x {n}" in train.output for axis, n in layout.degrees.items())
    assert_same(outcome_of(run.output_dir), expected)
    at_end = oracle.eval_loss(run.output_dir, job["dataset"])
    assert run.metrics["eval_loss"] == pytest.approx(at_end, abs=1e-5)
    return run


@on(SEQUENCE, TENSOR, EXPERT)
def test_an_axis_follows_the_oracle(train, moe_job, moe_outcome, layout):
    follows_the_oracle(train, layout, moe_job, moe_outcome)


@slow
@on(ZERO1, ZERO2, ZERO3, ZERO2_OFFLOAD, ZERO3_OFFLOAD)
@pytest.mark.parametrize("axis", AXES)
def test_an_axis_on_every_stage(train, moe_job, moe_outcome, layout, axis):
    follows_the_oracle(train, layout.split(**{axis: 2}), moe_job, moe_outcome)


@slow
@on(
    DDP2.split(4, sequence=2),
    *(stage.split(4, **{axis: 2}) for stage in (ZERO2, ZERO3) for axis in AXES),
    ZERO2.split(4, sequence=2, tensor=2),
    ZERO3.split(4, sequence=2, expert=2),
    DDP2.split(4, sequence=4),
)
def test_four_ranks_combine_axes(train, moe_job, moe_outcome, layout):
    run = follows_the_oracle(train, layout, moe_job, moe_outcome)
    alone = train(DDP1, moe_job)
    tokens = [metrics(one.output_dir)[-1]["num_tokens"] for one in (run, alone)]
    assert tokens[0] == tokens[1]


@pytest.mark.deepspeed
def test_a_run_resumes_through_every_axis(train, moe_job, moe_outcome, tmp_path):
    job = moe_job | {"output_dir": tmp_path / "run"}
    for step, layout in enumerate((SEQUENCE_ZERO3, TENSOR, ZERO3.split(expert=2), DDP1), start=1):
        assert train(layout, job, stop_after(step)).interruption
    assert_same(outcome_of(train(EXPERT, job).output_dir), moe_outcome)


@on(SEQUENCE_ZERO3, DDP3.split(sequence=3))
def test_ranks_need_not_divide_the_heads(train, job, layout):
    """The model has five heads, which share one key-value head."""
    assert_same(outcome_of(train(layout, job).output_dir), oracle.train(**job))


@slow
@on(DDP3.split(sequence=3), ZERO1.split(tensor=2))
@pytest.mark.parametrize(("heads", "kv_heads"), [(2, 2), (6, 2), (9, 3)])
def test_uneven_groups_of_heads(train, job, tmp_path, layout, heads, kv_heads):
    config = tiny.llama_config(
        num_attention_heads=heads, num_key_value_heads=kv_heads, hidden_size=36
    )
    job = job | {"model_name_or_path": tiny.save_model(tmp_path / "model", config)}
    assert_same(outcome_of(train(layout, job).output_dir), oracle.train(**job))


@on(SEQUENCE_ZERO3)
@pytest.mark.parametrize(
    ("run", "family"),
    [
        (dpo, "llama"),
        (lora, "gemma3_text"),
        *(pytest.param(full, one, marks=slow) for one in ("gpt_oss", "deepseek_v3", "gpt2")),
        pytest.param(full, "gemma4_text-shared_keys", marks=slow),
        pytest.param(full, "llama4_text", marks=slow),
    ],
)
def test_a_sequence_is_split_in_every_task(train, tmp_path, layout, run, family):
    """These have shared prefixes, activation checkpointing, sliding windows and sinks."""
    run(train, tmp_path, family, layout)


@slow
@on(SEQUENCE_ZERO3)
@pytest.mark.bitsandbytes
def test_qlora_on_a_split_sequence(train, sgd_job, model, tmp_path, layout):
    job = sgd_job | adapters.LORA | quantised.NF4
    base = quantised.save_dequantised(model, tmp_path / "plain", quantised.NF4)
    actual = adapters.adapter_outcome(train(layout, job).output_dir)
    assert_same(actual, adapters.expected(train, job, base))


@slow
@on(SEQUENCE_ZERO3, TENSOR)
def test_a_classifier_is_split(train, sgd_job, tmp_path, layout):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.labelled(23))
    job = sgd_job | {"dataset": rows, "model_name_or_path": families.save("llama", tmp_path / "m")}
    auto = transformers.AutoModelForSequenceClassification
    assert_same(*(outcome_of(train(one, job).output_dir, auto) for one in (layout, DDP1)))


@slow
@on(EXPERT, ZERO3.split(expert=2))
@pytest.mark.parametrize("family", EXPERT_FAMILIES)
def test_the_experts_of_a_family_are_split(train, tmp_path, layout, family):
    full(train, tmp_path, family, layout)


@slow
@on(TENSOR)
@pytest.mark.parametrize("family", ["llama", "qwen2", "qwen3", "gemma3_text", "mixtral", "granite"])
def test_the_layers_of_a_family_are_split(train, tmp_path, layout, family):
    full(train, tmp_path, family, layout)


@slow
@on(TENSOR, EXPERT)
def test_dpo_on_split_weights(train, tmp_path, layout):
    dpo(train, tmp_path, "qwen3_moe", layout)


@slow
@on(ZERO3.split(expert=2))
def test_lora_beside_split_experts(train, tmp_path, layout):
    job = job_for("qwen3_moe", tiny.pairs(9), tmp_path) | adapters.LORA
    job |= {"lora_target_modules": "q_proj,v_proj"}
    assert_same(*(adapters.adapter_outcome(train(one, job).output_dir) for one in (layout, DDP1)))


@slow
@on(SEQUENCE, TENSOR, EXPERT)
def test_the_other_commands_work(train, pools, evaluate, moe_job, tmp_path, layout):
    options = moe_job | layout.options
    result, _ = pools[2].call(dstrain.check, **options)
    assert result.passed, result.failures
    profile, _ = pools[2].call(dstrain.profile, **options, trace=tmp_path / "trace.json")
    assert len(profile.ranks) == 2 and 0 < profile.utilisation < 1
    samples = {"eval_dataset": moe_job["dataset"], "eval_samples": 3, "max_new_tokens": 4}
    run = train(layout, moe_job | samples, ema_decay=0.5, max_steps=2)
    scores = evaluate(DDP2, model_name_or_path=run.output_dir, precision="fp32")
    assert scores["eval_loss"] == pytest.approx(run.metrics["eval_loss"], abs=1e-5)


@slow
@on(TENSOR, ZERO3.split(tensor=2), EXPERT, ZERO3.split(expert=2))
def test_frozen_weights_are_split_and_saved_whole(train, moe_job, tmp_path, layout):
    job = moe_job | {"freeze": "model.layers.0", "output_dir": tmp_path / "run"}
    train(layout, job, stop_after(1))
    train(DDP1, job, stop_after(2))
    frozen = {"frozen": lambda name: name.startswith("model.layers.0.")}
    expected = oracle.train(**job, **frozen, loss_of=plain.own_loss)
    assert_same(outcome_of(train(layout, job).output_dir), expected)
