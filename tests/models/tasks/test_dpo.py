import copy
import json
import math

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import dstrain
from dstrain import UserError
from tests.rig import oracle, tiny
from tests.rig.adapters import LORA, adapter_outcome
from tests.rig.runs import (
    DDP1,
    DDP2,
    DDP3,
    SGD,
    ZERO2,
    ZERO3,
    assert_same,
    metrics,
    on,
    outcome_of,
    stop_after,
)


@pytest.fixture(scope="module")
def job(job, tmp_path_factory):
    """The model has dropout, which DPO must turn off."""
    folder = tmp_path_factory.mktemp("dpo")
    return job | {
        "model_name_or_path": tiny.save_model(
            folder / "m", tiny.llama_config(attention_dropout=0.1)
        ),
        "dataset": tiny.write_rows(folder / "pairs.jsonl", tiny.preferences(23)),
        **SGD,
    }


def load(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attention_dropout=0.0)


def log_ratios(network, reference, row):
    """Each answer's log-probability, its excess over the reference's, and its length."""
    tokenizer = tiny.word_tokenizer()
    prompt = tokenizer.encode(row["prompt"])
    for answer in (row["chosen"], row["rejected"]):
        tokens = torch.tensor([*prompt, *tokenizer.encode(answer), tokenizer.eos_token_id])
        own, theirs = (
            -F.cross_entropy(
                one(tokens[None]).logits[0, len(prompt) - 1 : -1].double(),
                tokens[len(prompt) :],
                reduction="sum",
            )
            for one in (network, reference)
        )
        yield own, own - theirs.detach(), len(tokens) - len(prompt)


def expected(job, kind="sigmoid", smoothing=0.0, sft=0.0, beta=0.1, reference=None, network=None):
    network = network or load(job["model_name_or_path"])
    reference = load(reference) if reference else copy.deepcopy(network)

    def loss_of(network, rows):
        total = chosen_total = chosen_tokens = 0
        for row in rows:
            (own, won, length), (_, lost, other_length) = log_ratios(network, reference, row)
            margin = beta * (won - lost)
            total += {
                "sigmoid": -(1 - smoothing) * F.logsigmoid(margin)
                - smoothing * F.logsigmoid(-margin),
                "hinge": F.relu(1 - margin),
                "ipo": (won / length - lost / other_length - 1 / (2 * beta)) ** 2,
            }[kind]
            chosen_total, chosen_tokens = chosen_total - own, chosen_tokens + length
        return total / len(rows) + sft * chosen_total / chosen_tokens

    rows = oracle.read_rows(job["dataset"])
    return oracle.train(
        **job, network=network, examples=rows, loss_of=loss_of, make_optimizer=torch.optim.SGD
    )


@pytest.fixture(scope="module")
def reference_run(job):
    return expected(job)


@on(DDP1, DDP3, ZERO2, ZERO3)
def test_it_follows_the_oracle_from_ln_2(train, job, reference_run, layout):
    outcome = outcome_of(train(layout, job, per_device_train_batch_size=2).output_dir)
    assert outcome.losses[0] == pytest.approx(math.log(2), abs=1e-7)
    assert_same(outcome, reference_run)


def test_it_does_so_unpacked_and_with_checkpointing(train, job, reference_run):
    run = train(DDP2, job, packing=False, gradient_checkpointing=True)
    assert_same(outcome_of(run.output_dir), reference_run)


@pytest.mark.parametrize(
    ("options", "arguments"),
    [
        ({"loss_type": "hinge"}, {"kind": "hinge"}),
        ({"loss_type": "IPO", "beta": 1.0}, {"kind": "ipo", "beta": 1.0}),
        ({"label_smoothing": 0.2}, {"smoothing": 0.2}),
        ({"loss_type": "sigmoid,sft", "loss_weights": "1,0.5"}, {"sft": 0.5}),
    ],
    ids=str,
)
def test_the_other_losses(train, job, options, arguments):
    job = job | {"max_steps": 3}
    assert_same(outcome_of(train(DDP2, job, **options).output_dir), expected(job, **arguments))


@pytest.mark.deepspeed
def test_a_resume_reuses_the_references(train, job, reference_run, tmp_path):
    job = job | {"output_dir": tmp_path / "out"}
    train(ZERO3, job, stop_after(1))
    assert "scoring the pairs" in train.output
    (tmp_path / "out/references.cache").unlink()
    train(DDP1, job, stop_after(3))
    assert "scoring the pairs" not in train.output
    assert_same(outcome_of(train(ZERO2, job).output_dir), reference_run)


@pytest.mark.deepspeed
def test_lora_on_a_model_with_dropout_follows_peft_across_resumes(train, job, tmp_path):
    job, out = job | LORA | {"max_steps": 3}, tmp_path / "out"
    start = train(DDP1, job, learning_rate=0, max_steps=1).output_dir
    network = peft.PeftModel.from_pretrained(
        load(job["model_name_or_path"]), start, is_trainable=True
    )
    wanted = expected(job, network=network)
    wanted.weights = peft.get_peft_model_state_dict(network)
    train(DDP2, job, stop_after(1), output_dir=out)
    train(ZERO3, job, output_dir=out)
    assert_same(outcome := adapter_outcome(out), wanted)
    assert outcome.losses[0] == pytest.approx(math.log(2), abs=1e-7)
    assert all(weight.any() for weight in outcome.weights.values())


@pytest.mark.parametrize(
    ("first", "second"),
    [(DDP1, DDP2), pytest.param(ZERO3, ZERO2, marks=[pytest.mark.deepspeed, pytest.mark.slow])],
    ids=str,
)
def test_bf16_follows_the_oracle_across_a_resume(
    train, job, reference_run, tmp_path, first, second
):
    """The tolerances are those of bf16 for every task."""
    job = job | {"precision": "bf16", "output_dir": tmp_path / "out"}
    train(first, job, stop_after(2))
    train(second, job)
    dstrain.export(tmp_path / "out", tmp_path / "master", dtype="fp32")
    outcome = outcome_of(tmp_path / "out", model_folder=tmp_path / "master")
    assert outcome.losses == pytest.approx(reference_run.losses, rel=2**-8)
    assert outcome.grad_norms == pytest.approx(reference_run.grad_norms, rel=5 * 2**-8)
    start = load(job["model_name_or_path"]).state_dict()
    updates = [
        torch.cat([(one.weights[name] - start[name]).flatten() for name in start])
        for one in (outcome, reference_run)
    ]
    assert torch.cosine_similarity(*updates, dim=0) > 0.98


@on(DDP1, ZERO3)
def test_a_longer_run_scores_its_new_pairs_with_the_starting_weights(train, job, tmp_path, layout):
    job = job | {"lr_scheduler_type": "constant", "max_steps": 3}
    train(layout, job, output_dir=tmp_path / "out", max_steps=1)
    longer = train(layout, job, output_dir=tmp_path / "out")
    assert "scoring the pairs" in train.output
    assert_same(outcome_of(longer.output_dir), outcome_of(train(DDP1, job).output_dir))


def test_a_run_killed_before_its_first_save_keeps_its_references(train, job, tmp_path):
    first = train(DDP1, job, max_steps=1).output_dir
    (tmp_path / "out").mkdir()
    (first / "references.cache").rename(tmp_path / "out/references.cache")
    train(DDP2, job, max_steps=1, output_dir=tmp_path / "out")
    assert "scoring the pairs" not in train.output


def test_a_stream_gives_the_same(train, job, reference_run):
    assert_same(outcome_of(train(DDP2, job, streaming=True).output_dir), reference_run)


@on(DDP2, ZERO3)
def test_another_reference(train, job, tmp_path, layout):
    job, other = job | {"max_steps": 2}, tiny.save_model(tmp_path / "other", seed=1)
    run = train(layout, job, ref_model=other)
    assert_same(outcome_of(run.output_dir), expected(job, reference=other))


@on(DDP1, ZERO3)
def test_rewards_in_training_and_from_eval(train, evaluate, job, tmp_path, layout):
    rows = tiny.preferences(7, seed=5)
    tests = tiny.write_rows(tmp_path / "test.jsonl", rows)
    run = train(layout, job, eval_dataset=tests, metric_for_best_model="rewards/accuracies")
    trained, start = load(run.output_dir), load(job["model_name_or_path"])
    with torch.no_grad():
        rewards = 0.1 * torch.tensor(
            [[x[1] for x in log_ratios(trained, start, row)] for row in rows]
        )
    margins = rewards[:, 0] - rewards[:, 1]
    wanted = {
        "eval_loss": -F.logsigmoid(margins).mean().item(),
        "eval_rewards/chosen": rewards[:, 0].mean().item(),
        "eval_rewards/rejected": rewards[:, 1].mean().item(),
        "eval_rewards/margins": margins.mean().item(),
        "eval_rewards/accuracies": (margins > 0).double().mean().item(),
    }
    scored = evaluate(
        layout, model_name_or_path=run.output_dir, eval_dataset=tests, precision="fp32"
    )
    for reported in (run.metrics, scored):
        assert {name: reported[name] for name in wanted} == pytest.approx(wanted, abs=1e-5)
    assert metrics(run.output_dir)[-1]["rewards/margins"] > 0


def test_its_learning_rate_defaults_to_a_millionth(train, job):
    options = {name: job[name] for name in ("model_name_or_path", "dataset")}
    folder = train(DDP1, options).output_dir
    assert metrics(folder)[0]["learning_rate"] == 1e-6
    assert json.loads((folder / "run.json").read_text())["options"]["task"] == "dpo"


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"train_on": "all"}, "--train_on is for causal_lm"),
        ({"task": "causal_lm", "beta": 0.2}, "--beta is for dpo"),
        ({"loss_type": "ipo", "label_smoothing": 0.1}, "is for --loss_type sigmoid"),
        ({"loss_weights": "1,2"}, "give one each"),
        ({"ref_model": "no/such/folder"}, "Set --ref_model"),
    ],
    ids=str,
)
def test_options_that_do_not_fit(train, job, options, message):
    with pytest.raises(UserError, match=message):
        train(DDP1, job, **options)
