import io
import json
import os
import sys
from functools import partial
from unittest import mock

from dstrain.callbacks.console import Console
from dstrain.callbacks.metrics_file import MetricsFile
from dstrain.protocols import Progress
from tests.rig.runs import DDP1, after_step, interrupt, metrics


def test_the_bar_shows_loss_speed_and_time_left(monkeypatch):
    terminal = io.StringIO()
    terminal.isatty = lambda: True
    monkeypatch.setattr(sys, "stdout", terminal)
    console, progress = Console("tokens", 0), Progress(total_steps=8)
    console.on_start(progress)
    progress.step = 2
    console.on_log(progress, {"loss": 1.25, "tokens_per_second": 4321})
    console.on_step(progress)
    console.on_end(progress)
    assert "2/8" in terminal.getvalue()
    assert "loss 1.2500  4,321 tokens/s  0:00:00 left" in terminal.getvalue()


def test_a_resume_drops_later_and_torn_lines(tmp_path):
    file = tmp_path / "metrics.jsonl"
    file.write_text('{"step": 1}\n{"step": 1, "eval_loss": 2}\n{"step": 2}\n{"step": 3, "lo')
    MetricsFile(file).on_start(Progress(total_steps=9, step=1))
    assert file.read_text() == '{"step": 1}\n{"step": 1, "eval_loss": 2}\n'


def test_a_metrics_file_that_cannot_be_written_interrupts_the_run(tmp_path):
    progress = Progress(total_steps=9, step=1)
    MetricsFile(tmp_path).on_log(progress, {"loss": 1.0})
    assert progress.interruption == f"a failed write to {tmp_path}"


def without_credentials(home):
    kept = {name: value for name, value in os.environ.items() if not name.startswith("WANDB_")}
    private = {"NETRC": f"{home}/none", "WANDB_ERROR_REPORTING": "false"}
    private |= {f"WANDB_{kind}_DIR": str(home) for kind in ("CONFIG", "CACHE", "DATA")}
    return mock.patch.dict(os.environ, kept | private, clear=True)


def recorded_history(file):
    from wandb.proto.wandb_internal_pb2 import Record

    # A .wandb file is a LevelDB log: blocks of 32 KB, in which each part has a 7-byte header.
    content, position, pending = file.read_bytes(), 7, b""
    while position + 7 <= len(content):
        if (left := -position % 2**15) and left < 7:
            position += left
            continue
        length, kind = (
            int.from_bytes(content[position + 4 : position + 6], "little"),
            content[position + 6],
        )
        pending += content[position + 7 : position + 7 + length]
        position += 7 + length
        if kind in (1, 4):  # a whole record, or the last part of one
            record, pending = Record.FromString(pending), b""
            if record.HasField("history"):
                yield {
                    item.key or item.nested_key[0]: json.loads(item.value_json)
                    for item in record.history.item
                }


def test_wandb_gets_the_same_lines_under_one_id(train, job, tmp_path):
    offline = partial(without_credentials, tmp_path)
    folder = train(
        DDP1, job, [offline, partial(after_step, 2, interrupt)], report_to="wandb"
    ).output_dir
    assert "wandb sync" in train.output
    train(DDP1, job, [offline], report_to="wandb", output_dir=folder)
    files = sorted(folder.glob("wandb/offline-run-*/*.wandb"))
    assert len({file.name for file in files}) == 1
    history = [line for file in files for line in recorded_history(file)]
    assert [{key: line[key] for key in metrics(folder)[0]} for line in history] == metrics(folder)


def with_a_broken_wandb():
    return mock.patch("wandb.init", side_effect=RuntimeError("no service"))


def test_a_tracker_that_fails_does_not_stop_training(train, job):
    assert train(DDP1, job, [with_a_broken_wandb], report_to="wandb").step == 5
    assert "wandb failed, and training goes on without it: no service" in train.output
