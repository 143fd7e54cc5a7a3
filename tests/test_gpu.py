"""What only a GPU runs. Each test is a process of its own, since the suite hides the GPUs."""

import os
import subprocess
import sys

import pytest
import torch

from dstrain.models import attention, kernels
from dstrain.models.fusing import fuse
from dstrain.models.packed_sequences import PackedSequences
from dstrain.workflows.preflight import is_installed
from tests.models import test_attention, test_kernels
from tests.rig import oracle
from tests.rig.launch import launcher, run
from tests.rig.runs import ROOT, outcome_of

pytestmark = pytest.mark.gpu


def flash_agrees_with_blocks():
    row = PackedSequences([300, 41, 7, 1], [0, 200, 220, 0])
    states = test_attention.states_for(row, device="cuda", dtype=torch.bfloat16)
    for window in (None, 64):
        rule = window and test_attention.sliding(window)
        outputs = [
            attention.attend_within_documents(
                None, *states, rule, documents=row, flash=flash, sliding_window=window
            )[0]
            for flash in (True, False)
        ]
        both = [test_attention.with_gradients(output, states) for output in outputs]
        torch.testing.assert_close(*both, atol=5 * 2**-8, rtol=5 * 2**-8)


def kernels_agree_with_the_model():
    torch.set_default_device("cuda")
    every = [kernels.FUSED, kernels.compiled()]
    every += [kernels.ligers()] if is_installed("liger_kernel") else []
    for family in ("llama", "gemma3_text"):
        model = test_kernels.model_of(family).eval()
        expected = test_kernels.loss_and_gradients(model)
        for one in every:
            fuse(model, one)
            torch.testing.assert_close(test_kernels.loss_and_gradients(model), expected)


@pytest.mark.parametrize("check", [flash_agrees_with_blocks, kernels_agree_with_the_model])
def test_a_kernel(with_gpus, check):
    program = f"from tests.test_gpu import {check.__name__} as check; check()"
    subprocess.run(
        [sys.executable, "-c", program], cwd=ROOT, env=os.environ | with_gpus, check=True
    )


@pytest.mark.parametrize("config", ["zero0", pytest.param("zero3", marks=pytest.mark.deepspeed)])
def test_bf16_takes_the_gpu_path_and_follows_the_oracle(job, tmp_path, with_gpus, config):
    options = job | {"ds_config": config, "precision": "bf16", "output_dir": tmp_path / "out"}
    ended = run(launcher("python"), options, tmp_path, with_gpus)
    assert "Attention  flash\n" in ended.stdout, ended.stdout + ended.stderr
    actual, expected = outcome_of(tmp_path / "out"), oracle.train(**job)
    assert actual.losses == pytest.approx(expected.losses, rel=2**-8)
    assert actual.grad_norms == pytest.approx(expected.grad_norms, rel=5 * 2**-8)
