"""Checkpoints of the real Hugging Face Trainer, resumed and exported by dstrain."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file

import dstrain
from dstrain import UserError
from tests.rig import tiny
from tests.rig.runs import DDP1, DDP3, ROOT, ZERO2, ZERO3_ON_3, metrics, on, stop_after

SETTINGS = {"learning_rate": 1e-3, "weight_decay": 0.1, "adam_epsilon": 1e-4, "warmup_steps": 2}
SETTINGS |= {"max_steps": 8, "per_device_train_batch_size": 2}
LORA = {"r": 4, "lora_alpha": 8, "target_modules": ["q_proj", "down_proj"]}
LORA |= {"modules_to_save": ["norm"]}
AS_OPTIONS = {"use_peft": True, "lora_r": 4, "lora_alpha": 8, "lora_modules_to_save": "norm"}


def zero(stage, **more):
    auto = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    config = dict.fromkeys((*auto, "gradient_clipping"), "auto") | {"bf16": {"enabled": "auto"}}
    config |= {"zero_allow_untested_optimizer": True, "zero_optimization": {"stage": stage} | more}
    return {"deepspeed": config, "gradient_accumulation_steps": 2}


SHARDED = {"stage3_param_persistence_threshold": 0, "sub_group_size": 4000}
ALONE = {"gradient_accumulation_steps": 4}
# The cases of one launch, which takes far longer than they do.
LAUNCHES = [
    {"zero3": zero(3, **SHARDED), "zero2_lora": zero(2) | {"lora": LORA}},
    {"plain": ALONE, "plain_lora": ALONE | {"lora": LORA}},
    {
        "zero1": zero(1),
        "zero3_lora": zero(3, **SHARDED) | {"lora": LORA},
        "zero2_bf16": zero(2) | {"bf16": True},
        "ddp": {"gradient_accumulation_steps": 2},
    },
    {
        "sgd": ALONE | {"optim": "sgd"},
        "paged": ALONE | {"optim": "paged_adamw_32bit"},
        "eight_bit": ALONE | {"optim": "adamw_bnb_8bit"},
        "experts": ALONE,
    },
]
DEEPSPEED, SLOW, BNB = pytest.mark.deepspeed, pytest.mark.slow, pytest.mark.bitsandbytes


@pytest.fixture(scope="module")
def trainers(tmp_path_factory, model):
    """`trainers(name)` gives that run's folder, and the options that go on from its step 4."""
    home, tokenizer = tmp_path_factory.mktemp("trainer"), tiny.word_tokenizer()
    encoded = ([*map(tokenizer.encode, row.values())] for row in tiny.pairs(24))
    rows = [{"input_ids": a + b, "labels": [-100] * len(a) + b} for a, b in encoded]
    rows = tiny.write_rows(home / "rows.jsonl", rows)
    sizes = {"vocab_size": 101, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_local_experts": 3}
    experts = transformers.MixtralConfig(**sizes, router_aux_loss_coef=0.0)
    wide = tiny.llama_config(intermediate_size=150)  # bitsandbytes quantises from 4,096 elements.
    models = {"experts": tiny.save_model(home / "moe", experts)}
    models["eight_bit"] = tiny.save_model(home / "wide", wide)

    def launch(cases):
        common = SETTINGS | {"rows": rows, "save_steps": 4}
        listed = [
            common | own | {"model": models.get(name, model), "output_dir": str(home / name)}
            for name, own in cases.items()
        ]
        is_alone = all(one["gradient_accumulation_steps"] == 4 for one in listed)
        torchrun = ["torch.distributed.run", "--standalone", "--nproc-per-node", "2", "-m"]
        command = [sys.executable, "-m", *torchrun * (not is_alone), "tests.rig.hf_trainer"]
        variables = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        done = subprocess.run(
            [*command, json.dumps(listed)],
            cwd=ROOT,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            timeout=900,
        )
        assert done.returncode == 0, done.stderr[-4000:]

    def trainer(name):
        if not (home / name).exists():
            launch(next(cases for cases in LAUNCHES if name in cases))
        options = {"model_name_or_path": models.get(name, model), "dataset": rows}
        options |= SETTINGS | {"shuffle": False, "precision": "fp32"}
        options |= {"resume_from_checkpoint": home / name / "checkpoint-4"}
        return home / name, options | (AS_OPTIONS if "lora" in name else {})

    return trainer


def weights_in(folder):
    (file,) = folder.glob("*.safetensors")
    weights = load_file(file)
    return {name: weights[name] for name in weights.keys() - {"lm_head.weight"}}


def assert_ends_as_the_trainer(folder, theirs):
    history = json.loads((theirs / "checkpoint-8/trainer_state.json").read_text())["log_history"]
    for key in ("loss", "grad_norm", "learning_rate", "epoch"):
        expected = [line[key] for line in history[4:8]]
        assert [line[key] for line in metrics(folder)] == pytest.approx(expected, abs=1e-5, rel=0)
    torch.testing.assert_close(weights_in(folder), weights_in(theirs / "final"), atol=1e-5, rtol=0)


CASES = [
    pytest.param("zero3", marks=DEEPSPEED),
    "plain",
    "plain_lora",
    *(pytest.param(name, marks=[DEEPSPEED, SLOW]) for name in ("zero1", "ddp")),
    *(pytest.param(name, marks=[DEEPSPEED, SLOW]) for name in ("zero2_lora", "zero3_lora")),
    *(pytest.param(name, marks=[BNB, SLOW]) for name in ("paged", "experts")),
]


@pytest.mark.parametrize("name", CASES)
def test_one_process_ends_where_the_trainer_does(train, trainers, name):
    theirs, options = trainers(name)
    result = train(DDP1, options)
    assert "differs from the Trainer's" in train.output
    assert_ends_as_the_trainer(result.output_dir, theirs)


@SLOW
@DEEPSPEED
@on(ZERO3_ON_3, ZERO2, DDP3)
@pytest.mark.parametrize("name", ["zero3", "plain_lora"])
def test_any_layout_does_and_resumes_from_its_own_checkpoint(
    train, trainers, name, layout, tmp_path
):
    theirs, options = trainers(name)
    options |= {"output_dir": tmp_path / "out"}
    assert train(layout, options, stop_after(6)).step == 6
    result = train(DDP1, options)
    assert "at step 6" in train.output
    assert_ends_as_the_trainer(result.output_dir, theirs)


@BNB
@SLOW
def test_sgd_goes_on_too(train, trainers):
    theirs, options = trainers("sgd")
    result = train(DDP1, options, optim="sgd", adam_epsilon=None)
    assert_ends_as_the_trainer(result.output_dir, theirs)


@BNB
@SLOW
def test_eight_bit_moments_are_read_as_bitsandbytes_reads_them(trainers):
    import bitsandbytes.functional as bnb

    from dstrain.checkpoint.hf_trainer.tensors import moments_of

    theirs, _ = trainers("eight_bit")
    states = torch.load(theirs / "checkpoint-4/optimizer.pt")["state"].values()
    states = [one | one.get("__bnb_optimizer_quant_state__", {}) for one in states]
    state = next(one for one in states if one["state1"].dtype == torch.uint8)
    for number, name in (("1", "exp_avg"), ("2", "exp_avg_sq")):
        codes, scales = state[f"state{number}"].flatten(), state[f"absmax{number}"]
        expected = bnb.dequantize_blockwise(
            codes, absmax=scales, code=state[f"qmap{number}"], blocksize=256
        )
        torch.testing.assert_close(moments_of(state)[name][300 : len(codes)], expected[300:])


@pytest.mark.parametrize("name", [*CASES, pytest.param("zero2_bf16", marks=[DEEPSPEED, SLOW])])
def test_an_export_is_the_trainers_model(trainers, name, tmp_path):
    theirs, options = trainers(name)
    dstrain.export(theirs, tmp_path / "out")
    exact = {"atol": 0, "rtol": 0}
    torch.testing.assert_close(weights_in(tmp_path / "out"), weights_in(theirs / "final"), **exact)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").chat_template
    assert not list((tmp_path / "out").glob("*.py"))
    if "lora" in name:
        dstrain.export(theirs, tmp_path / "merged", merge=True)
        base = transformers.AutoModelForCausalLM.from_pretrained(options["model_name_or_path"])
        expected = peft.PeftModel.from_pretrained(base, theirs / "final").merge_and_unload()
        merged = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")
        torch.testing.assert_close(merged.state_dict(), expected.state_dict(), atol=1e-6, rtol=0)


@DEEPSPEED
def test_an_export_does_not_import_deepspeed(trainers, tmp_path):
    code = "import sys, dstrain; sys.modules['deepspeed'] = None; dstrain.export(*sys.argv[1:])"
    subprocess.run([sys.executable, "-c", code, trainers("zero3")[0], tmp_path], check=True)
    assert weights_in(tmp_path)


class RunsCode:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


RANK_FILE = "global_step4/zero_pp_rank_1_mp_rank_00_optim_states.pt"


@pytest.mark.parametrize(
    ("name", "file"),
    [
        pytest.param("zero3", RANK_FILE, marks=DEEPSPEED),
        pytest.param("zero3", RANK_FILE.replace("optim", "model"), marks=DEEPSPEED),
        pytest.param("zero2_lora", RANK_FILE, marks=DEEPSPEED),
        ("plain", "optimizer.pt"),
        ("plain", "scheduler.pt"),
    ],
)
def test_a_missing_cut_or_unsafe_file_is_refused_by_name(train, trainers, name, file, tmp_path):
    _, options = trainers(name)
    copy = shutil.copytree(options["resume_from_checkpoint"], tmp_path / "checkpoint-4")
    options |= {"resume_from_checkpoint": copy}
    whole, shown = (copy / file).read_bytes(), Path(file).name
    (copy / file).write_bytes(whole[: len(whole) // 2])
    with pytest.raises(UserError, match=f"{shown} cannot be read safely"):
        train(DDP1, options)
    torch.save({"state": RunsCode(tmp_path / "ran")}, copy / file)
    with pytest.raises(UserError, match=f"{shown} asks for .*pathlib"):
        train(DDP1, options)
    assert not (tmp_path / "ran").exists()
    if file != "scheduler.pt":
        (copy / file).unlink()
        with pytest.raises(UserError, match=f"{shown} is missing|has no {shown}"):
            train(DDP1, options)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("plain", {"learning_rate": None}, "--learning_rate was 0.001, and is now 2e-05"),
        ("plain", {"warmup_steps": 3}, "the next learning rate was 0.000666667"),
        ("plain", {"global_batch_size": 4}, "--global_batch_size was 8, and is now 4"),
        ("plain", {"max_steps": 6}, "--max_steps was 8"),
        ("plain", {"optim": "sgd", "adam_epsilon": None}, "optimizer state exp_avg, exp_avg_sq"),
        ("plain", {"freeze": "*embed*"}, "groups of .* parameters"),
        ("plain", {"use_peft": True}, "holds a whole model"),
        ("plain", {"streaming": True}, "its place in a stream"),
        ("plain_lora", {"lora_alpha": None}, "--lora_alpha was 8, and is now 32"),
        ("plain_lora", {"lora_modules_to_save": None}, "Pass --lora_modules_to_save norm"),
        ("plain_lora", {"lora_target_modules": "v_proj"}, "disagree with the adapter"),
    ],
)
def test_other_options_than_the_trainers_are_refused(train, trainers, name, changes, message):
    with pytest.raises(UserError, match=message):
        train(DDP1, trainers(name)[1] | changes)


def test_a_change_can_be_allowed(train, trainers):
    result = train(DDP1, trainers("plain")[1], learning_rate=3e-3, allow_changed="learning_rate")
    assert metrics(result.output_dir)[0]["learning_rate"] == pytest.approx(2e-3)


@pytest.mark.parametrize("name", [pytest.param("zero3", marks=DEEPSPEED), "plain"])
def test_another_models_shapes_are_refused(train, trainers, name, tmp_path):
    other = tiny.save_model(tmp_path / "other", tiny.llama_config(intermediate_size=48))
    with pytest.raises(UserError, match=r"gate_proj.weight is \(47, 35\) there and \(48, 35\)"):
        train(DDP1, trainers(name)[1], model_name_or_path=other)


def test_the_trainers_own_folder_is_left_as_it_is(train, trainers):
    theirs, options = trainers("plain")
    before = sorted(theirs.rglob("*"))
    with pytest.raises(UserError, match=f"--resume_from_checkpoint {theirs}/checkpoint-8"):
        train(DDP1, options, output_dir=theirs)
    assert sorted(theirs.rglob("*")) == before
