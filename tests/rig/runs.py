"""Layouts, and running dstrain on them with faults planted."""

import contextlib
import functools
import json
import shutil
import time
from dataclasses import dataclass, field, replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

import dstrain
from tests.rig.oracle import Outcome

ROOT = Path(__file__).parents[2]
SHARED = ROOT.parent / "shared"
SGD = {"optim": "sgd", "learning_rate": 0.1, "weight_decay": 0.0, "adam_epsilon": None}


def shipped(name, **zero):
    """A shipped config, changed so that a tiny model is really sharded, in several groups."""
    config = json.loads((ROOT / "ds_configs" / f"{name}.json").read_text())
    if config["zero_optimization"]["stage"] == 3:
        zero = {"stage3_param_persistence_threshold": 0, "sub_group_size": 4000} | zero
    config["zero_optimization"] |= zero
    return config


@dataclass(frozen=True)
class Layout:
    ranks: int
    config: str | None = None
    zero: dict = field(default_factory=dict, hash=False)
    degrees: dict = field(default_factory=dict, hash=False)

    @property
    def options(self):
        sizes = {f"{axis}_parallel_size": size for axis, size in self.degrees.items()}
        return sizes | ({"ds_config": shipped(self.config, **self.zero)} if self.config else {})

    def split(self, ranks=None, **degrees):
        return replace(self, ranks=ranks or self.ranks, degrees=degrees)

    @property
    def stage(self):
        return int(self.config[4]) if self.config else 0

    def __str__(self):
        degrees = (f"{axis}{size}" for axis, size in self.degrees.items())
        return "-".join([f"{self.config or 'ddp'}x{self.ranks}", *self.zero, *degrees])


DDP1, DDP2, DDP3 = Layout(1), Layout(2), Layout(3)
ZERO1, ZERO2, ZERO3 = Layout(2, "zero1"), Layout(2, "zero2"), Layout(2, "zero3")
ZERO2_OFFLOAD, ZERO3_OFFLOAD = Layout(2, "zero2_offload"), Layout(2, "zero3_offload")
ZERO3_ON_3, ZERO3_NVME = Layout(3, "zero3"), Layout(2, "zero3_nvme")


def on(*layouts, name="layout"):
    """Run a test on each layout, marking those that need DeepSpeed."""
    # NVMe offload's kernel takes minutes to compile.
    needs = {None: [], "zero3_nvme": [pytest.mark.deepspeed, pytest.mark.libaio, pytest.mark.slow]}
    cases = [
        pytest.param(one, id=str(one), marks=needs.get(one.config, [pytest.mark.deepspeed]))
        for one in layouts
    ]
    return pytest.mark.parametrize(name, cases)


def train_with(options, faults=()):
    """Runs on each rank. A fault is a function that returns a context manager."""
    with contextlib.ExitStack() as stack:
        for fault in faults:
            stack.enter_context(fault())
        return dstrain.train(**options)


@contextlib.contextmanager
def after_step(number, action, rank=0):
    """Call `action(progress)` on one rank, where a callback would see that step."""
    from dstrain.loop.callbacks.preemption import Preemption

    original = Preemption.on_step

    def on_step(self, progress):
        if progress.step == number and torch.distributed.get_rank() == rank:
            action(progress)
        original(self, progress)

    with mock.patch.object(Preemption, "on_step", on_step):
        yield


def interrupt(progress):
    progress.interruption = "the test"


def replace_folder(folder, copy_of, moved_to, _progress):
    """What a user might do in another terminal, between two saves of a live run."""
    while any(folder.glob(".checkpoint-*")) or not (folder / "latest").exists():
        time.sleep(0.01)
    folder.rename(moved_to)
    shutil.copytree(copy_of, folder)


def stop_after(step):
    return [functools.partial(after_step, step, interrupt)]


@contextlib.contextmanager
def fp16_allowed():
    """DeepSpeed refuses fp16 on processors where it is slow; its arithmetic is the same there."""
    from deepspeed.accelerator import get_accelerator

    with mock.patch.object(get_accelerator(), "is_fp16_supported", return_value=True):
        yield


def metrics(folder, key="loss"):
    lines = map(json.loads, (Path(folder) / "metrics.jsonl").read_text().splitlines())
    return [line for line in lines if key in line]


def outcome_of(folder, auto=transformers.AutoModelForCausalLM, model_folder=None):
    lines = metrics(folder)
    assert [line["step"] for line in lines] == list(range(1, len(lines) + 1))
    model, report = auto.from_pretrained(
        model_folder or folder, dtype=torch.float32, output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]
    losses, norms = ([line[key] for line in lines] for key in ("loss", "grad_norm"))
    return Outcome(losses, norms, model.state_dict())


def assert_same(actual, expected, tolerance=1e-5):
    assert actual.losses == pytest.approx(expected.losses, abs=tolerance, rel=0)
    assert actual.grad_norms == pytest.approx(expected.grad_norms, abs=tolerance, rel=0)
    torch.testing.assert_close(actual.weights, expected.weights, atol=tolerance, rtol=0)
