import io
import re
import shlex
import sys
from unittest import mock

import pytest

from dstrain.core.logs import capture
from dstrain.core.logs.messages import notice
from dstrain.core.protocols import Progress
from dstrain.loop.callbacks.console import Console
from tests.rig.runs import DDP1, DDP2, metrics, stop_after

LINE = {"loss": 1.25, "tokens_per_second": 4321, "utilisation": 0.414, "peak_memory_bytes": 2**31}
LINE |= {"mean_token_accuracy": 0.625, "grad_norm": 3.14159, "learning_rate": 2e-5}
METRICS = "loss 1.2500  token accuracy 62.5%  grad norm 3.14  lr 2e-05  epoch 0.25"
SPEED = "4,321 tokens/s  41% MFU  2.0 GiB  0:00:00 left"


@pytest.fixture(autouse=True)
def stopped_clock():
    with mock.patch("dstrain.loop.callbacks.console.time", monotonic=lambda: 10.0**6):
        yield


class Terminal(io.StringIO):
    def isatty(self):
        return True

    def screen(self):
        """The lines as they would be seen, without colours."""
        lines = [""]
        for piece in re.split(r"(\n|\r\x1b\[K|\x1b\[A)", self.getvalue()):
            if piece == "\n":
                lines.append("")
            elif piece == "\x1b[A":
                assert lines.pop() == ""
            else:
                lines[-1] = "" if piece == "\r\x1b[K" else lines[-1] + piece
        return [re.sub(r"\x1b\[[\d;]*m", "", line) for line in lines]


def on_a_terminal(monkeypatch, columns):
    terminal = Terminal()
    for stream in ("stdout", "stderr"):
        monkeypatch.setattr(sys, stream, terminal)
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setenv("COLUMNS", str(columns))
    return terminal


def two_steps_of_eight():
    console, progress = Console("tokens", 0), Progress(total_steps=8)
    console.on_start(progress)
    progress.step, progress.epoch = 2, 0.25
    console.on_log(progress, LINE)
    console.on_save(progress)
    return console, progress


def test_one_bar_stays_below_all_other_text(monkeypatch):
    terminal = on_a_terminal(monkeypatch, 80)
    with capture.redirected():
        console, progress = two_steps_of_eight()
        print("the user's", "[bold]print")
        notice("x" * 200)
        *above, health, bar = terminal.screen()
        console.on_end(progress)
    assert above == ["the user's [bold]print", "notice: " + "x" * 200]
    assert health == METRICS
    assert re.fullmatch(f"2/8 \\S+ +{SPEED}", bar)
    assert len(bar) < 80
    assert terminal.screen() == [*above, ""]


def test_the_bar_never_wraps(monkeypatch):
    terminal = on_a_terminal(monkeypatch, 30)
    console, progress = two_steps_of_eight()
    shown = terminal.screen()
    console.on_end(progress)
    assert shown == [METRICS[:29], f"2/8 {SPEED}"[:29]]


def test_plain_lines_off_a_terminal(capsys):
    two_steps_of_eight()
    assert capsys.readouterr().out == f"step 2/8  {METRICS}  {SPEED}\n"


def test_the_banner_the_summary_and_a_log_for_each_rank(train, job, tmp_path):
    folder = tmp_path / "a run"
    options = job | {"output_dir": folder, "eval_dataset": job["dataset"], "use_peft": True}
    train(DDP2, options, stop_after(2))
    assert "dstrain predict" not in train.output
    result = train(DDP2, options, run_name="red\x1b[31m")
    said = train.output
    assert "Run        red[31m: " in said
    assert said.count("Devices    2 x CPU with 1 thread(s) on ") == 1
    assert "10 examples a step = 2 rank(s) x 1 micro-batch(es) x 5; 5 steps" in said
    assert f"loss {result.metrics['loss']:.4f}  eval_loss {result.metrics['eval_loss']:.4f}" in said
    assert " for 3 step(s), and at most " in said
    report, predict, chat, export = map(shlex.split, said.partition("\nNext")[2].splitlines())
    assert report == ["dstrain", "report", str(folder)]
    assert predict == ["dstrain", "predict", str(folder), "--output", "predictions.jsonl"]
    assert chat == ["dstrain", "chat", str(folder)]
    assert export == ["dstrain", "export", str(folder), str(folder / "merged"), "--merge"]

    for rank in range(2):
        log = (folder / f"logs/rank-{rank}.log").read_text()
        assert log.count(f"Rank {rank} of 2: process ") == 2
        assert log.count("step 5/5  loss") == 1


def test_each_line_has_the_peak_of_memory_so_far(train, job):
    peaks = [line["peak_memory_bytes"] for line in metrics(train(DDP1, job).output_dir)]
    assert peaks == sorted(peaks)
    assert peaks[0] > 2**27  # in bytes: torch alone takes more
