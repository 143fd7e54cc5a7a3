"""`check` passes what is right, and names the cause of each fault that is planted."""

import json
import re
from functools import partial

import pytest
import transformers

from dstrain import UserError
from dstrain.cli import main
from tests.rig import tiny
from tests.rig.launch import flags
from tests.rig.runs import DDP1, DDP2, ZERO2, ZERO3, on
from tests.workflows.check import faults


@pytest.fixture
def check(pools, job, tmp_path):
    def run(layout, fault=None, rows=None, **changes):
        options = job | {"output_dir": tmp_path / "runs/out"} | layout.options | changes
        if rows:
            options["dataset"] = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        first, *others = pools[layout.ranks].call(faults.check_with, fault, options)
        assert all(other.findings[1:] == first.findings[1:] for other in others)
        assert not [*tmp_path.glob("runs"), *tmp_path.glob(".dstrain*")]
        return first

    return run


def failures(result):
    return {finding.name: finding.detail for finding in result.failures}


def not_applying(result):
    assert failures(result) == {}
    return {finding.name for finding in result.findings if finding.verdict == "n/a"} - {"ranks"}


def chats(count, seed):
    return [
        {"prompt": [{"role": "user", "content": row["prompt"]}], "completion": row["completion"]}
        for row in tiny.pairs(count, seed)
    ]


@on(DDP2, ZERO2, ZERO3)
def test_a_sound_run_passes(layout, check):
    precision = "bf16" if layout is ZERO2 else "fp32"
    assert not_applying(check(layout, precision=precision, ema_decay=0.9)) == set()


def test_a_run_too_large_for_these_ranks_is_checked_if_it_is_cut(check):
    with pytest.raises(UserError, match="does not fit in memory"):
        check(DDP1, memory_limit="100MiB")
    result = check(DDP1, memory_limit="100MiB", layers=1)
    assert not result.failures
    assert any(note.startswith("uncut, this run does not fit") for note in result.notes)


def test_dropout_and_lora_in_bf16_pass(check, tmp_path):
    model = tiny.save_model(tmp_path / "model", tiny.llama_config(attention_dropout=0.3))
    lora = {"use_peft": True, "lora_dropout": 0.3, "added_tokens": "<new>", "precision": "bf16"}
    assert not_applying(check(DDP1, model_name_or_path=model, warmup_steps=4, **lora)) == set()


def test_preferences_pass_on_a_mixture_of_experts(check, tmp_path):
    sizes = {"vocab_size": 101, "hidden_size": 16, "intermediate_size": 8, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 4}
    config = transformers.MixtralConfig(**sizes, **heads, router_aux_loss_coef=0.5)
    model, other = (
        tiny.save_model(tmp_path / name, config, seed=len(name)) for name in ("a", "bb")
    )
    losses = {"loss_type": "sigmoid,ipo,hinge,sft", "loss_weights": "9,0.1,3,1"}
    options = {"model_name_or_path": model, "ref_model": other, "label_smoothing": 0.1} | losses
    assert not_applying(check(DDP1, rows=tiny.preferences(12), **options)) == set()


@pytest.mark.parametrize(("labels", "use_peft"), [(("no", "yes"), True), ((0.5, 2.25), False)])
def test_a_classifier_passes_and_unmasked_padding_does_not(labels, use_peft, check, tmp_path):
    model = tiny.save_model(tmp_path / "model", tiny.bert_config(), auto=transformers.AutoModel)
    options = {"model_name_or_path": model, "rows": tiny.labelled(12, labels), "use_peft": use_peft}
    assert not_applying(check(DDP1, **options)) == {"stop token"}
    padded = check(DDP1, faults.unmasked_padding, packing=False, **options)
    assert "attention leaks" in failures(padded)["packing"]


def test_an_encoder_decoder_passes_with_one_layer(check, tmp_path):
    auto = transformers.AutoModelForSeq2SeqLM
    model = tiny.save_model(tmp_path / "model", tiny.t5_config(), auto=auto)
    assert not_applying(
        check(DDP1, model_name_or_path=model, layers=1, optim="lion", adam_epsilon=None)
    ) == {"update"}


def test_plain_text_has_no_template_and_no_replies(check):
    rows = [{"text": " ".join(tiny.WORDS)}]
    assert not_applying(check(DDP1, rows=rows, max_length=16)) == {"template", "stop token"}


def test_a_model_too_large_for_the_reference_is_cut(check, job, train, tmp_path):
    model = tiny.save_model(tmp_path / "model", tiny.llama_config(num_hidden_layers=5))
    adapter = train(DDP1, job, model_name_or_path=model, use_peft=True, max_steps=1).output_dir
    result = check(DDP1, faults.a_slow_machine, model_name_or_path=adapter)
    assert not_applying(result) == set()
    assert "cut to the first 2 of its 5 layers: the whole is too large" in result.notes[1]


@on(DDP2, ZERO3)
def test_a_gradient_that_is_scaled_wrongly(layout, check):
    found = failures(check(layout, partial(faults.scaled_gradient, 0.5)))
    assert found.keys() == {"gradient", "accumulation"}
    assert "scaled wrongly: it is 0.5 times the reference's, as if divided by" in found["gradient"]


def test_a_tenth_too_much_shows_in_bf16(check):
    found = failures(check(DDP1, partial(faults.scaled_gradient, 1.1), precision="bf16"))
    assert "scaled wrongly: it is 1.1 times" in found["gradient"]


@pytest.mark.parametrize(("precision", "only_in_training"), [("bf16", False), ("fp32", True)])
def test_attention_that_leaks(precision, only_in_training, check):
    fault = partial(faults.leaking_attention, only_in_training)
    found = failures(check(DDP1, fault, rows=tiny.pairs(23)[1::2], precision=precision))
    assert re.search("attention leaks between examples.*--packing false", found["packing"])
    assert "accumulation" not in found


@pytest.mark.parametrize("fault", [faults.optimizer_not_loaded, faults.optimizer_not_saved])
@on(DDP1, ZERO2)
def test_lost_optimizer_state(layout, fault, check):
    found = failures(check(layout, fault))
    assert found.keys() == {"resume"}
    assert found["resume"].startswith("optimizer state is lost")


@pytest.mark.parametrize(
    ("fault", "name", "cause"),
    [
        (faults.only_the_last_micro_batch, "accumulation", "the gradient is off by"),
        (faults.doubled_learning_rate, "update", "100% off what torch's AdamW makes"),
        (faults.stale_export, "export", "model.embed_tokens.weight, are not those"),
    ],
)
def test_other_faults(fault, name, cause, check):
    found = failures(check(DDP1, fault))
    assert found.keys() == {name}
    assert cause in found[name]


def test_a_stop_token_that_is_not_trained(check):
    # Rows of their own, so that no other test meets these examples in the cache.
    found = failures(check(DDP1, faults.masked_stop_token, rows=tiny.pairs(9, seed=901)))
    assert found.keys() == {"stop token"}
    assert "not trained in 9 of 9 replies: </s> or <|end|> follows the reply" in found["stop token"]
    assert "Raise --max_length" in failures(check(DDP1, max_length=11))["stop token"]


def test_the_export_stops_where_the_models_own_template_ends_a_turn(check):
    assert check(DDP1, rows=chats(9, seed=0)).passed
    cause = failures(check(DDP1, faults.lost_stop_tokens, rows=chats(9, seed=0)))["stop token"]
    assert "they end in <|end|>, but a server stops only at </s>" in cause


def test_tokens_that_are_not_those_served(check):
    cause = failures(check(DDP1, faults.extra_first_token, rows=chats(9, seed=902)))["template"]
    assert re.search(r"line 1: from token 1, training has '<\|system.* has '<\|user", cause)


def test_an_export_that_has_lost_its_template(check):
    cause = failures(check(DDP1, faults.lost_chat_template, rows=chats(9, seed=0)))["template"]
    assert "the exported tokenizer cannot make a prompt" in cause


def test_a_new_adapters_tiny_gradients_are_held_to_their_own_size(check):
    found = check(DDP1, faults.no_gradient_for_lora_a, use_peft=True, learning_rate=1e-6)
    assert "lora_A" in failures(found)["accumulation"]


def test_the_command_exits_0_only_if_all_agree(pools, job, tmp_path):
    command = ["check", *flags(job | {"output_dir": tmp_path / "out", "eval_on_start": False})]
    assert pools[2].call(main, [*command, "--save_steps", "1"]) == [0, 0]
    for text in ("check has no use for --save_steps", "Compilers", "all 2 answer over gloo"):
        assert text in pools[2].output
    assert re.search(r"\ngradient +pass .*\n(.*\n)*The run agrees", pools[2].output)
    assert pools[1].call(main, [*command, "--max_length", "11", "--json"]) == [1]
    assert json.loads(pools[1].output.splitlines()[-1])["passed"] is False
    assert not list(tmp_path.iterdir())
