"""The console says what will run, and whether it is going well."""

import random
import re
import shlex

import pytest
import torch
import transformers
from safetensors.torch import load_file

from dstrain import cli
from dstrain.core.protocols import Progress
from dstrain.loop.callbacks.divergence import Divergence
from tests.rig import oracle, tiny
from tests.rig.runs import DDP1, DDP3, ZERO3, metrics, on, stop_after


def verdict_on(losses):
    divergence = Divergence()
    for step, loss in enumerate(losses, start=1):
        divergence.last_loss = lambda loss=loss: loss
        divergence.on_step(Progress(len(losses), step))
    return divergence.verdict()


@pytest.mark.parametrize("scale", [0.01, 1, 3, 1000, -50])
def test_a_noisy_loss_that_falls_is_no_divergence(scale):
    draw = random.Random(0)
    losses = [
        scale * 0.999 ** (step * scale / abs(scale)) * draw.uniform(0.4, 1.6) for step in range(500)
    ]
    assert verdict_on(losses) is None


def test_a_spike_is_told_from_a_divergence(capsys):
    assert "diverged: it was about 2 at step 1, and reached 15 at step 2" in verdict_on(
        [2, 15, 9, 8]
    )
    assert "came down again" in verdict_on([2] * 20 + [90] + [2] * 30)
    assert capsys.readouterr().err.count("warning: the loss is diverging") == 2


def test_a_divergence_is_in_the_summary_even_after_a_resume(train, job, tmp_path):
    options = job | {"learning_rate": 30.0, "output_dir": tmp_path, "logging_steps": 100}
    train(DDP1, options, stop_after(4))
    assert train.output.count("warning: the loss is diverging") == 1
    train(DDP1, options)
    assert re.search(r"\nWarning +the loss diverged", train.output)


@on(DDP1, DDP3, ZERO3)
def test_token_accuracy_is_that_of_the_whole_step(train, job, layout):
    start = train(DDP1, job, learning_rate=0.02, max_steps=20).output_dir
    folder = train(
        layout, job, model_name_or_path=start, max_steps=1, per_device_train_batch_size=2
    ).output_dir
    network, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(start),
        tiny.word_tokenizer(),
    )
    hits = []
    for row in oracle.read_rows(job["dataset"])[:10]:
        prompt, reply = tokenizer.encode(row["prompt"]), [*tokenizer.encode(row["completion"]), 2]
        logits = network(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1]
        hits += (logits.argmax(1) == torch.tensor(reply)).tolist()
    assert 0.05 < sum(hits) / len(hits) < 1
    assert metrics(folder)[0]["mean_token_accuracy"] == sum(hits) / len(hits)
    assert f"token accuracy {sum(hits) / len(hits):.1%}  grad norm " in train.output


def test_the_banner_gives_what_will_really_run(train, job):
    options = {
        "use_peft": True,
        "lora_r": 2,
        "validation_split": 0.13,
        "lr_reference_batch_size": 40,
    }
    folder = train(DDP1, job | options, max_steps=1).output_dir
    assert f"lr {metrics(folder)[0]['learning_rate']:g} (0.001 x " in train.output
    assert "20 examples to train on, 3 held out" in train.output
    trained = sum(map(torch.numel, load_file(folder / "adapter_model.safetensors").values()))
    assert re.search(rf"{trained:,} of [\d,]+ parameters .* LoRA of rank 2", train.output)
    assert "Exception" not in train.output
    train(DDP1, job | options, max_steps=1, lora_dropout=0.1)
    assert "Exception  dropout" in train.output


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({}, "not kept"),
        ({"save_steps": 1, "save_total_limit": 9}, "dstrain export"),
        ({"load_best_model_at_end": True}, "the model that was exported"),
    ],
)
def test_the_summary_says_how_to_get_the_best_model(train, job, tmp_path, options, advice):
    tests = tiny.write_rows(tmp_path / "tests.jsonl", tiny.pairs(5, seed=9))
    folder = train(
        DDP1, job | options, eval_dataset=tests, eval_steps=1, learning_rate=0.03, max_steps=8
    ).output_dir
    best = min(metrics(folder, "eval_loss"), key=lambda line: line["eval_loss"])
    summary, how = re.search(r"\nBest +(.*)\n +(.*)", train.output).groups()
    assert summary == f"eval_loss {best['eval_loss']:.4f}, of step {best['step']}"
    assert advice in how
    if advice == "dstrain export":
        assert cli.main(shlex.split(how)[1:]) == 0


def test_a_plan_says_for_what_length_it_was_made(job, capsys):
    flags = ["plan", "--model_name_or_path", job["model_name_or_path"], "--dataset", job["dataset"]]
    longest = max(len(f"{row['prompt']}{row['completion']}".split()) + 1 for row in tiny.pairs(23))
    assert cli.main([*flags, "--max_length", "128"]) == 0
    out, err = capsys.readouterr()
    assert f"planned for up to {longest} tokens" in out
    assert "--max_length is 128, but this plan is for the longest example" in err
    assert cli.main([*flags, "--max_length", "128", "--streaming", "--max_steps", "1"]) == 0
    assert "planned for up to 128 tokens" in capsys.readouterr().out
