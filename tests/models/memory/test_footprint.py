"""What is traced and dealt beforehand, against what real tensors and the real feed come to."""

import dataclasses

import pytest
import torch
import transformers

from dstrain import RunConfig
from dstrain.checkpoint.runs.resume import Start
from dstrain.config.planning.advice import refusal
from dstrain.config.planning.batch import Batch
from dstrain.config.planning.choosing import choose
from dstrain.config.planning.facts import Machine, Position
from dstrain.models.memory import traced_footprint, tracing
from dstrain.workflows.finetune.inputs import open_inputs, settle_options
from tests.rig import tiny

LENGTH = 100


@pytest.fixture(autouse=True)
def trace_however_small(monkeypatch):
    monkeypatch.setattr(traced_footprint, "_WORTH_TRACING", 0)


def opened(folder, rows, config=None, auto=transformers.AutoModelForCausalLM, **options):
    model = tiny.save_model(folder / "model", config, auto=auto)
    asked = RunConfig(
        model_name_or_path=model, dataset=tiny.write_rows(folder / "rows.jsonl", rows), **options
    )
    inputs = open_inputs(settle_options(asked, Machine()), Machine())
    return inputs, inputs.plan_inputs(Start()).footprint


def saved_for_backward(model, loss):
    """Counted by autograd's own hooks, on real tensors."""
    weights, saved = {p.untyped_storage().data_ptr() for p in model.parameters()}, {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        total = loss()
    assert total.requires_grad
    return sum(size for address, size in saved.items() if address not in weights)


def test_three_traced_layers_stand_for_twelve_real_ones(tmp_path):
    config = tiny.llama_config(num_hidden_layers=12)
    inputs, found = opened(tmp_path, [{"text": " ".join(["w1"] * (LENGTH - 4))}], config)
    found._path = dataclasses.replace(found._path, recomputes=False)  # It would hide the hooks.
    traced = found.activations("fp32", casts_weights=False, casts_frozen=False)
    assert traced.untraced_because is None

    model = transformers.AutoModelForCausalLM.from_config(config)
    found._path.install(model)
    (example,) = next(inputs.corpus.training.draws(Position(), 1)).examples
    batch = found._path.collate([example], torch.device("cpu"))
    real = saved_for_backward(model, lambda: found._path.losses(model, batch, summed=True)[0])
    assert (traced.layers + traced.outside) * len(example) == pytest.approx(real, rel=0.05)
    assert traced.layer_inputs == 12 * config.hidden_size * 4
    assert found.weights.total == found.weights.trained == model.num_parameters()
    assert found.weights.layers == 12


def test_half_precision_and_lora(tmp_path):
    _, found = opened(tmp_path, tiny.pairs(5), use_peft=True, lora_r=2)
    full, cast, mixed = (
        found.activations(*mode)
        for mode in (("fp32", False, False), ("bf16", True, True), ("bf16", False, False))
    )
    assert cast.layers < 0.7 * full.layers
    assert mixed.weight_copies > cast.weight_copies == 0
    assert found.weights.trained == 2 * 2 * (2 * (35 + 40) + 2 * (35 + 8) + 3 * (35 + 47))


@pytest.mark.parametrize(
    ("rows", "config", "auto"),
    [
        (tiny.preferences(5), tiny.llama_config(), transformers.AutoModelForCausalLM),
        (tiny.labelled(5), tiny.bert_config(), transformers.AutoModel),
        (tiny.pairs(5), tiny.t5_config(), transformers.AutoModelForSeq2SeqLM),
    ],
    ids=["dpo", "classification", "seq2seq"],
)
def test_every_task_is_traced(tmp_path, rows, config, auto):
    traced = opened(tmp_path, rows, config, auto)[1].activations(
        "fp32", casts_weights=False, casts_frozen=False
    )
    assert traced.untraced_because is None
    assert traced.layers > traced.one_layer > traced.layer_inputs / 4 > 0


def test_a_model_that_cannot_be_traced_gets_a_rough_estimate(tmp_path, monkeypatch):
    monkeypatch.setattr(tracing, "_MOST_OPERATIONS", 10)
    traced = opened(tmp_path, tiny.pairs(5))[1].activations(
        "fp32", casts_weights=False, casts_frozen=False
    )
    assert traced.untraced_because == "the model cannot be traced: it takes too many operations"
    assert traced.layers > 0 and traced.logit_bytes(1) == 3 * 4 * 101


def test_attentions_dropout_keeps_no_scores_on_a_gpu(tmp_path):
    def kept(device, dropout):
        config = tiny.llama_config(attention_dropout=dropout)
        inputs, _ = opened(tmp_path, tiny.pairs(5), config)
        found = traced_footprint.TracedFootprint(inputs.spec, inputs.corpus, device)
        return found.activations("fp32", casts_weights=False, casts_frozen=False).layers

    assert kept("cuda", 0.1) == kept("cuda", 0.0) < kept("cpu", 0.1)


@pytest.mark.parametrize(("packing", "tokens"), [(True, 20 + 3 * 3 + 1), (False, 3 * 23)])
def test_a_load_counts_a_shared_prefix_once_and_padding_in_full(tmp_path, packing, tokens):
    rows = [{"prompt": " ".join(["w1"] * 20), "completion": f" w{n} w{n}"} for n in range(2, 5)]
    _, found = opened(tmp_path, rows, packing=packing)
    load = found.load(Batch(3, 3, 1, 1), total_steps=1)
    assert (load.first_step, load.tokens, load.micro_batches) == ((tokens, 9), 0, 1)
    assert found.load(Batch(3, 3, 1, 1), total_steps=2).tokens == tokens


def test_a_load_allows_for_a_short_last_step_that_is_one_full_micro_batch(tmp_path):
    rows = [{"text": f"w{n % 90} w{n // 90} w1 w2"} for n in range(2116)]
    _, found = opened(tmp_path, rows)
    assert found.load(Batch(20, 16, 2, 1), total_steps=106).tokens == 16 * 5


def test_a_stream_is_not_refused_for_lengths_that_it_may_never_have(tmp_path):
    options = {"streaming": True, "max_steps": 2, "per_device_train_batch_size": 100_000}
    inputs, _ = opened(tmp_path, tiny.pairs(5), **options, global_batch_size=100_000)
    plan_inputs = inputs.plan_inputs(Start())
    plan = choose(plan_inputs)
    assert not plan.memory.fits() and "rough, since every example" in str(plan.memory)
    assert refusal(plan, plan_inputs) is None
