"""The estimate in real runs, and in `dstrain plan`."""

import contextlib
import json
import re
import shutil
from unittest import mock

import pytest
import torch

from benchmarks import architectures
from dstrain import UserError
from dstrain.cli import main
from dstrain.models.tasks.causal_lm import CausalLM
from tests.rig import tiny
from tests.rig.launch import flags, launcher
from tests.rig.launch import run as launch
from tests.rig.runs import DDP1, DDP2, assert_same, metrics, outcome_of, stop_after


def planned(capsys, options):
    assert main(["plan", "--json", *flags(options)]) == 0
    return json.loads(capsys.readouterr().out)


def record(run):
    return json.loads((run.output_dir / "run.json").read_text())


@pytest.mark.deepspeed
def test_auto_may_change_its_layout_on_a_resume_and_learns_the_same(train, job, capsys, tmp_path):
    options = job | {"ds_config": "auto", "output_dir": tmp_path / "auto"}
    roomy = planned(capsys, options | {"world_size": 2})
    first = train(DDP2, options, stop_after(2))
    assert re.search(r"Chosen +DDP: it should be the fastest", train.output)
    memory = record(first)["memory"]
    assert memory["peak_bytes"] == roomy["memory"]["peak_bytes"]

    second = train(DDP2, options, backend="deepspeed")
    assert re.search(r"Chosen +DeepSpeed ZeRO-\d", train.output)
    assert_same(outcome_of(second.output_dir), outcome_of(train(DDP1, job).output_dir))


@pytest.mark.slow
def test_the_estimate_holds_to_the_measured_peak(job, tmp_path):
    """In a new process, and with 37M parameters, whose training is about half of the peak."""
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 10}
    config = tiny.llama_config(**sizes, num_attention_heads=8, head_dim=64)
    options = {"model_name_or_path": tiny.save_model(tmp_path / "model", config), "max_steps": 2}
    ended = launch(launcher("python"), job | options | {"output_dir": "out"}, tmp_path)
    assert ended.returncode == 0, ended.stderr
    memory = json.loads((tmp_path / "out/run.json").read_text())["memory"]
    # A run may or may not use its allowance for fragmentation, but must not pass the margin.
    needed = max(sum(parts.values()) - parts["allocator"] for parts in memory["phases"].values())
    assert 0.9 * needed < memory["measured_peak_bytes"] < 1.08 * memory["peak_bytes"]


def test_what_cannot_fit_is_refused_before_the_weights_are_read(train, job, tmp_path):
    tiny.llama_config().save_pretrained(tmp_path / "weightless")
    tiny.word_tokenizer().save_pretrained(tmp_path / "weightless")
    options = job | {"model_name_or_path": tmp_path / "weightless", "output_dir": tmp_path / "out"}
    with pytest.raises(UserError, match=r"needs about \d+ MiB, and --memory_limit allows 64 MiB"):
        train(DDP2, options, memory_limit="64MiB")
    assert not (tmp_path / "out").exists()


def test_a_refusal_that_rests_on_the_estimate_can_be_overruled(train, job):
    with pytest.raises(UserError, match="--ignore_memory_estimate starts the run anyway"):
        train(DDP1, job, memory_limit="64MiB")
    run = train(DDP1, job, memory_limit="64MiB", ignore_memory_estimate=True)
    assert "by the estimate, this run does not fit in memory" in train.output
    assert len(metrics(run.output_dir)) == 5


@contextlib.contextmanager
def asking_for_too_much():
    def sums(self, model, batch):
        return torch.empty(2**60, dtype=torch.uint8)

    with mock.patch.object(CausalLM, "sums", sums):
        yield


def test_running_out_of_memory_gives_the_estimate_and_what_to_try(train, job):
    with pytest.raises(UserError, match="a rank ran out of memory") as failure:
        train(DDP2, job, [asking_for_too_much])
    assert re.search(r"The estimate for DDP .* was about \d+ MiB of", str(failure.value))
    *_, qlora = lines = str(failure.value).splitlines()
    assert len(lines) == 4 and re.search(r"QLoRA .*needs about \d+ MiB", qlora)


def a_small_disk():
    return mock.patch.object(shutil, "disk_usage", lambda _: mock.Mock(free=100_000))


def test_a_disk_too_small_for_the_checkpoints_is_a_warning(train, job):
    run = train(DDP1, job, [a_small_disk], max_steps=1)
    assert "lower --save_total_limit" in train.output
    stored = sum(file.stat().st_size for file in run.output_dir.glob("checkpoint-1/rank*"))
    assert record(run)["memory"]["checkpoint_bytes"] == pytest.approx(stored, rel=0.05)
    assert len(metrics(run.output_dir)) == 1


def test_a_plan_for_seventy_billion_weights_on_named_gpus(job, tmp_path, capsys):
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "vocab_size": 128256, "head_dim": 128}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8, "tie_word_embeddings": False}
    tiny.llama_config(**sizes, **heads, num_hidden_layers=80).save_pretrained(tmp_path)
    tiny.word_tokenizer().save_pretrained(tmp_path)
    options = job | {"model_name_or_path": tmp_path, "precision": "fp16", "global_batch_size": 64}
    options |= {"world_size": 64, "gpu": "H100", "ds_config": "auto"}
    # On rows this short, ZeRO-3's traffic between machines would be most of a step.
    assert planned(capsys, options)["ds_config"]["tensor_parallel"]["autotp_size"] == 8
    options |= {"tensor_parallel_size": 1, "sequence_parallel_size": 1}
    plan = planned(capsys, options)
    assert plan["ds_config"]["zero_optimization"]["stage"] == 3
    assert plan["memory"]["model_state_bytes"] == 16 * 70_553_706_496 / 64
    assert plan["memory"]["caveats"] == ["unverified on a GPU"]
    assert [row["fits"] for row in plan["layouts"]] == [False] * 4 + [True] * 3

    assert main(["plan", *flags(options | {"ds_config": "zero2"})]) == 2
    shown = capsys.readouterr()
    assert re.search(
        r"DeepSpeed ZeRO-3 +1 +0 +[\d.]+ GiB +[\d.]+ GiB +yes +1.00x \(fastest", shown.out
    )
    assert "Run it with --ds_config zero3:" in shown.err


@pytest.mark.parametrize(
    ("own", "message"),
    [
        ({"nodes": 2}, "--nodes 2 is more than the 1 rank"),
        ({"gpu": "H1000"}, "did you mean H100"),
        ({"host_memory": "lots"}, "Give a size"),
    ],
)
def test_a_machine_that_makes_no_sense(job, capsys, own, message):
    assert main(["plan", *flags(job | own)]) == 2
    assert message in capsys.readouterr().err


def test_lora_on_llama_8b_is_planned_for_a_24_gb_card_from_its_config_alone(tmp_path, capsys):
    architectures.llama_8b().save_pretrained(tmp_path)
    options = {"model_name_or_path": tmp_path / "config.json", "use_peft": True, "gpu": "RTX4090"}
    options |= {"max_length": 512, "max_steps": 100}
    plan = planned(capsys, options)
    assert plan["backend"] == "ddp" and plan["memory"]["fits"] and plan["planned_length"] == 512
    # The products need 4 FLOPs for each weight and token, and the card gives 165 TFLOP/s at most.
    least = 4 * 8e9 * 32 * 512 / 165e12
    assert least < plan["estimated_seconds"]["step"] < 5 * least
    assert plan["estimated_seconds"]["run"] == pytest.approx(
        100 * plan["estimated_seconds"]["step"]
    )


@pytest.mark.parametrize(
    ("config", "options", "length"),
    [
        (tiny.llama_config, {"added_tokens": "<a>,<b>"}, 64),
        (tiny.llama_config, {"task": "dpo"}, 128),
        (tiny.bert_config, {}, 64),
        (tiny.t5_config, {}, 128),
    ],
)
def test_every_task_is_planned_without_data(tmp_path, capsys, config, options, length):
    config().save_pretrained(tmp_path)
    options = options | {"model_name_or_path": tmp_path, "max_length": 64, "gpu": "A100-40GB"}
    plan = planned(capsys, options)
    assert plan["planned_length"] == length and plan["total_steps"] is None
    assert main(["plan", *flags(options)]) == 0
    assert re.search(r"Time +roughly [\d.e-]+ s a step \(an estimate", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("options", "message"),
    [({}, "or give --max_length"), ({"max_length": 8, "max_samples": 5}, "needs a --dataset")],
)
def test_a_plan_without_data_needs_a_length_and_no_data_option(model, capsys, options, message):
    assert main(["plan", *flags(options | {"model_name_or_path": model})]) == 2
    assert message in capsys.readouterr().err
