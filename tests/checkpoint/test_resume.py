"""Save on one layout and go on with another."""

import json
import shutil
from functools import partial

import pytest
import torch

from tests.rig import oracle, tiny
from tests.rig.runs import (
    DDP1,
    DDP2,
    DDP3,
    ZERO1,
    ZERO2,
    ZERO2_OFFLOAD,
    ZERO3,
    ZERO3_NVME,
    ZERO3_OFFLOAD,
    ZERO3_ON_3,
    Layout,
    after_step,
    assert_same,
    fp16_allowed,
    interrupt,
    metrics,
    on,
    outcome_of,
)

LAYOUTS = (DDP1, DDP2, DDP3, ZERO1, ZERO2, ZERO3, ZERO2_OFFLOAD, ZERO3_OFFLOAD, ZERO3_ON_3)


def stop_at(step):
    return [partial(after_step, step, interrupt)]


def relay(train, options, *legs, faults=()):
    """Each leg is a layout and the step at which it is interrupted; the last is only a layout."""
    where = {}
    for layout, step in legs[:-1]:
        run = train(layout, options | where, [*stop_at(step), *faults])
        assert (run.step, run.interruption) == (step, "the test")
        where = {"output_dir": run.output_dir}
    run = train(legs[-1], options | where, faults)
    assert "Resuming" in train.output
    return run.output_dir


@pytest.fixture(scope="module")
def expected(job):
    return oracle.train(**job)


@pytest.fixture(scope="module")
def half_done(tmp_path_factory):
    """Each layout's run, interrupted after two steps; made once and copied for every resume."""
    return tmp_path_factory.mktemp("half_done")


@on(*LAYOUTS, name="after")
@on(*LAYOUTS, name="before")
def test_any_layout_resumes_any_other(train, job, expected, half_done, tmp_path, before, after):
    saved = half_done / str(before)
    if not saved.exists():
        train(before, job, stop_at(2), output_dir=saved)
    run = train(after, job, output_dir=shutil.copytree(saved, tmp_path / "run"))
    assert "at step 2" in train.output
    assert_same(outcome_of(run.output_dir), expected)


@pytest.mark.deepspeed
@pytest.mark.libaio
@pytest.mark.slow
@pytest.mark.parametrize(
    "layout",
    [
        ZERO3_NVME,
        Layout(
            2,
            "zero3_nvme",
            {"offload_param": {"device": "nvme", "max_in_cpu": 0, "buffer_size": 4e6}},
        ),
    ],
    ids=["optimizer", "parameters too"],
)
def test_resume_through_nvme(train, job, tmp_path, layout):
    # DeepSpeed keeps anything under 1 MB in memory, so this model has larger matrices.
    wide = tiny.llama_config(intermediate_size=16001, num_hidden_layers=1, initializer_range=0.02)
    job = job | {"model_name_or_path": tiny.save_model(tmp_path / "wide", wide)}
    layout = Layout(2, layout.config, layout.zero | {"sub_group_size": 400_000})
    folder = relay(train, job, (layout, 1), (DDP1, 2), (layout, 4), layout)
    assert any(file.stat().st_size > 2**20 for file in folder.rglob("*.swp"))
    assert_same(outcome_of(folder), oracle.train(**job))


@pytest.mark.deepspeed
def test_round_robin_partitions_are_named_rightly(train, job, expected):
    shuffled = Layout(2, "zero2", {"round_robin_gradients": True})
    assert_same(outcome_of(relay(train, job, (shuffled, 1), (DDP1, 3), shuffled)), expected)


@pytest.mark.deepspeed
@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("SGD", {"momentum": 0.9}),
        ("NAdam", {}),
        ("ASGD", {}),
        ("Adagrad", {}),
        ("RMSprop", {"centered": True}),
    ],
)
@pytest.mark.slow
def test_other_optimizers_resume_across_layouts(train, job, name, arguments):
    options = job | {"optim": name, "optim_args": arguments, "adam_epsilon": None}
    if name in ("Adagrad", "RMSprop", "NAdam"):
        options["adam_epsilon"], arguments = 1e-4, arguments | {"eps": 1e-4}
    folder = relay(train, options, (ZERO3, 1), (DDP1, 2), (ZERO2, 3), ZERO3_ON_3)
    reference = partial(getattr(torch.optim, name), **arguments)
    assert_same(outcome_of(folder), oracle.train(**job, make_optimizer=reference))


@pytest.mark.parametrize("name", ["adafactor", "lamb", "muon", "lbfgs"])
def test_state_that_is_not_shaped_like_its_parameter(train, job, name):
    options = job | {"optim": name, "weight_decay": 0, "adam_epsilon": None}
    if name == "lbfgs":
        options |= {"optim_args": "max_iter=3", "learning_rate": 0.1}
    unbroken = train(DDP2, options).output_dir
    assert_same(
        outcome_of(relay(train, options, (DDP2, 2), DDP2)), outcome_of(unbroken), tolerance=0
    )


@on(DDP2, ZERO1, ZERO2, ZERO3, ZERO3_OFFLOAD)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_same_layout_resumes_bit_exactly(train, job, tmp_path, layout, precision):
    """With dropout and shuffling, resumed at an epoch's end and again in the middle of one."""
    options = job | {
        "model_name_or_path": tiny.save_model(
            tmp_path / "m", tiny.llama_config(attention_dropout=0.3)
        ),
        "precision": precision,
        "shuffle": True,
        "max_steps": 9,
        "per_device_train_batch_size": 2,
    }
    unbroken = train(layout, options).output_dir
    resumed = relay(train, options, (layout, 3), (layout, 7), layout)
    assert_same(outcome_of(resumed), outcome_of(unbroken), tolerance=0)
    # The export is rounded to bf16; the manifests' checksums cover the masters and moments too.
    files = [
        json.loads((run / "checkpoint-9/manifest.json").read_text())["files"]
        for run in (unbroken, resumed)
    ]
    assert files[0] == files[1]


@pytest.mark.deepspeed
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_resumes_across_layouts(train, job, precision):
    options = job | {"precision": precision}
    folder = relay(
        train,
        options,
        (ZERO1, 1),
        (DDP1, 2),
        (ZERO3, 3),
        (ZERO2_OFFLOAD, 4),
        ZERO2,
        faults=[fp16_allowed],
    )
    unbroken = outcome_of(train(ZERO3, options, [fp16_allowed]).output_dir)
    # The tolerances of test_bf16_follows_the_oracle. A lost moment or weight would far exceed them.
    assert outcome_of(folder).losses == pytest.approx(unbroken.losses, rel=2**-8)
    assert outcome_of(folder).grad_norms == pytest.approx(unbroken.grad_norms, rel=5 * 2**-8)


def test_an_implied_global_batch_is_kept(train, job):
    implied = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 5}
    folder = relay(train, job | implied | {"global_batch_size": None}, (DDP2, 2), DDP3)
    assert "10 examples a step" in train.output
    assert_same(outcome_of(folder), oracle.train(**job))


def test_three_literal_batch_numbers_resume_on_another_world_size(train, job, expected):
    literals = {
        "train_batch_size": 10,
        "train_micro_batch_size_per_gpu": 5,
        "gradient_accumulation_steps": 1,
    }
    assert_same(outcome_of(relay(train, job | {"ds_config": literals}, (DDP2, 2), DDP1)), expected)


@on(DDP1, ZERO3)
def test_the_schedule_goes_on_where_it_was(train, job, layout):
    options = job | {"lr_scheduler_type": "cosine", "warmup_steps": 4, "max_steps": 10}
    folders = (
        train(layout, options).output_dir,
        relay(train, options, (layout, 3), (layout, 6), layout),
    )
    unbroken, resumed = ([line["learning_rate"] for line in metrics(folder)] for folder in folders)
    assert resumed == unbroken
    assert unbroken[:5] == pytest.approx([0, 2.5e-4, 5e-4, 7.5e-4, 1e-3])


def test_a_logged_mean_spans_a_resume(train, job, expected):
    (first, last) = metrics(relay(train, job | {"logging_steps": 3}, (DDP2, 2), DDP1))
    assert (first["step"], last["step"]) == (3, 5)
    assert first["loss"] == pytest.approx(sum(expected.losses[:3]) / 3, abs=1e-5)


@on(DDP2, ZERO2, ZERO3)
def test_frozen_weights_are_stored_once_and_exported(train, job, layout):
    options = job | {"freeze": "*embed_tokens,*.layers.0.mlp", "save_steps": 1}
    folder = relay(train, options, (layout, 2), DDP1)

    def is_frozen(name):
        return "embed_tokens" in name or "layers.0.mlp" in name

    assert_same(outcome_of(folder), oracle.train(**job, frozen=is_frozen))
    copies = [sorted(folder.glob(f"checkpoint-{step}/frozen-*")) for step in (4, 5)]
    assert len(copies[0]) == 2
    assert all(one.samefile(other) for one, other in zip(*copies, strict=True))
