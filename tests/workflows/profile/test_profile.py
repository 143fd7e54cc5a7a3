"""A delay that is planted in one part of a real step shows in that part, and in the advice."""

import contextlib
import gzip
import json
import time
from functools import partial
from unittest import mock

import pytest
import torch

from dstrain import UserError
from dstrain.cli import main
from dstrain.data.loader import StepCollator
from dstrain.models.tasks.causal_lm import CausalLM
from dstrain.workflows.profile.run import profile
from tests.rig.launch import flags
from tests.rig.runs import DDP2, ZERO3, on

DELAY = 0.3


@contextlib.contextmanager
def slowed(owner, method, rank):
    original = getattr(owner, method)

    def slow(*arguments, **keywords):
        time.sleep(DELAY * (torch.distributed.get_rank() == rank))
        return original(*arguments, **keywords)

    with mock.patch.object(owner, method, slow):
        yield


def profile_with(delay, options):
    with delay():
        return profile(**options)


@pytest.fixture
def options(job, tmp_path):
    return job | {"output_dir": tmp_path / "runs/out", "trace": tmp_path / "trace.json", "steps": 1}


@on(DDP2, ZERO3)
def test_a_slow_rank_makes_the_other_idle(layout, pools, options, tmp_path):
    delay = partial(slowed, CausalLM, "sums", 1)
    found, other = pools[2].call(profile_with, delay, options | layout.options)
    assert found == other
    waiting, slow = found.ranks
    assert slow["forward"] >= DELAY
    assert waiting["idle"] > slow["idle"] + DELAY / 3
    assert found.seconds["communication"] > 0
    assert any("Rank 1 waits least" in text for text in found.advice)
    assert [path.name for path in tmp_path.iterdir()] == ["trace.json"]
    events = json.loads(found.trace.read_text())["traceEvents"]
    names = {event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert names == {"rank 0", "rank 1"}


def test_slow_data_is_data_wait(pools, options, tmp_path):
    options |= {"steps": 2, "streaming": True, "trace": tmp_path / "new/trace.json.gz"}
    (found,) = pools[1].call(profile_with, partial(slowed, StepCollator, "__call__", 0), options)
    assert found.seconds["data"] > 0.01
    assert found.seconds["communication"] == found.seconds["idle"] == 0
    assert any("Without --streaming" in text for text in found.advice)
    events = json.loads(gzip.decompress(found.trace.read_bytes()))["traceEvents"]
    assert sum(event["name"] == "dstrain: optimizer" for event in events) == 2
    (traced,) = [event["dur"] / 1e6 for event in events if event["name"] == "dstrain: steps"]
    assert 2 * sum(found.seconds.values()) == pytest.approx(traced, rel=1e-3)


def test_the_command_prints_tables_and_leaves_an_old_run_alone(pools, options):
    output_dir = options["output_dir"]
    output_dir.mkdir(parents=True)
    (output_dir / "metrics.jsonl").write_text("kept")
    unused = {"save_steps": 1, "report_to": "wandb"}
    assert pools[1].call(main, ["profile", *flags(options | unused)]) == [0]
    for text in ("data wait", "idle ranks", "by time", "by memory", "aten::mm", "Advice"):
        assert text in pools[1].output
    assert "profile has no use for --report_to, --save_steps" in pools[1].output
    assert list(output_dir.parent.rglob("*")) == [output_dir, output_dir / "metrics.jsonl"]


def test_a_file_that_is_no_trace_is_not_overwritten(pools, options):
    options["trace"].write_text("{}")
    with pytest.raises(UserError, match="exists, and is not a trace"):
        pools[1].call(profile, **options)
    assert options["trace"].read_text() == "{}"
