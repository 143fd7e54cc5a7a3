"""Families with more than plain attention are packed, and learn what plain transformers does."""

import copy

import peft
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

from tests.models.families import plain
from tests.models.tasks.test_dpo import log_ratios
from tests.rig import families, oracle, tiny
from tests.rig.runs import DDP1, DDP2, ZERO2, ZERO3, assert_same, metrics, on

FAMILIES = [
    *("gpt_oss", "gemma2", "gemma4_text-shared_keys", "gemma3n_text", "llama4_text", "llama4"),
    *("qwen3_5_text", "qwen3_next", "lfm2", "granitemoehybrid", "nemotron_h", "falcon_h1"),
    *("jamba", "mamba", "falcon"),
]
PREFIX = "w1 w2 w3 w4 w5 w6 "
# The second step has one example, so one of two ranks runs a dummy batch beside it.
JOB = {"optim": "sgd", "learning_rate": 0.1, "weight_decay": 0.0, "max_steps": 3}
JOB |= {"global_batch_size": 8, "shuffle": False, "precision": "fp32"}
JOB |= {"per_device_train_batch_size": 2, "gradient_checkpointing": True}


def job_for(family, rows, tmp_path):
    rows = [row | {"prompt": PREFIX * (n % 3) + row["prompt"]} for n, row in enumerate(rows)]
    folder, model = families.save(family, tmp_path / "model"), families.build(family)
    # Gemma 3n and 4 do not scale their scores. At full size, rounding would reach the tolerance.
    for name, weight in model.state_dict().items():
        if family.startswith("gemma") and "q_norm" in name:
            weight *= 0.1
    model.save_pretrained(folder)
    return JOB | {
        "model_name_or_path": folder,
        "dataset": tiny.write_rows(tmp_path / "rows.jsonl", rows),
    }


def train_packed(train, layout, job, weights_of):
    folder = train(layout, job).output_dir
    assert "Forward    packed, chunked loss" in train.output
    assert "notice: this model" not in train.output
    losses, norms = ([line[key] for line in metrics(folder)] for key in ("loss", "grad_norm"))
    return oracle.Outcome(losses, norms, weights_of(folder))


def full(train, tmp_path, family, layout, **changes):
    job = job_for(family, tiny.pairs(9), tmp_path) | changes
    actual = train_packed(train, layout, job, lambda out: plain.load(family, out).state_dict())
    assert_same(actual, plain.train(plain.load(family, job["model_name_or_path"]), job))


def lora(train, tmp_path, family, layout):
    """Without checkpointing, the input of the first layer's mixer needs no gradient."""
    job = job_for(family, tiny.pairs(9), tmp_path)
    job |= {"use_peft": True, "lora_r": 3, "lora_alpha": 6, "gradient_checkpointing": False}
    start = train(DDP1, job, learning_rate=0, max_steps=1).output_dir
    network = plain.load_adapter(family, job["model_name_or_path"], start, is_trainable=True)
    expected = plain.train(network, job)
    expected.weights = peft.get_peft_model_state_dict(network, save_embedding_layers=False)
    actual = train_packed(
        train, layout, job, lambda out: load_file(out / "adapter_model.safetensors")
    )
    assert_same(actual, expected)


def dpo(train, tmp_path, family, layout):
    job = job_for(family, tiny.preferences(9), tmp_path)
    job |= {"router_aux_loss_coef": 0.0, "learning_rate": 0.01, "beta": 0.02}
    network = plain.load(family, job["model_name_or_path"])
    reference = copy.deepcopy(network)

    def loss_of(network, rows):
        ratios = (log_ratios(network, reference, row) for row in rows)
        return sum(-F.logsigmoid(0.02 * (won[1] - lost[1])) for won, lost in ratios) / len(rows)

    rows = oracle.read_rows(job["dataset"])
    expected = oracle.train(
        **job, network=network, examples=rows, loss_of=loss_of, make_optimizer=torch.optim.SGD
    )
    actual = train_packed(train, layout, job, lambda out: plain.load(family, out).state_dict())
    assert_same(actual, expected)


@pytest.mark.parametrize(
    "family",
    ["gpt_oss", "gemma4_text-shared_keys", "llama4_text", "granitemoehybrid-dense", "falcon"],
)
def test_a_family_is_packed(train, tmp_path, family):
    full(train, tmp_path, family, DDP1)


@on(ZERO3)
@pytest.mark.parametrize(("run", "family"), [(full, "qwen3_5_text"), (lora, "lfm2"), (dpo, "lfm2")])
def test_ranks_may_run_a_mixer_unequally_often(train, tmp_path, layout, run, family):
    run(train, tmp_path, family, layout)


@pytest.mark.slow
@on(DDP2, ZERO3)
@pytest.mark.parametrize("run", [full, lora, dpo])
@pytest.mark.parametrize("family", FAMILIES)
def test_every_kind_of_run_is_exact(train, tmp_path, layout, family, run):
    run(train, tmp_path, family, layout)


@pytest.mark.slow
@on(ZERO2)
def test_a_mixer_is_exact_without_checkpointing(train, tmp_path, layout):
    full(train, tmp_path, "qwen3_5_text", layout, gradient_checkpointing=False)


@pytest.mark.slow
@on(DDP1, ZERO3)
@pytest.mark.parametrize("family", FAMILIES)
def test_bf16_is_packed_too_and_follows_plain_transformers(train, tmp_path, layout, family):
    job = job_for(family, tiny.pairs(9), tmp_path) | {"precision": "bf16", "max_steps": 1}
    actual = train_packed(train, layout, job, lambda _: {})
    expected = plain.train(plain.load(family, job["model_name_or_path"]), job)
    assert actual.losses == pytest.approx(expected.losses, rel=2**-8)
    assert actual.grad_norms == pytest.approx(expected.grad_norms, rel=5 * 2**-8)


def test_samples_are_generated_between_packed_steps(train, tmp_path):
    rows = tiny.write_rows(tmp_path / "test.jsonl", tiny.pairs(3, seed=1))
    sampling = {"eval_dataset": rows, "eval_steps": 1, "eval_samples": 3, "max_new_tokens": 2}
    full(train, tmp_path, "lfm2", DDP1, **sampling)
