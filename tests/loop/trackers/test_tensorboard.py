import html
import json
import sys
from unittest import mock

import pytest

from dstrain import UserError
from dstrain.core.run_files import read_log
from tests.rig.runs import DDP1, metrics, stop_after
from tests.rig.trackers import with_time_to_close


def read_back(folder):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return EventAccumulator(str(folder / "tensorboard"), {"histograms": 0, "tensors": 0}).Reload()


def texts(events, tag):
    found = events.Tensors(f"{tag}/text_summary")
    return {one.step: html.unescape(one.tensor_proto.string_val[0].decode()) for one in found}


def test_each_step_shows_once_however_the_run_went(train, job, tmp_path):
    folder = tmp_path / "out"
    options = job | {"output_dir": folder, "save_steps": 1, "save_total_limit": 5}
    options |= {"eval_dataset": job["dataset"], "histogram_steps": 5}
    options |= {"eval_samples": 1, "max_new_tokens": 2}
    train(DDP1, options, stop_after(2))
    options |= {"report_to": "tensorboard"}  # it joins late
    train(DDP1, options, [with_time_to_close, *stop_after(4)])
    train(DDP1, options, resume_from_checkpoint=folder / "checkpoint-3")

    events = read_back(folder)
    for tag, key in (("train/loss", "loss"), ("eval/loss", "eval_loss")):
        expected = [(line["step"], pytest.approx(line[key])) for line in metrics(folder, key)]
        assert [(one.step, one.value) for one in events.Scalars(tag)] == expected
    (binned,) = read_log(folder / "histograms.jsonl")
    (shown,) = events.Histograms("weights/model.norm.weight")
    assert shown.histogram_value.bucket == binned["weights"]["model.norm.weight"]["counts"]
    (sample,) = read_log(folder / "samples.jsonl")
    for column in ("prompt", "prediction", "reference"):
        assert f"**{column}**\n\n<pre>{sample[column]}</pre>" in texts(events, "samples")[5]
    config = texts(events, "config")[3].removeprefix("<pre>").removesuffix("</pre>")
    assert json.loads(config)["max_length"] == 128


def without_tensorboard():
    return mock.patch.dict(sys.modules, tensorboard=None)


def test_its_absence_is_told_before_anything_is_trained(train, job, tmp_path):
    with pytest.raises(UserError, match="pip install tensorboard"):
        train(DDP1, job, [without_tensorboard], report_to="tensorboard", output_dir=tmp_path / "x")
    assert not (tmp_path / "x").exists()
