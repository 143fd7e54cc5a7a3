"""The programs and run files under examples/."""

import contextlib
import re
import runpy
import sys
from unittest import mock

import pytest

from dstrain import RunConfig
from dstrain.config.consistency import check_consistency
from dstrain.config.run_file import read_run_file
from tests.rig.launch import launcher, run
from tests.rig.runs import ROOT, metrics

EXAMPLES = ROOT / "examples"


def run_script(name, folder, *arguments):
    """On each rank of a pool."""
    with contextlib.chdir(folder), mock.patch.object(sys, "argv", [name, *arguments]):
        runpy.run_path(str(EXAMPLES / name))


def only_run(folder):
    (found,) = (folder / "runs").iterdir()
    return found


@pytest.mark.slow
def test_the_classifier_learns_the_digits(tmp_path):
    ended = run([*launcher("torchrun")[:-1], EXAMPLES / "digits.py"], {}, tmp_path)
    assert ended.returncode == 0, ended.stderr
    assert metrics(only_run(tmp_path), "eval_accuracy")[-1]["eval_accuracy"] >= 0.97


@pytest.mark.deepspeed
@pytest.mark.slow
def test_the_gpt_learns_on_zero3(tmp_path):
    command = [*launcher("deepspeed")[:-1], EXAMPLES / "gpt.py", ROOT / "docs/options.md"]
    ended = run(command, {"max_steps": 20}, tmp_path)
    assert "ZeRO-3, 2 rank(s)" in ended.stdout, ended.stderr
    lines = metrics(only_run(tmp_path))
    assert lines[-1]["loss"] < 0.6 * lines[0]["loss"]


def test_the_gan_finds_the_cloud(pools, tmp_path):
    pools[1].call(run_script, "gan.py", tmp_path)
    centre = re.search(r"centre on (.*), (.*)", pools[1].output).groups()
    assert list(map(float, centre)) == pytest.approx([2, -1], abs=0.25)


def test_the_callback_stops_the_run(pools, tmp_path):
    pools[2].call(run_script, "callback.py", tmp_path)
    lines = metrics(only_run(tmp_path))
    assert len(lines) < 200
    assert lines[-1]["loss"] < 1e-4


@pytest.mark.parametrize("file", sorted(EXAMPLES.glob("*.yaml")), ids=lambda file: file.name)
def test_a_run_file_has_options_that_fit_together(file):
    options = RunConfig(**read_run_file(file))
    check_consistency(options, evaluates=bool(options.eval_dataset or options.validation_split))
    assert options.model_name_or_path and options.dataset
