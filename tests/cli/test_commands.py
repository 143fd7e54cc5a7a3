"""plan, data, and the demo."""

import json
import re
from unittest import mock

import pytest

from dstrain.cli import main
from tests.rig import oracle, tiny
from tests.rig.launch import DSTRAIN, flags, run
from tests.rig.runs import metrics


def test_plan_needs_no_weights_and_prints_json_only(job, tmp_path):
    weightless = tmp_path / "weightless"
    tiny.llama_config().save_pretrained(weightless)
    tiny.word_tokenizer().save_pretrained(weightless)
    options = job | {
        "model_name_or_path": weightless,
        "precision": "fp16",
        "global_batch_size": 128,
    }
    ended = run(
        [*DSTRAIN, "plan", "--json"], options | {"ds_config": "zero3", "world_size": 64}, tmp_path
    )
    plan = json.loads(ended.stdout)
    assert plan["ds_config"]["train_micro_batch_size_per_gpu"] == 2
    assert plan["ds_config"]["fp16"] == {"enabled": True}
    assert plan["origins"]["zero_optimization.reduce_bucket_size"] == "hidden size 35, squared"
    assert not (tmp_path / "runs").exists()


def test_plan_shows_the_arithmetic_and_each_origin(job, capsys):
    options = job | {"ds_config": "zero2", "per_device_train_batch_size": 2, "world_size": 2}
    assert main(["--local_rank=0", "plan", *flags(options)]) == 0
    shown = capsys.readouterr().out
    assert "10 examples a step, split unevenly into 2 rank(s) x 3 micro-batch(es) x 2" in shown
    assert re.search(r"optimizer.params.lr +0.001 +--learning_rate", shown)
    assert re.search(r"zero_optimization.stage +2 +zero2.json", shown)


@pytest.mark.parametrize("streaming", [False, True])
def test_data_as_json_is_in_file_order(job, capsys, streaming):
    assert main(["data", "--json", *flags(job | {"shuffle": True, "streaming": streaming})]) == 0
    assert list(map(json.loads, capsys.readouterr().out.splitlines())) == [
        {"input_ids": tokens.tolist(), "labels": [-100] * start + tokens[start:].tolist()}
        for tokens, start in oracle.read_examples(job["model_name_or_path"], job["dataset"])
    ]


def test_data_shows_users_text_as_text(tmp_path, capsys):
    model = tiny.save_model(
        tmp_path / "m", tiny.llama_config(vocab_size=300), tiny.byte_tokenizer()
    )
    rows = [
        {"prompt": "[bold]\x1b[2J:smile:", "completion": "[/red]"},
        {"prompt": "x" * 200, "completion": "y"},
    ]
    options = {"model_name_or_path": model, "dataset": tiny.write_rows(tmp_path / "a.jsonl", rows)}
    assert main(["data", *flags(options)]) == 0
    shown = capsys.readouterr()
    assert "[bold]\\x1b[2J:smile:⟦[/red]</s>⟧" in shown.out
    assert "2 rows, 1 examples, 24 tokens, 7 targets" in shown.out
    assert re.search(r"24 to 24 +█+ 1", shown.out)
    assert "1 row(s) dropped" in shown.err


def test_an_unknown_command(capsys):
    assert main(["trian"]) == 2
    assert "did you mean train" in capsys.readouterr().err


@pytest.mark.slow
def test_without_the_hub_the_demo_trains_from_scratch(tmp_path):
    offline = {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    ended = run([*DSTRAIN, "train"], {}, tmp_path, offline)
    assert ended.returncode == 0, ended.stderr
    assert "this is the demo" in ended.stdout
    assert "trained from scratch" in ended.stderr
    assert "Before:" in ended.stdout
    assert "After:    dstrain is a trainer for large models" in ended.stdout
    lines = metrics(next((tmp_path / "runs").iterdir()))
    assert lines[-1]["loss"] < lines[0]["loss"] / 10


def test_a_broken_pipe_in_training_is_no_success():
    breaking = mock.patch("dstrain.cli.train.run", side_effect=BrokenPipeError)
    with breaking, pytest.raises(BrokenPipeError):
        main(["train"])
