"""The run files that Axolotl, LLaMA-Factory, TRL and accelerate publish."""

import contextlib
import json
import math
import sys
from pathlib import Path

import pytest
import yaml

import dstrain
from dstrain import UserError
from dstrain.cli import main
from dstrain.config.run_file import as_config
from tests.rig import launch, tiny, vision
from tests.rig.runs import ROOT, SHARED, metrics

pytestmark = pytest.mark.shared
FILES = SHARED / "run_files"
PACKED = {"tokens_per_rank": True, "per_device_train_batch_size": None}
LORA_8 = {"use_peft": True, "lora_r": 8, "lora_alpha": 16, "lora_dropout": 0.0}
EXPECTED = {
    "axolotl/llama3_lora_1b.yml": PACKED
    | {"tokens_per_step": 8192, "alpaca_prompt": True, "validation_split": 0.1, "eval_steps": 0.25},
    "axolotl/llama3_qlora.yml": PACKED
    | {"tokens_per_step": 32768, "load_in_4bit": True, "optim": "adamw", "eval_steps": None},
    "axolotl/llama3_full_fsdp.yaml": PACKED
    | {"ds_config": "zero3_offload", "chat_template_path": "llama3", "truncation_mode": "drop"},
    "axolotl/llama3_dpo_lora.yml": {"task": "dpo", "load_in_8bit": True, "optim": "adamw_8bit"},
    "axolotl/llama3_kto_qlora.yaml": {"task": "kto", "beta": 0.5, "desirable_weight": 0.2},
    "llamafactory/qwen3_lora_sft.yaml": LORA_8
    | {"max_samples": 1000, "gradient_accumulation_steps": 8, "freeze_projector": False},
    "llamafactory/qwen3_full_sft.yaml": {"use_peft": False, "precision": "bf16"},
    "llamafactory/qwen3_lora_dpo.yaml": LORA_8 | {"task": "dpo", "beta": 0.1},
    "llamafactory/qwen3_lora_pretrain.yaml": PACKED | {"tokens_per_step": 16384},
    "llamafactory/qwen3vl_lora_sft.yaml": {"image_max_pixels": 262144, "freeze_projector": True},
    "trl/example_config.yaml": {
        "num_train_epochs": 3,
        "max_length": 1024,
        "per_device_train_batch_size": 8,
        "split_long_text": False,
    },
    "trl/zephyr_sft_qlora.yaml": {
        "use_bnb_nested_quant": False,
        "validation_split": 1000,
        "train_on": "completion",
    },
    "trl/zephyr_dpo_full.yaml": {"task": "dpo", "beta": 0.01, "max_prompt_length": 512},
}
GRPO = "trl/qwen_grpo.yaml"


@pytest.mark.parametrize("name", EXPECTED)
def test_it_converts_to_a_file_that_means_the_same(name, tmp_path, capsys):
    assert main(["convert", str(FILES / name)]) == 0
    (tmp_path / "converted.yaml").write_text(capsys.readouterr().out)
    converted = as_config(tmp_path / "converted.yaml", {})
    assert not capsys.readouterr().err
    assert {key: getattr(converted, key) for key in EXPECTED[name]} == EXPECTED[name]
    assert converted == as_config(FILES / name, {"dialect": name.partition("/")[0]})


def test_open_r1s_file_is_refused_only_for_its_own_reward_functions():
    with pytest.raises(UserError) as refusal:
        as_config(FILES / GRPO, {})
    _, problem, _ = str(refusal.value).splitlines()
    assert "accuracy, format, tag_count name code of Open R1" in problem


def turns(*texts, keys=("role", "content"), roles=("user", "assistant")):
    return [dict(zip(keys, (roles[n % 2], text), strict=True)) for n, text in enumerate(texts)]


def sharegpt(*texts):
    return turns(*texts, keys=("from", "value"), roles=("human", "gpt"))


# The columns of the data sets that each file names, with model-written rows.
ROWS = {
    "FineTome": lambda a, b, _: {"conversations": sharegpt(a, b), "score": 4.2},
    "dpo_test": lambda a, b, c: {
        "conversation": turns(a),
        "chosen": turns(a, b)[1],
        "rejected": turns(a, c)[1],
    },
    "kto": lambda a, b, _: {"prompt": a, "completion": b, "label": len(b) % 2 == 0, "rating": 3},
    "dpo_en_demo": lambda a, b, c: {
        "conversations": sharegpt(a),
        "chosen": sharegpt(a, b)[1],
        "rejected": sharegpt(a, c)[1],
    },
    "c4_demo": lambda a, b, _: {"text": a + b},
    "imdb": lambda a, b, _: {"text": a + b, "label": len(b) % 2},
    "ultrachat": lambda a, b, _: {"prompt": a, "messages": turns(a, b)},
    "ultrafeedback": lambda a, b, c: {"prompt": a, "chosen": turns(a, b), "rejected": turns(a, c)},
    "mllm_demo": lambda a, b, _: {"messages": turns(f"<image>{a}", b), "images": ["one.png"]},
    "OpenR1": lambda a, b, _: {"problem": a, "solution": "7"},
    "": lambda a, b, _: {"instruction": a, "input": "w7" * (len(a) % 2), "output": b},
}


def put_rows_at(source):
    """Write rows where the file looks for them: in a file, or in a folder of the hub's name."""
    entry = source if isinstance(source, dict) else {"path": source}
    path = Path(entry["path"])
    make = next(make for key, make in ROWS.items() if key in path.name)
    texts = [[text.strip() for text in one.values()] for one in tiny.preferences(40)]
    rows = [make(a, b[:30], c[:20]) for a, b, c in texts]
    if not path.suffix:
        split = entry.get("split", "train").partition("[")[0]
        card = {"configs": [{"config_name": "default", "data_files": []}]}
        if (path / "README.md").exists():
            card = yaml.safe_load((path / "README.md").read_text().strip("-\n"))
        card["configs"][0]["data_files"].append({"split": split, "path": f"{split}.jsonl"})
        path.mkdir(parents=True, exist_ok=True)
        (path / "README.md").write_text(f"---\n{yaml.safe_dump(card)}---\n")
        path /= f"{split}.jsonl"
    tiny.write_rows(path, rows)
    vision.picture(1).save(path.with_name("one.png"))


def train_in(folder, file, options):
    with contextlib.chdir(folder):
        return dstrain.train(file, **options).step


QUICK = ("axolotl/llama3_qlora.yml", "llamafactory/qwen3_lora_sft.yaml", "trl/zephyr_dpo_full.yaml")


@pytest.mark.bitsandbytes
@pytest.mark.parametrize(
    "name",
    [
        name if name in QUICK else pytest.param(name, marks=pytest.mark.slow)
        for name in [*EXPECTED, GRPO]
    ],
)
def test_it_trains_as_it_is_with_a_tiny_model_and_local_rows(name, pools, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "data").mkdir()
    (tmp_path / "data/dataset_info.json").symlink_to(FILES / "llamafactory/data/dataset_info.json")
    if "vl" in name:
        model = vision.save("qwen3_vl", tmp_path / "model", max_position_embeddings=4096)
    else:
        tokenizer = tiny.byte_tokenizer(tiny.SPECIAL[3:], chat_template=tiny.TEMPLATE)
        config = tiny.llama_config(vocab_size=261, max_position_embeddings=4096)
        model = tiny.save_model(tmp_path / "model", config, tokenizer)
    options = {"model_name_or_path": model, "max_steps": 2, "output_dir": tmp_path / "out"}
    options |= {"dialect": name.partition("/")[0], "precision": "fp32", "logging_steps": 1}
    if "zephyr" in name or name == GRPO:  # Their hub names, and sizes for thousands of rows.
        options |= {"push_to_hub": False, "report_to": "none"}
        options |= {"validation_split": 8} if "zephyr" in name else {}
    if name == GRPO:
        options |= {"reward_funcs": "last_number", "reward_weights": 1, "max_completion_length": 4}
    sources = as_config(FILES / name, options).dataset
    for source in sources if isinstance(sources, list) else [sources]:
        put_rows_at(source)
    assert pools[1].call(train_in, tmp_path, FILES / name, options) == [2]
    lines = metrics(tmp_path / "out")
    assert len(lines) == 2 and all(math.isfinite(line["loss"]) for line in lines)


@pytest.mark.slow
@pytest.mark.deepspeed
@pytest.mark.parametrize("name", ["accelerate_zero3.yaml", "accelerate_fsdp2.yaml"])
def test_the_real_accelerate_launches_a_run(name, job, tmp_path):
    accelerate = [Path(sys.executable).with_name("accelerate"), "launch", "--num_processes", "2"]
    accelerate += ["--config_file", FILES / "trl" / name]
    accelerate += ["--main_process_port", str(launch.free_port()), ROOT / "launch/train.py"]
    options = job | {"precision": None, "output_dir": tmp_path / "out", "max_steps": 2}
    done = launch.run(accelerate, options, tmp_path)
    assert done.returncode == 0, done.stderr
    record = json.loads((tmp_path / "out/run.json").read_text())
    assert (record["world_size"], record["options"]["precision"]) == (2, "bf16")
    assert "ZeRO-3" in done.stdout and len(metrics(tmp_path / "out")) == 2
