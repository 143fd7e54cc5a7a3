"""An export stops where its replies end, and has its source's files."""

import json
import re
from pathlib import Path

import pytest
import torch
import transformers

import dstrain
from tests.rig import families, tiny
from tests.rig.runs import DDP1, DDP2

ASK = [{"role": "user", "content": "Tide?"}]
CHAT = {"messages": [*ASK, {"role": "assistant", "content": "Noon."}]}
PAIR = {"prompt": "Tide?", "completion": " Noon."}
PREFERENCE = {"prompt": ASK} | {
    key: [{"role": "assistant", "content": key}] for key in ("chosen", "rejected")
}
TEMPLATE = (
    "{% for m in messages %}<open>{{ m.role }}:{{ m.content }}<close>{% endfor %}"
    "{% if add_generation_prompt %}<open>assistant:{% endif %}"
)
EOS, OPEN, CLOSE = 256, 257, 258


def base_model(folder, template=None, special=(), **config):
    tokenizer = tiny.byte_tokenizer(special, chat_template=template)
    sizes = {"vocab_size": len(tokenizer), "bos_token_id": None, "eos_token_id": EOS}
    return tiny.save_model(folder, tiny.llama_config(**sizes | config), tokenizer)


@pytest.fixture
def tune(train, tmp_path):
    def run(model, rows, layout=DDP1, **options):
        dataset = tiny.write_rows(tmp_path / "rows.jsonl", rows)
        usual = {"model_name_or_path": model, "dataset": dataset, "precision": "fp32"}
        return train(layout, usual | {"max_steps": 1, "global_batch_size": 2} | options).output_dir

    return run


def read(folder, name):
    return json.loads(Path(folder, name).read_text())


def stops_of(folder):
    """The tokenizer's stop token, and the list on which the two configs agree."""
    listed = read(folder, "generation_config.json")["eos_token_id"]
    assert transformers.AutoConfig.from_pretrained(folder).get_text_config().eos_token_id == listed
    return transformers.AutoTokenizer.from_pretrained(folder).eos_token_id, listed


def special_tokens(folder):
    added = transformers.AutoTokenizer.from_pretrained(folder).added_tokens_decoder.values()
    special = {token.content for token in added if token.special}
    in_rules = read(folder, "tokenizer.json")["added_tokens"]
    assert special == {token["content"] for token in in_rules if token["special"]}
    return special


def model_by_card(folder):
    code = re.search("```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    exec(code, names := {"name": str(folder)})
    return names["model"]


@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([CHAT, CHAT, PAIR], (CLOSE, [CLOSE, EOS])),
        ([PREFERENCE], (CLOSE, [CLOSE, EOS])),
        ([CHAT, PAIR, {"text": "High tide."}], (EOS, [EOS, CLOSE])),
        ([{"prompt": "<open>user:Tide?<close>", "completion": "Noon."}], (EOS, [EOS, CLOSE])),
    ],
    ids=["mostly chats", "preferences", "mostly text", "a formatted prompt"],
)
def test_the_tokenizers_eos_is_what_most_replies_end_in(tune, tmp_path, rows, expected):
    model = base_model(tmp_path / "base", TEMPLATE, ["<open>", "<close>"])
    assert stops_of(tune(model, rows)) == expected


@pytest.mark.parametrize("use_peft", [False, True])
def test_a_model_loaded_as_its_card_says_stops(tune, tmp_path, use_peft):
    options = {"chat_template_path": TEMPLATE, "added_tokens": "<open>,<close>"}
    options |= {"use_peft": use_peft, "max_steps": 40, "learning_rate": 0.02, "save_steps": 40}
    folder = tune(base_model(tmp_path / "base", tie_word_embeddings=False), [CHAT], **options)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(ASK, add_generation_prompt=True, return_tensors="pt")
    tokens = model_by_card(folder).generate(**prompt, max_new_tokens=12, do_sample=False)
    assert tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :]) == "Noon.<close>"
    if use_peft:
        dstrain.export(folder, folder := tmp_path / "merged", merge=True)
    assert stops_of(folder) == (CLOSE, [CLOSE, EOS])


def test_a_stop_of_the_source_that_now_ends_the_reasoning_is_dropped(tune, tmp_path):
    template = TEMPLATE.replace(":{{", ":{{ m.thinking ~ '<end>' if m.thinking }}{{")
    special = ["<open>", "<close>", "<end>"]
    model = base_model(tmp_path / "base", special=special, eos_token_id=[EOS, 259])
    assert stops_of(tune(model, [CHAT], chat_template_path=template)) == (CLOSE, [CLOSE, EOS])


def test_a_template_that_writes_the_eos_serves_the_same_prompts(tune, tmp_path):
    template = "\n {{ eos_token }}" + TEMPLATE
    model = base_model(tmp_path / "base", template, ["<open>", "<close>"])
    before, after = map(transformers.AutoTokenizer.from_pretrained, (model, tune(model, [CHAT])))
    assert after.eos_token == "<close>"
    assert after.apply_chat_template(ASK) == before.apply_chat_template(ASK)


def test_markers_are_special_and_what_a_reply_holds_is_not(tune, tmp_path):
    template = "Use <think> and <b>." + TEMPLATE
    rows = [{"messages": [*ASK, {"role": "assistant", "content": "<b>Noon."}]}]
    options = {"chat_template_path": template, "added_tokens": "<open>,<close>,<think>,<b>,<word>"}
    folder = tune(base_model(tmp_path / "base"), rows, **options)
    assert special_tokens(folder) == {"</s>", "<open>", "<close>"}


def test_another_models_template_keeps_its_visible_tokens(tune, tmp_path):
    donor = tiny.byte_tokenizer(["<open>", "<close>"], chat_template="{# <call> #}" + TEMPLATE)
    donor.add_tokens(["<call>"])
    donor.save_pretrained(tmp_path / "donor")
    folder = tune(base_model(tmp_path / "base"), [CHAT], chat_template_path=tmp_path / "donor")
    assert special_tokens(folder) == {"</s>", "<open>", "<close>"}
    assert "<call>" in transformers.AutoTokenizer.from_pretrained(folder).get_added_vocab()


UNTOUCHED = {
    "tokenizer.model": "pieces",
    "merges.txt": "#version: 0.2",
    "preprocessor_config.json": '{"size": 8}',
    "audio_tokenizer/config.json": "{}",
    "LICENSE": "Terms.",
}
OF_THE_OLD_TEMPLATE = {
    "chat_template.json": '{"chat_template": "old"}',
    "processor_config.json": '{"chat_template": "old", "patch_size": 4}',
    "special_tokens_map.json": '{"eos_token": "</s>"}',
    "added_tokens.json": '{"</s>": 256}',
}
NEVER_CARRIED = (
    *("pytorch_model.bin", "pytorch_model.bin.index.json", "consolidated.safetensors"),
    *("params.json", "model.gguf", "onnx/config.json", "checkpoint-9/tokenizer.json", ".env"),
    *("trainer_state.json", "run.json", "metrics.jsonl", "run.yaml", "train.py", "README.md"),
)


@pytest.fixture
def crowded_model(tmp_path):
    model = base_model(tmp_path / "base")
    files = UNTOUCHED | OF_THE_OLD_TEMPLATE | dict.fromkeys(NEVER_CARRIED, "stale")
    for name, text in files.items():
        Path(model, name).parent.mkdir(exist_ok=True)
        Path(model, name).write_text(text)
    return model


def test_untouched_files_are_carried_and_stale_ones_are_not(tune, crowded_model, tmp_path):
    folder = tune(crowded_model, [PAIR], DDP2)
    kept = UNTOUCHED | OF_THE_OLD_TEMPLATE
    assert {name: (folder / name).read_text() for name in kept} == kept
    assert not set(NEVER_CARRIED) & set(read(folder, "run.json")["model_files"])
    assert stops_of(folder) == (EOS, EOS)

    (mine := tmp_path / "mine").mkdir()
    (mine / "LICENSE").write_text("My terms.")
    dstrain.export(folder, mine)
    assert (mine / "LICENSE").read_text() == "My terms."


def test_no_carried_file_contradicts_a_new_template(tune, crowded_model):
    options = {"chat_template_path": TEMPLATE, "added_tokens": "<open>,<close>"}
    folder = tune(crowded_model, [CHAT], **options)
    assert not (folder / "chat_template.json").exists()
    assert read(folder, "processor_config.json") == {"patch_size": 4}
    assert read(folder, "special_tokens_map.json") == {"eos_token": "<close>"}
    assert read(folder, "added_tokens.json") == {"</s>": EOS, "<open>": OPEN, "<close>": CLOSE}
    listed = read(folder, "tokenizer_config.json")["added_tokens_decoder"]
    assert (listed[str(CLOSE)]["content"], listed[str(CLOSE)]["special"]) == ("<close>", True)


def test_another_tokenizer_brings_its_own_files(tune, crowded_model, tmp_path):
    tiny.byte_tokenizer().save_pretrained(other := tmp_path / "other")
    (other / "spiece.model").write_text("other pieces")
    names = read(tune(crowded_model, [PAIR], tokenizer_name_or_path=other), "run.json")
    assert {"spiece.model", "preprocessor_config.json"} <= set(names["model_files"])
    assert not {"tokenizer.model", "merges.txt"} & set(names["model_files"])


def test_a_multimodal_adapters_card_loads_the_whole_model(tune, tmp_path):
    model = families.save("llama4", tmp_path / "base")
    rows = [{"messages": [{"role": role, "content": "w1 w2"} for role in ("user", "assistant")]}]
    options = {"use_peft": True, "lora_target_modules": "q_proj", "learning_rate": 0.05}
    folder = tune(model, rows, **options)
    dstrain.export(folder, merged := tmp_path / "merged", merge=True)
    assert stops_of(merged)[0] == read(merged, "config.json")["eos_token_id"][0] == 6
    base = families.auto_class("llama4").from_pretrained(model)
    ids = torch.tensor([[3, 8, 9, 6]])
    adapted, full = (model_by_card(one)(input_ids=ids).logits for one in (folder, merged))
    torch.testing.assert_close(adapted, full)
    assert not torch.allclose(adapted, base(input_ids=ids).logits, atol=1e-3)


def test_a_classifier_adapters_card_loads_its_head(tune, model, tmp_path):
    folder = tune(model, tiny.labelled(4), use_peft=True)
    dstrain.export(folder, merged := tmp_path / "merged", merge=True)
    ids = torch.tensor([[8, 9, 2]])
    adapted, full = (model_by_card(one)(input_ids=ids).logits for one in (folder, merged))
    torch.testing.assert_close(adapted, full)
