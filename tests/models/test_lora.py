import json

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dstrain
from dstrain import UserError
from tests.rig import oracle, tiny
from tests.rig.adapters import TOKENS, adapter_outcome, expected
from tests.rig.runs import (
    DDP1,
    DDP2,
    ZERO1,
    ZERO2,
    ZERO3,
    ZERO3_OFFLOAD,
    assert_same,
    on,
    stop_after,
)

CAUSAL = transformers.AutoModelForCausalLM


@pytest.fixture(scope="module")
def job(sgd_job):
    return sgd_job | {"use_peft": True, "lora_r": 3, "lora_alpha": 6}


@on(DDP2, ZERO1, ZERO2, ZERO3, ZERO3_OFFLOAD)
def test_it_follows_the_oracle_with_gradient_checkpointing(train, job, layout):
    run = train(layout, job, gradient_checkpointing=True, per_device_train_batch_size=2)
    outcome = adapter_outcome(run.output_dir)
    assert_same(outcome, expected(train, job))
    assert len(outcome.weights) == 2 * 7 * 2
    assert all(weight.any() for weight in outcome.weights.values())


@on(DDP2, ZERO3)
@pytest.mark.parametrize(
    "variant",
    [
        {"use_dora": True},
        {"use_rslora": True, "lora_target_modules": "q_proj,v_proj"},
        {"lora_modules_to_save": "lm_head"},
        {"lora_target_modules": "embed_tokens,lm_head,q_proj"},
    ],
    ids=lambda variant: "-".join(variant),
)
def test_a_variant_follows_the_oracle_and_merges(train, job, tmp_path, layout, variant):
    folder = train(layout, job | variant).output_dir
    assert_same(adapter_outcome(folder), expected(train, job | variant))
    dstrain.export(folder, tmp_path / "merged", merge=True)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    merged = CAUSAL.from_pretrained(tmp_path / "merged")
    torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits)


def test_transposed_layers_and_added_tokens_merge(train, job, tmp_path):
    config = transformers.GPT2Config(vocab_size=101, n_embd=16, n_layer=1, n_head=2)
    model = tiny.save_model(tmp_path / "gpt2", config)
    folder = train(
        DDP1, job, model_name_or_path=model, use_dora=True, added_tokens="<new>"
    ).output_dir
    dstrain.export(folder, tmp_path / "merged", merge=True)
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder).eval()
    tokens = torch.tensor([[9, 101, 11]])
    torch.testing.assert_close(
        CAUSAL.from_pretrained(tmp_path / "merged")(tokens).logits, adapted(tokens).logits
    )


@pytest.mark.deepspeed
def test_it_resumes_across_layouts(train, job, tmp_path):
    job = job | {"lora_modules_to_save": "lm_head"}
    train(ZERO3, job, stop_after(1), output_dir=tmp_path / "out")
    train(DDP1, job, stop_after(2), output_dir=tmp_path / "out")
    train(ZERO2, job, output_dir=tmp_path / "out")
    assert_same(adapter_outcome(tmp_path / "out"), expected(train, job))
    train(DDP1, job, output_dir=tmp_path / "out")
    assert "there is nothing to do" in train.output


@on(DDP2, ZERO3)
def test_training_goes_on_from_an_adapter(train, evaluate, job, sgd_job, layout):
    first = train(DDP1, job | {"use_dora": True}, eval_dataset=job["dataset"])
    base = CAUSAL.from_pretrained(job["model_name_or_path"])
    network = peft.PeftModel.from_pretrained(base, first.output_dir, is_trainable=True)
    wanted = oracle.train(**job, network=network, make_optimizer=torch.optim.SGD)
    wanted.weights = peft.get_peft_model_state_dict(network)
    second = train(layout, sgd_job, model_name_or_path=first.output_dir)
    assert_same(adapter_outcome(second.output_dir), wanted)
    scored = evaluate(
        layout, model_name_or_path=first.output_dir, eval_dataset=job["dataset"], precision="fp32"
    )
    assert scored["eval_loss"] == pytest.approx(first.metrics["eval_loss"], abs=1e-5)
    with pytest.raises(UserError, match="--lora_r is 4, but the adapter has 3"):
        train(layout, job, model_name_or_path=first.output_dir, lora_r=4)


@on(DDP2, ZERO3)
@pytest.mark.parametrize("task", ["dpo", "classification", "seq2seq"])
def test_every_task_trains_an_adapter_on_any_layout(train, evaluate, job, tmp_path, layout, task):
    auto, config, rows = {
        "dpo": (CAUSAL, None, tiny.preferences(23)),
        "classification": (
            transformers.AutoModelForMaskedLM,
            tiny.bert_config(),
            tiny.labelled(23),
        ),
        "seq2seq": (transformers.AutoModelForSeq2SeqLM, tiny.t5_config(), tiny.pairs(23)),
    }[task]
    model = tiny.save_model(tmp_path / "model", config, auto=auto)
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    job = job | {
        "model_name_or_path": model,
        "dataset": file,
        "eval_dataset": file,
        "disable_dropout": True,
    }
    run = train(layout, job, gradient_checkpointing=True)
    assert_same(adapter_outcome(run.output_dir), adapter_outcome(train(DDP1, job).output_dir))
    dstrain.export(run.output_dir, tmp_path / "merged", merge=True)
    common = {"eval_dataset": file, "precision": "fp32"} | (
        {"ref_model": model} if task == "dpo" else {}
    )
    for folder in (run.output_dir, tmp_path / "merged"):
        scored = evaluate(DDP1, model_name_or_path=folder, **common)
        assert scored["eval_loss"] == pytest.approx(run.metrics["eval_loss"], abs=1e-5)
    if task == "classification":
        labels = json.loads((tmp_path / "merged/config.json").read_text())["id2label"]
        adapted = peft.AutoPeftModelForSequenceClassification.from_pretrained(
            run.output_dir, num_labels=len(labels)
        )
        merged = transformers.AutoModelForSequenceClassification.from_pretrained(
            tmp_path / "merged"
        )
        torch.testing.assert_close(merged(TOKENS).logits, adapted(TOKENS).logits)


def test_freezing_reaches_into_the_adapter(train, job):
    weights = adapter_outcome(train(DDP2, job, freeze="model.layers.0").output_dir).weights
    moved = {
        name.split(".")[4] for name, weight in weights.items() if "lora_B" in name and weight.any()
    }
    assert moved == {"1"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"lora_target_modules": "q_proj,v_porj"}, "no module v_porj; did you mean v_proj"),
        ({"lora_target_modules": "mlp"}, "peft refuses"),
        ({"use_peft": False}, "is for LoRA"),
        ({"from_scratch": True}, "keep one"),
    ],
    ids=str,
)
def test_mistakes(train, job, options, message):
    with pytest.raises(UserError, match=message):
        train(DDP2, job, **options)


def test_there_must_be_an_adapter_to_merge(train, sgd_job, tmp_path):
    with pytest.raises(UserError, match="has no adapter to merge"):
        dstrain.export(train(DDP1, sgd_job, max_steps=1).output_dir, tmp_path / "m", merge=True)


def test_an_adapter_with_another_number_of_classes_loads_again(train, evaluate, job, tmp_path):
    auto = transformers.AutoModelForSequenceClassification
    model = tiny.save_model(tmp_path / "model", tiny.bert_config(num_labels=2), auto=auto)
    file = tiny.write_rows(tmp_path / "rows.jsonl", tiny.labelled(9))
    run = train(DDP1, job, model_name_or_path=model, dataset=file, eval_dataset=file)
    scored = evaluate(DDP1, model_name_or_path=run.output_dir, eval_dataset=file, precision="fp32")
    assert scored["eval_loss"] == pytest.approx(run.metrics["eval_loss"], abs=1e-5)


def test_an_adapter_that_has_no_place_in_its_model_is_refused(train, job, sgd_job):
    file = train(DDP1, job, max_steps=1).output_dir / "adapter_model.safetensors"
    save_file(
        {key.replace("layers", "blocks"): one.clone() for key, one in load_file(file).items()}, file
    )
    with pytest.raises(UserError, match="has no place for"):
        train(DDP1, sgd_job, model_name_or_path=file.parent)


def test_tokens_added_into_spare_rows_are_trained(train, job, tmp_path):
    model = tiny.save_model(tmp_path / "model", tiny.llama_config(vocab_size=110))
    run = train(DDP1, job, model_name_or_path=model, added_tokens="<new>", max_steps=1)
    assert "base_model.model.model.embed_tokens.weight" in adapter_outcome(run.output_dir).weights
