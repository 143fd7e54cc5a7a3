"""LoRA on a base model, which has never seen the tokens that mark a chat's turns."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import dstrain
from dstrain.checkpoint.runs.resume import Start
from dstrain.config.planning.facts import Machine
from dstrain.data import cache
from dstrain.models.source import ModelSource
from dstrain.models.untrained import untrained_tokens
from dstrain.workflows.finetune.inputs import open_inputs, settle_options
from tests.rig import families, tiny
from tests.rig.adapters import (
    CAUSAL,
    LORA,
    adapter_outcome,
    assert_merges,
    expected,
    load_adapter,
    trained_by_peft,
)
from tests.rig.runs import DDP1, DDP2, ZERO1, ZERO2, ZERO3, assert_same, on, stop_after

EOS, USER, END, WORD = 2, 3, 6, 40
PADDING = [101, 102, 103]


def base_model(folder, config=None, untrained=(EOS,), noise=0.003):
    """Some rows of the head are those of the vocabulary's padding, up to noise."""
    torch.manual_seed(0)
    network = CAUSAL.from_config(config or tiny.llama_config(vocab_size=104))
    head, rows = network.get_output_embeddings().weight.data, [*untrained, *PADDING]
    head[rows] = head[-1] + noise * torch.randn(len(rows), head.shape[1])
    network.save_pretrained(folder)
    tiny.word_tokenizer().save_pretrained(folder)
    return str(folder)


def untied():
    return tiny.llama_config(vocab_size=104, tie_word_embeddings=False)


def rows_in(folder):
    return json.loads((folder / "adapter_config.json").read_text())["trainable_token_indices"]


def found_in(model, used):
    source = ModelSource.open(dstrain.RunConfig(model_name_or_path=model))
    with torch.device("meta"):
        network = CAUSAL.from_config(source.config)
    return untrained_tokens(network, source, used)


def opened(job, **options):
    return open_inputs(settle_options(dstrain.RunConfig(**job | options), Machine()), Machine())


def planned(job, **options):
    return opened(job, **options).plan_inputs(Start()).footprint.weights


@pytest.fixture
def job(sgd_job, tmp_path):
    model = base_model(tmp_path / "base", untrained=(EOS, WORD))
    return sgd_job | LORA | {"model_name_or_path": model, "max_steps": 3}


def test_a_row_is_untrained_if_it_is_zero_or_like_an_unused_one(tmp_path):
    network = CAUSAL.from_pretrained(base_model(tmp_path, untied(), untrained=(EOS, END, WORD)))
    embedding = network.get_input_embeddings().weight.data
    embedding[USER] = 1e-21
    embedding[4] = embedding[90]
    embedding[5] = 0.7 * embedding[91] + 0.3 * embedding[5]  # a synonym is still a token of its own
    network.bfloat16().save_pretrained(tmp_path, max_shard_size="10KB")
    (tmp_path / "model.safetensors").unlink(missing_ok=True)
    assert found_in(str(tmp_path), set(range(80)) - {END}) == [EOS, USER, 4, WORD]


def test_the_padding_tokens_zero_embedding_is_no_fault(tmp_path):
    config = tiny.llama_config(pad_token_id=EOS, tie_word_embeddings=False)
    assert found_in(tiny.save_model(tmp_path, config), range(101)) == []


@pytest.mark.hub
@pytest.mark.slow
@pytest.mark.parametrize(("variant", "untrained"), [("", [1, 2]), ("-Instruct", [])])
def test_smollm2s_markers_are_untrained_only_in_the_base_model(variant, untrained):
    name = f"HuggingFaceTB/SmolLM2-135M{variant}"
    ModelSource.open(dstrain.RunConfig(model_name_or_path=name)).fetch_weights()
    assert found_in(name, [0, 1, 2, *range(300, 10_000)]) == untrained


def check_against_peft(train, job, layout, **options):
    folder = train(layout, job, per_device_train_batch_size=2, **options).output_dir
    assert "have an untrained embedding or head row: </s> w33" in train.output
    assert "chunked loss" in train.output
    assert_same(adapter_outcome(folder), expected(train, job))
    merged = assert_merges(job["model_name_or_path"], folder)
    before = CAUSAL.from_pretrained(job["model_name_or_path"])
    assert merged.config.tie_word_embeddings == before.config.tie_word_embeddings
    has_moved = (merged.lm_head.weight != before.lm_head.weight).any(dim=1)
    assert has_moved.nonzero().flatten().tolist() == [EOS, WORD]


@on(ZERO3)
def test_tied_rows_follow_peft_and_merge(train, job, layout):
    check_against_peft(train, job, layout, gradient_checkpointing=True)


@pytest.mark.slow
@on(DDP2, ZERO1, ZERO2, ZERO3)
@pytest.mark.parametrize("family", ["mistral", "gemma2", "phi", "cohere"])
def test_rows_follow_peft_and_merge_on_each_kind_of_head(train, job, tmp_path, layout, family):
    """Untied; tied, scaled and capped; with a bias; with scaled logits."""
    config = families.config(family, vocab_size=104, attn_logit_softcapping=None)
    model = base_model(tmp_path / family, config, untrained=(EOS, WORD))
    check_against_peft(train, job | {"model_name_or_path": model}, layout)


@pytest.mark.deepspeed
@pytest.mark.slow
def test_untied_rows_resume_on_other_layouts_and_train_on(train, job, tmp_path):
    base, out = base_model(tmp_path / "untied", untied()), tmp_path / "out"
    job = job | {"model_name_or_path": base}
    train(ZERO3, job, stop_after(1), output_dir=out)
    train(DDP2, job, stop_after(2), output_dir=out)
    train(ZERO2, job, output_dir=out)
    assert rows_in(out) == {"model.embed_tokens": [EOS], "lm_head": [EOS]}
    assert_same(adapter_outcome(out), expected(train, job))
    assert_merges(base, out)
    further = train(ZERO3, job, model_name_or_path=out).output_dir
    wanted = trained_by_peft(load_adapter(base, out, is_trainable=True), job)
    assert_same(adapter_outcome(further), wanted)


@pytest.mark.parametrize("task", ["causal_lm", "dpo"])
def test_the_datas_tokens_are_found_in_the_cache_a_block_at_a_time(
    job, tmp_path, monkeypatch, task
):
    monkeypatch.setattr(cache, "_VALUES_SCANNED_AT_ONCE", 30)
    rows = [
        {"prompt": f"w{n}", "chosen": f" w{n + 20}", "rejected": f" w{n + 40}"} for n in range(9)
    ]
    if task == "causal_lm":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
    words = " ".join(text for row in rows for text in row.values())
    inputs = opened(job, dataset=tiny.write_rows(tmp_path / "rows.jsonl", rows))
    assert inputs.spec.token_ids == {EOS, *tiny.word_tokenizer().encode(words)}


def test_a_stream_trains_the_markers_that_it_has_yet_to_meet(train, job, tmp_path):
    turns = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]
    rows = [{"prompt": "w1", "completion": " w2"}] * 300 + [{"messages": turns}]
    options = {
        "model_name_or_path": base_model(tmp_path / "chat", untrained=(EOS, END)),
        "dataset": tiny.write_rows(tmp_path / "stream.jsonl", rows),
        "streaming": True,
        "max_steps": 1,
    }
    assert rows_in(train(DDP1, job | options).output_dir)["lm_head"] == [EOS, END]


@pytest.mark.parametrize(
    ("options", "modules"),
    [
        ({"freeze": "model.embed_tokens,lm_head"}, []),
        ({"lora_modules_to_save": "lm_head"}, []),
        ({"lora_modules_to_save": "embed_tokens"}, ["lm_head"]),
    ],
    ids=str,
)
def test_rows_give_way_to_what_the_options_ask(train, job, options, modules):
    folder = train(DDP1, job | options, max_steps=1).output_dir
    assert list(rows_in(folder) or ()) == modules
    assert_merges(job["model_name_or_path"], folder)


@pytest.mark.parametrize("options", [{}, {"added_tokens": "<new>"}], ids=str)
def test_the_plan_counts_all_that_is_trained(train, job, tmp_path, options):
    job = job | options | {"model_name_or_path": base_model(tmp_path / "untied", untied())}
    saved = load_file(train(DDP1, job, max_steps=1).output_dir / "adapter_model.safetensors")
    assert any("lm_head" in key for key in saved)
    assert planned(job).trained == sum(weight.numel() for weight in saved.values())


def test_without_the_weights_the_plan_counts_every_added_token_in_the_data(job, tmp_path):
    frozen = planned(job, freeze="model.embed_tokens,lm_head").trained
    (tmp_path / "base/model.safetensors").unlink()
    width = transformers.AutoConfig.from_pretrained(tmp_path / "base").hidden_size
    assert planned(job).trained == frozen + width
