"""How the keys of another trainer's run file are read. The files and rows are model-written."""

import json
import os
import subprocess
import sys
from unittest import mock

import pytest
import yaml

from dstrain import RunConfig, UserError
from dstrain.cli import main
from dstrain.config.dialects.accelerate import as_launched
from dstrain.config.dialects.recognising import DIALECTS
from dstrain.config.dialects.table import Renamed
from dstrain.config.flags import Parser
from dstrain.config.run_file import as_config
from tests.rig import data, tiny
from tests.rig.runs import ROOT

TRL = {"model_name_or_path": "m", "dataset_name": "rows", "attn_implementation": "sdpa"}
AXOLOTL = {"base_model": "m", "datasets": [{"path": "rows", "type": "alpaca"}]}
FACTORY = {"model_name_or_path": "m", "stage": "sft", "dataset": "rows.jsonl"}
V1 = {"model": "m", "template": "qwen3_nothink", "train_dataset": "rows.jsonl"}


@pytest.fixture
def read(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def read(keys, *flags):
        (tmp_path / "run.yaml").write_text(yaml.safe_dump(keys))
        (parser := Parser("train", None)).add_run_options()
        return parser.parse_run(["run.yaml", *flags])[0]

    return read


@pytest.mark.parametrize("name", DIALECTS)
def test_a_table_names_only_real_options(name):
    dialect = DIALECTS[name]
    renamed = {key.option for key in dialect.keys.values() if isinstance(key, Renamed)}
    assert renamed <= RunConfig.model_fields.keys()
    assert dialect.defaults.keys() <= dialect.keys.keys()


def test_the_manuals_page_is_that_of_the_tables():
    made = subprocess.run([sys.executable, ROOT / "docs/make_run_files.py"], capture_output=True)
    assert made.stdout == (ROOT / "docs/run-files.md").read_bytes()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (TRL, {"num_train_epochs": 3, "per_device_train_batch_size": 8, "lora_dropout": 0}),
        (
            TRL | {"use_peft": True},
            {"lora_dropout": 0.05, "lora_target_modules": ("peft-default",)},
        ),
        (TRL | {"packing": True, "gradient_accumulation_steps": 2}, {"tokens_per_step": 16384}),
        (TRL | {"assistant_only_loss": True}, {"train_on": "assistant"}),
        (TRL | {"completion_only_loss": False}, {"train_on": "all"}),
        (
            TRL | {"eval_strategy": "steps", "logging_steps": 7},
            {"eval_steps": 7, "eval_dataset": "rows"},
        ),
        (
            TRL | {"eval_strategy": "no", "eval_steps": 7},
            {"eval_steps": None, "eval_dataset": None},
        ),
        (TRL | {"fsdp": "shard_grad_op offload auto_wrap"}, {"ds_config": "zero2_offload"}),
        (
            TRL | {"fsdp": True, "fsdp_config": {"reshard_after_forward": False}},
            {"ds_config": "zero2"},
        ),
        (TRL | {"loss_type": "ipo"}, {"task": "dpo", "loss_type": ("ipo",)}),
        (TRL | {"loss_type": "simpo"}, {"task": "simpo", "cpo_alpha": 1}),
        (TRL | {"lr_scheduler_type": "constant", "warmup_steps": 5}, {"warmup_steps": 0}),
        (TRL | {"report_to": ["swanlab", "mlflow"]}, {"report_to": ("mlflow",)}),
        (
            TRL | {"global_batch_size": 6},
            {"global_batch_size": 6, "gradient_accumulation_steps": None},
        ),
        (
            TRL | {"reward_funcs": ["think_format_reward", "a.b.f"], "max_prompt_length": 9},
            {"reward_funcs": ("trl.rewards:think_format_reward", "a.b:f"), "max_length": 9},
        ),
        (AXOLOTL, {"max_length": 512, "lr_scheduler_type": "cosine", "warmup_ratio": 0.03}),
        (AXOLOTL | {"warmup_steps": 0}, {"warmup_ratio": 0}),
        (AXOLOTL | {"val_set_size": 200, "evals_per_epoch": 1}, {"eval_strategy": "epoch"}),
        (AXOLOTL | {"batch_size": 8, "micro_batch_size": 2}, {"gradient_accumulation_steps": 4}),
        (AXOLOTL | {"cosine_min_lr_ratio": 0.1}, {"lr_scheduler_kwargs": {"min_lr_rate": 0.1}}),
        (AXOLOTL | {"wandb_project": "p"}, {"report_to": ("wandb",), "wandb_project": "p"}),
        (
            AXOLOTL | {"adapter": "lora", "lora_model_dir": "a", "lora_r": 2},
            {"model_name_or_path": "a"},
        ),
        (
            AXOLOTL
            | {"rl": "grpo", "trl": {"beta": 0.04, "reward_funcs": ["r.f"], "use_vllm": True}},
            {"task": "grpo", "beta": 0.04, "reward_funcs": ("r:f",)},
        ),
        (FACTORY, {"learning_rate": 5e-5, "use_peft": True, "lora_r": 8, "max_length": 2048}),
        (
            FACTORY | {"lora_rank": 32, "quantization_bit": 4},
            {"lora_alpha": 64, "load_in_4bit": True},
        ),
        (FACTORY | {"stage": "dpo", "pref_loss": "simpo"}, {"task": "simpo", "beta": 0.1}),
        (FACTORY | {"mask_history": True}, {"train_on": "last_turn"}),
        (V1, {"learning_rate": 1e-4, "weight_decay": 0.01, "lr_scheduler_type": "constant"}),
        (V1, {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 1}),
        (
            V1 | {"global_batch_size": 8},
            {"global_batch_size": 8, "gradient_accumulation_steps": None},
        ),
        (
            V1 | {"batching_strategy": "dynamic_padding_free", "micro_batch_size": 2},
            {"tokens_per_step": 4096, "tokens_per_rank": True},
        ),
        (
            V1 | {"batching_strategy": "dynamic_batching", "global_batch_size": 4},
            {"tokens_per_step": 8192, "tokens_per_rank": False, "global_batch_size": None},
        ),
        (
            V1 | {"peft_config": {"name": "lora", "r": 4}, "quant_config": {"name": "bnb"}},
            {"lora_r": 4, "lora_alpha": 16, "lora_dropout": 0.05, "load_in_4bit": True},
        ),
        (
            V1 | {"dist_config": {"name": "fsdp2", "reshard_after_forward": False, "cp_size": 2}},
            {"ds_config": "zero2", "sequence_parallel_size": 2},
        ),
    ],
)
def test_keys_become_options(read, keys, expected):
    options = read(keys)
    assert {name: getattr(options, name) for name in expected} == expected


def test_keys_of_no_effect_are_listed_in_one_notice(read, capsys):
    read(TRL | {"use_liger_kernel": True, "hub_model_id": "x", "lora_r": 4, "hub_token": "hf_x"})
    (line,) = [line for line in capsys.readouterr().err.splitlines() if "left out" in line]
    listed = set(line.rpartition(": ")[2].split(", "))
    assert listed == {
        "attn_implementation",
        "use_liger_kernel",
        "hub_model_id",
        "lora_r",
        "hub_token",
    }


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (TRL | {"sync_ref_model": True, "rpo_alpha": 1}, "(?s)rpo_alpha: .*sync_ref_model: "),
        (TRL | {"loss_type": "dft"}, "loss_type: dstrain has no dft"),
        (TRL | {"lerning_rate": 1}, "no such key of TRL; did you mean learning_rate"),
        (TRL | {"min_length": 1}, "no such key of TRL\n"),
        (TRL | {"bf16": "maybe"}, "bf16: 'maybe' should be a valid boolean"),
        (AXOLOTL | {"plugins": ["my.Plugin"]}, "my.Plugin is code for Axolotl"),
        (AXOLOTL | {"datasets": [{"path": "x", "type": "jeopardy"}]}, "dstrain has no jeopardy"),
        (AXOLOTL | {"datasets": "rows"}, "datasets: 'rows' should be a valid list"),
        (AXOLOTL | {"datasets": [{"path": "x", "train_on_eos": "last"}]}, "datasets.train_on_eos"),
        (FACTORY | {"stage": "ppo"}, "stage: dstrain has no ppo"),
        (FACTORY | {"dataset": "identity"}, "identity is not in data/dataset_info.json"),
        (FACTORY | {"template": "vicuna"}, "template: dstrain has no vicuna"),
        (FACTORY | {"dataset_dir": "REMOTE:a/b"}, "dataset_dir: download that repository"),
        (V1 | {"peft_config": {"name": "freeze"}}, "peft_config.name: dstrain has no freeze"),
        (V1 | {"dist_config": {"name": "deepspeed"}}, "dist_config.config_file: None should"),
        (V1 | {"train_dataset": "a/b/list.yaml"}, "a/b/list.yaml is not a file"),
        ({"distributed_type": "FSDP"}, "is a config of accelerate"),
    ],
)
def test_what_would_change_the_result_is_refused(read, keys, message):
    with pytest.raises(UserError, match=message):
        read(keys)


def test_a_file_of_dstrains_own_options_keeps_dstrains_defaults(read, capsys):
    both = {"model_name_or_path": "m", "dataset_name": "rows"}
    assert read(both) == RunConfig(model_name_or_path="m", dataset="rows")
    assert "add --dialect trl" in capsys.readouterr().err
    assert read(both, "--dialect", "trl").num_train_epochs == 3
    with pytest.raises(UserError, match="--attn_implementation is not an option; TRL's does not"):
        read({"dataset": "rows", "attn_implementation": "sdpa"})


def test_flags_win_in_either_trainers_words(read):
    options = read(AXOLOTL | {"sample_packing": True}, "--sequence-len", "64", "--dataset", "x")
    assert (options.tokens_per_step, options.dataset) == (64, "x")
    options = read(AXOLOTL | {"sample_packing": True}, "--global_batch_size", "4")
    assert (options.tokens_per_step, options.global_batch_size) == (None, 4)
    assert not read(AXOLOTL | {"hub_model_id": "x"}, "--push_to_hub", "false").hub_model_id


def test_trls_command_needs_one_word_changed(tmp_path):
    (tmp_path / "run.yaml").write_text("dataset_name: rows\n")
    with mock.patch("dstrain.cli.train.run", return_value=0) as run:
        flags = ["--config", str(tmp_path / "run.yaml"), "--eval_strategy", "no", "--do_train"]
        assert main(["kto", *flags, "--max_seq_length", "9"]) == 0
    options = run.call_args.args[0]
    assert (options.task, options.num_train_epochs, options.max_length) == ("kto", 3, 9)


@pytest.mark.parametrize(
    ("flag", "answer"),
    [
        ("zero_stage", "give --ds_config zero1, zero2 or zero3"),
        ("attn_implementation", "does not change what is learnt, so leave it out"),
        ("effective_batch_size", "give --global_batch_size"),
        ("cutoff_len", "is --max_length"),
        ("sample_packing", "becomes --tokens_per_step"),
        ("use_galore", "dstrain has no such optimizer"),
        ("warmup_step", "did you mean --warmup_steps?"),
        ("learningrate", "did you mean --learning_rate?"),
        ("min_steps", "--min_steps is not an option\n"),
        ("lora_bias", "--lora_bias is not an option\n"),
    ],
)
def test_another_trainers_flag_is_answered(flag, answer, capsys):
    assert main(["plan", f"--{flag}", "3", "--model_name_or_path", "m"]) == 2
    assert answer in capsys.readouterr().err


def examples_of(options):
    names = ("alpaca_prompt", "wrap_in_chat_template", "train_on", "train_after_eos")
    return data.first_epoch(options.dataset, **{name: getattr(options, name) for name in names})


def test_axolotls_alpaca_rows_get_alpacas_prompt(read, tmp_path):
    rows = [{"instruction": "Add.", "input": "1 2", "output": "3", "text": "x"}]
    tiny.write_rows(tmp_path / "rows.jsonl", [*rows, {"instruction": "Hi.", "output": "Yes"}])
    options = read(AXOLOTL | {"datasets": [{"path": "rows.jsonl", "type": "alpaca"}]})
    start = "Below is an instruction that describes a task"
    ask = ". Write a response that appropriately completes the request.\n\n### Instruction:\n"
    assert examples_of(options) == [
        f"{start}, paired with an input that provides further context{ask}Add.\n\n"
        "### Input:\n1 2\n\n### Response:\n[3</s>]",
        f"{start}{ask}Hi.\n\n### Response:\n[Yes</s>]",
    ]


def test_axolotls_own_formats_and_mappings_apply_to_each_source(read, tmp_path):
    rows = [{"my q": "A {{ 1 }}", "items": "B", "a": "C"}, {"my q": "D", "a": "E"}]
    tiny.write_rows(tmp_path / "one.jsonl", rows)
    talk = [{"who": "me", "says": "F"}, {"who": "it", "says": "G"}]
    tiny.write_rows(tmp_path / "two.jsonl", [{"talk": talk, "messages": "unused"}])
    custom = {"field_instruction": "my q", "field_input": "items", "field_output": "a"}
    custom |= {"format": '<"{instruction}"|{input}>', "no_input_format": "<{instruction}>\n"}
    chat = {"path": "json", "data_files": "two.jsonl", "type": "chat_template"}
    chat |= {"field_messages": "talk", "roles": {"user": ["me"], "assistant": ["it"]}}
    chat |= {"message_property_mappings": {"role": "who", "content": "says"}}
    entries = [{"path": "one.jsonl", "type": custom | {"system_prompt": "S:"}}, chat]
    tiny.write_rows(tmp_path / "usual.jsonl", [{"messages": messages("F", "G")}])
    assert examples_of(read(AXOLOTL | {"datasets": entries})) == [
        'S:<"A {{ 1 }}"|B>[C</s>]',
        "S:<D>\n[E</s>]",
        *data.first_epoch("usual.jsonl"),
    ]


def messages(asked, answer):
    return [{"role": "user", "content": asked}, {"role": "assistant", "content": answer}]


def test_llamafactorys_entries_apply_from_any_folder(tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    (tmp_path / "examples").mkdir()
    (tmp_path / "data/a.csv").write_text(
        "\ufeffQ;More;A;system\r\nx;y;z;no\r\nu;;v;no\r\nw;;w;no\r\n"
    )
    talk = [{"by": "asker", "text": "F"}, {"by": "oracle", "text": "G"}]
    tiny.write_rows(tmp_path / "data/b.jsonl", [{"talk": talk}])
    tags = {"role_tag": "by", "content_tag": "text", "user_tag": "asker", "assistant_tag": "oracle"}
    info = {
        "a": {"file_name": "a.csv", "num_samples": 2},
        "b": {"file_name": "b.jsonl", "formatting": "sharegpt", "tags": tags},
    }
    info["a"]["columns"] = {"prompt": "Q", "query": "More", "response": "A"}
    info["b"]["columns"] = {"messages": "talk"}
    (tmp_path / "data/dataset_info.json").write_text("\ufeff" + json.dumps(info))
    (tmp_path / "examples/run.yaml").write_text(yaml.safe_dump(FACTORY | {"dataset": "a, b"}))
    usual = [{"messages": messages(*both)} for both in (("x\ny", "z"), ("u", "v"), ("F", "G"))]
    expected = data.first_epoch(
        tiny.write_rows(tmp_path / "usual.jsonl", usual), train_after_eos=True
    )
    assert examples_of(as_config(tmp_path / "examples/run.yaml", {})) == expected


def test_llamafactory_v1s_entries_and_converters_apply(read, tmp_path):
    rows = [{"instruction": "x", "input": "y", "output": "z"}, {"instruction": "u", "output": "v"}]
    tiny.write_rows(tmp_path / "a.jsonl", [*rows, rows[0]])
    talk = [{"from": "human", "value": "F"}, {"from": "gpt", "value": "G"}]
    tiny.write_rows(tmp_path / "b.jsonl", [{"conversations": talk}])
    parts = [{**one, "content": [{"type": "text", "value": "H"}]} for one in messages("", "")]
    tiny.write_rows(tmp_path / "c.jsonl", [{"messages": parts}])
    entries = {name: {"path": f"{name}.jsonl", "source": "local"} for name in "abc"}
    entries["a"] |= {"converter": "alpaca", "size": 2}
    entries["b"] |= {"converter": "sharegpt"}
    (tmp_path / "list.yaml").write_text("\ufeff" + yaml.safe_dump(entries), newline="\r\n")
    usual = [{"messages": messages(*both)} for both in (("xy", "z"), "uv", "FG", "HH")]
    expected = data.first_epoch(
        tiny.write_rows(tmp_path / "usual.jsonl", usual), train_after_eos=True
    )
    assert examples_of(read(V1 | {"train_dataset": "list.yaml"})) == expected

    (tmp_path / "list.yaml").write_text("a: [")
    with pytest.raises(UserError, match=r"list\.yaml is not YAML"):
        read(V1 | {"train_dataset": "list.yaml"})


ZERO3 = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "3"}
ZERO3 |= {"ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "4", "ACCELERATE_MIXED_PRECISION": "bf16"}
FSDP = {"ACCELERATE_USE_FSDP": "true", "FSDP_SHARDING_STRATEGY": "FULL_SHARD"}


@pytest.mark.parametrize(
    ("variables", "given", "expected"),
    [
        (ZERO3, {}, {"ds_config": "zero3", "gradient_accumulation_steps": 4, "precision": "bf16"}),
        (ZERO3, {"ds_config": "ds_configs/zero3.json"}, {"ds_config": "ds_configs/zero3.json"}),
        (FSDP | {"FSDP_OFFLOAD_PARAMS": "true"}, {}, {"ds_config": "zero3_offload"}),
        (
            FSDP | {"FSDP_VERSION": "2", "FSDP_RESHARD_AFTER_FORWARD": "false"},
            {},
            {"ds_config": "zero2"},
        ),
        ({"ACCELERATE_MIXED_PRECISION": "no"}, {}, {"precision": "fp32"}),
        ({"ACCELERATE_MIXED_PRECISION": "no"}, {"bf16": True}, {"precision": "bf16"}),
        ({"PARALLELISM_CONFIG_CP_SIZE": "2"}, {}, {"sequence_parallel_size": 2}),
    ],
)
def test_accelerates_settings_are_obeyed(variables, given, expected):
    with mock.patch.dict(os.environ, variables):
        options, _ = as_launched(RunConfig(**given))
    assert {name: getattr(options, name) for name in expected} == expected


def test_accelerates_offload_makes_a_config_that_is_not_shipped():
    with mock.patch.dict(os.environ, ZERO3, ACCELERATE_DEEPSPEED_OFFLOAD_OPTIMIZER_DEVICE="cpu"):
        zero = as_launched(RunConfig())[0].ds_config["zero_optimization"]
    assert (zero["stage"], zero["offload_optimizer"]) == (3, {"device": "cpu"})
    assert "offload_param" not in zero


def test_a_conflict_with_accelerate_is_named_but_a_default_gives_way(read):
    given = RunConfig(ds_config="zero2", gradient_accumulation_steps=2, precision="fp32")
    with mock.patch.dict(os.environ, ZERO3):
        assert as_launched(read(TRL))[0].gradient_accumulation_steps == 4
        with pytest.raises(UserError) as conflict:
            as_launched(given)
    for text in (
        "ZeRO-2, but accelerate's config comes to ZeRO-3",
        "steps is 2, but",
        "is fp32, but",
    ):
        assert text in str(conflict.value)
