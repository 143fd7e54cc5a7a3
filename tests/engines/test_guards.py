"""Overflow, non-finite gradients, buffers, and kernels that will not build."""

import contextlib
import functools
import itertools
import json
import os
import re
from functools import partial
from unittest import mock

import pytest
import torch

from dstrain import UserError
from dstrain.engines.ddp import total_norm
from tests.rig import oracle
from tests.rig.runs import (
    DDP2,
    ZERO1,
    ZERO2,
    ZERO2_OFFLOAD,
    ZERO3,
    ZERO3_OFFLOAD,
    after_step,
    assert_same,
    fp16_allowed,
    interrupt,
    metrics,
    on,
    outcome_of,
    shipped,
)

LAYOUTS = (DDP2, ZERO1, ZERO2, ZERO3, ZERO2_OFFLOAD, ZERO3_OFFLOAD)
AT_FAULT = "model.layers.1.mlp.up_proj.weight"


@contextlib.contextmanager
def with_engine(action):
    from dstrain.workflows.finetune import run

    def build_engine(*arguments, original=run.build_engine):
        engine = original(*arguments)
        action(engine)
        return engine

    with mock.patch.object(run, "build_engine", build_engine):
        yield


def poison(passes, engine):
    """Make one gradient infinite on rank 1, in the given backward passes."""
    count = itertools.count(1)
    if engine.ranks.rank == 1:
        engine.trained[AT_FAULT].register_hook(
            lambda grad: grad + torch.inf if next(count) in passes else grad
        )


def poisoned(passes):
    return partial(with_engine, partial(poison, passes))


def in_fp16(layout, **section):
    config = shipped(layout.config or "zero0") | {"fp16": {"enabled": True, **section}}
    return {"precision": "fp16", "ds_config": config}, [fp16_allowed] if layout.config else []


@on(*LAYOUTS)
def test_an_fp16_overflow_runs_the_step_again(train, job, layout):
    options, faults = in_fp16(layout, initial_scale_power=10, loss_scale_window=2)
    run = train(layout, job, [*faults, poisoned([2])], **options)
    assert train.output.count("running the step again at loss scale 512") == 1
    actual, expected = outcome_of(run.output_dir), oracle.train(**job)
    # fp16 keeps 11 bits. The factors are those of test_bf16_follows_the_oracle.
    assert actual.losses == pytest.approx(expected.losses, rel=2**-11)
    assert actual.grad_norms == pytest.approx(expected.grad_norms, rel=5 * 2**-11)
    manifest = json.loads((run.output_dir / "checkpoint-5/manifest.json").read_text())
    assert manifest["optimizers"]["optimizer"]["loss_scale"] == {"value": 2048, "clean": 0}


@on(DDP2, ZERO3)
def test_the_loss_scale_is_resumed(train, job, layout):
    options, faults = in_fp16(layout, initial_scale_power=30)

    def scales_tried(*more_faults, **where):
        run = train(layout, job, [*faults, *more_faults], **options, **where)
        return re.findall(r"again at loss scale (.*)", train.output), run.output_dir

    before, folder = scales_tried(partial(after_step, 2, interrupt))
    assert before
    assert before + scales_tried(output_dir=folder)[0] == scales_tried()[0]


@on(DDP2, ZERO2, ZERO3)
def test_an_overflow_at_the_minimum_scale_is_fatal(train, job, layout):
    options, faults = in_fp16(layout, initial_scale_power=2)
    with pytest.raises(UserError, match=f"{AT_FAULT} overflows fp16(.|\n)*--precision bf16"):
        train(layout, job, [*faults, poisoned(range(99))], **options)


@on(*LAYOUTS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_non_finite_gradient_skips_one_update(train, job, layout, precision):
    job = job | {"precision": precision, "lr_scheduler_type": "constant"}
    folder = train(layout, job, [poisoned([2])]).output_dir
    lines = metrics(folder)
    assert [line.get("skipped_updates", 0) for line in lines] == [0, 1, 1, 1, 1]
    assert [line["grad_norm"] is None for line in lines] == [False, True, False, False, False]

    class SkipsTheSecond(torch.optim.AdamW):
        calls = itertools.count(1)

        def step(self):
            return next(self.calls) == 2 or super().step()

    skipping = functools.partial(SkipsTheSecond, eps=job["adam_epsilon"])
    expected = oracle.train(**job, make_optimizer=skipping, rate_at=lambda _: 1e-3)
    actual = outcome_of(folder)
    del actual.grad_norms[1], expected.grad_norms[1]
    if precision == "fp32":
        assert_same(actual, expected)
    else:
        assert actual.losses == pytest.approx(expected.losses, rel=2**-8)


@on(DDP2, ZERO1, ZERO2, ZERO3)
def test_several_skips_in_a_row_end_the_run_and_name_the_parameter(train, job, layout):
    with pytest.raises(UserError, match=f"{AT_FAULT} was not finite for 3 steps"):
        train(layout, job, [poisoned(range(2, 99))], precision="bf16")


def test_the_norm_of_a_large_gradient_is_exact():
    assert float(total_norm([torch.full((2000, 2000), 0.1)])) == pytest.approx(200, rel=1e-7)


def check_rotary_frequencies(engine):
    rotary = engine.model.model.rotary_emb
    assert rotary.inv_freq.dtype == torch.float32
    assert torch.equal(rotary.inv_freq, type(rotary)(rotary.config).inv_freq)


@on(DDP2, ZERO2, ZERO3)
def test_bf16_leaves_buffers_in_fp32(train, job, layout):
    assert (
        train(layout, job, [partial(with_engine, check_rotary_frequencies)], precision="bf16").step
        == 5
    )


def check_is_sharded(model):
    weight = model.get_input_embeddings().weight
    assert (weight.numel(), weight.ds_tensor.numel()) == (0, (101 * 35 + 1) // 2)
    return model


def watching_the_load():
    from dstrain.models import loading

    def draw(model, *arguments, original=loading.draw_weights):
        original(check_is_sharded(model), *arguments)

    return mock.patch.object(loading, "draw_weights", draw)


@on(ZERO3)
def test_zero3_loads_the_model_already_sharded(train, job, layout):
    assert train(layout, job, [watching_the_load]).step == 5


@pytest.mark.deepspeed
def test_torch_autocast_in_the_config_trains_in_bf16(train, job):
    config = shipped("zero2") | {"torch_autocast": {"enabled": True, "dtype": "auto"}}
    actual = outcome_of(train(ZERO2, job, ds_config=config, precision=None).output_dir)
    expected = oracle.train(**job)
    assert actual.losses == pytest.approx(expected.losses, rel=2**-8)
    assert actual.losses != pytest.approx(expected.losses, abs=1e-5)


@contextlib.contextmanager
def building_in(folder, variables=(), tools=None):
    from dstrain.engines.zero import compiling

    with (
        mock.patch.dict(os.environ, {"TORCH_EXTENSIONS_DIR": str(folder), **dict(variables)}),
        mock.patch.object(compiling, "LOCK_TIMEOUT_SECONDS", 0.5),
        mock.patch.object(compiling.shutil, "which", tools or compiling.shutil.which),
    ):
        yield


def nothing_found(_name):
    return None


@on(ZERO2_OFFLOAD)
@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ({"variables": {"CXX": "/bin/false"}}, "compiler /bin/false does not run"),
        ({"tools": nothing_found}, "ninja is missing"),
        ({}, "cpu_adam/lock is held"),
    ],
    ids=["no compiler", "no ninja", "stale lock"],
)
def test_a_kernel_that_cannot_be_built_falls_back_to_torch(
    train, job, tmp_path, layout, setting, cause
):
    (tmp_path / "cpu_adam").mkdir()
    (tmp_path / "cpu_adam/lock").touch()
    run = train(layout, job, [partial(building_in, tmp_path, **setting)])
    assert train.output.count(cause) == 1
    assert "AdamW (torch, fused)" in train.output
    assert_same(outcome_of(run.output_dir), oracle.train(**job))


@pytest.mark.deepspeed
def test_nvcc_must_have_torchs_major_version():
    from dstrain.engines.zero.compiling import cuda_mismatch

    banner = "Cuda compilation tools, release 12.4, V12.4.131"
    assert cuda_mismatch(banner, "12.8") is None
    assert "nvcc is from CUDA 12.4, and torch needs CUDA 13.0" in cuda_mismatch(banner, "13.0")
    assert "nvcc is missing" in cuda_mismatch(None, "13.0")
