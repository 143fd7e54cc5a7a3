"""No export holds a weight that is not finite, and nothing is cast between integer and float."""

import json
import math

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import dstrain
from dstrain import UserError
from tests.rig import modules
from tests.rig.runs import DDP1, ZERO2, ZERO3, assert_same, on


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_run_whose_last_update_overflows_has_not_finished(train, job, tmp_path, use_peft):
    options = {"max_steps": 1, "learning_rate": 1e30, "weight_decay": 1e10, "use_peft": use_peft}
    with pytest.raises(UserError, match="is not finite, so the run has diverged"):
        train(DDP1, job | options, output_dir=tmp_path)
    assert "Finished" not in train.output
    assert not any(tmp_path.glob("*.safetensors"))
    assert json.loads((tmp_path / "run.json").read_text())["status"] == "unfinished"


@pytest.mark.parametrize("merge", [False, True])
def test_a_cast_that_overflows_is_refused(train, job, tmp_path, merge):
    folder = train(DDP1, job, max_steps=1, learning_rate=1e7, use_peft=merge).output_dir
    with pytest.raises(UserError, match="overflows float16"):
        dstrain.export(folder, tmp_path / "half", dtype="fp16", merge=merge)
    assert not any((tmp_path / "half").glob("*"))
    dstrain.export(folder, tmp_path / "half", dtype="bf16", merge=merge)


class Shuffled(nn.Module):
    """Its first weight is an integer too large for fp32, and it has a frozen mask of -inf."""

    def __init__(self):
        super().__init__()
        self.order = nn.Parameter(torch.tensor([4, 2, 0, 1, 3]) + 2**40, requires_grad=False)
        self.mask = nn.Parameter(torch.tensor([0.0, -math.inf]), requires_grad=False)
        self.network = modules.network()

    def forward(self, inputs):
        return self.network(inputs[:, self.order - 2**40]) + self.mask.max()


@on(DDP1, ZERO2, ZERO3)
def test_an_integer_weight_stays_one(script, tmp_path, layout):
    def resumed(options):
        model = Shuffled if layout == ZERO3 else None  # which ZeRO-3 shards as it is built
        stop = [modules.At(2, interruption="the test")]
        modules.trainer(options, model or Shuffled(), callbacks=stop).train()
        return modules.outcome(modules.trainer(options, model or Shuffled()))

    outcome, expected = (
        script(layout, resumed, output_dir=tmp_path / "out"),
        modules.plain(Shuffled()),
    )
    assert_same(outcome, expected)
    dstrain.export(tmp_path / "out", tmp_path / "half", dtype="bf16")
    assert torch.equal(load_file(tmp_path / "half/model.safetensors")["order"], Shuffled().order)


@pytest.mark.deepspeed
def test_zero_3_refuses_a_built_model_that_starts_with_one(script):
    with pytest.raises(UserError, match=r"first parameter, but order is torch\.int64"):
        script(ZERO3, lambda options: modules.trainer(options, Shuffled()).train())


def test_an_integer_weight_is_not_loaded_into_a_float_one(script, tmp_path):
    def reloaded(options):
        first = modules.trainer(options, Shuffled()).train().output_dir
        model = Shuffled()
        model.order = nn.Parameter(torch.zeros(5), requires_grad=False)
        modules.trainer(
            options | {"output_dir": tmp_path / "b", "load_weights_from": first}, model
        ).train()

    with pytest.raises(UserError, match=r"order is torch\.int64 there and torch\.float32 here"):
        script(DDP1, reloaded)


def test_batch_statistics_that_a_bad_batch_spoilt_are_not_exported(script):
    def spoilt(options):
        inputs = modules.X.clone()
        inputs[22, 0] = math.nan
        model = nn.Sequential(nn.BatchNorm1d(5), modules.network())
        modules.trainer(options, model, data=(inputs, modules.Y)).train()

    with pytest.raises(UserError, match=r"0\.running_mean is not finite"):
        script(DDP1, spoilt)
