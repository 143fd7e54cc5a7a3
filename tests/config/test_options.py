import codecs
import subprocess
import sys

import pytest

from dstrain import RunConfig, UserError
from dstrain.config.consistency import check_consistency
from dstrain.config.flags import Parser

RUN_FILE = """\
# a comment
model_name_or_path: some/model
learning_rate: 1e-4
run_name: 007
save_strategy: no
packing: false
lr_scheduler_kwargs:
  min_lr: 1e-6
"""


def parse(*arguments):
    parser = Parser("train", None)
    parser.add_run_options()
    return parser.parse_run(list(map(str, arguments)))[0]


@pytest.mark.parametrize(
    "saved",
    [
        RUN_FILE.encode(),
        codecs.BOM_UTF8 + RUN_FILE.replace("\n", "\r\n").encode(),
        RUN_FILE.encode("utf-16"),
        RUN_FILE.replace("learning_rate", "\nLearning-Rate").replace("false", "False").encode(),
        b'{\n\t"model_name_or_path": "some/model", "learning_rate": 1e-4, "run_name": "007",\n'
        b'\t"save_strategy": "no", "packing": false, "lr_scheduler_kwargs": {"min_lr": 1e-6}}',
    ],
    ids=["clean", "bom and crlf", "utf-16", "case and blank rows", "json with tabs"],
)
def test_a_run_file_as_people_save_it(tmp_path, saved):
    (tmp_path / "run.yaml").write_bytes(saved)
    assert parse(tmp_path / "run.yaml") == RunConfig(
        model_name_or_path="some/model",
        learning_rate=1e-4,
        run_name="007",
        save_strategy="no",
        packing=False,
        lr_scheduler_kwargs={"min_lr": 1e-6},
    )


def test_flags_win_over_the_file_however_it_says_the_same_thing(tmp_path):
    (tmp_path / "run.yaml").write_text("seed: 1\nbf16: true\nmax_steps: 9\ndeepspeed: zero2\n")
    config = parse(
        "--local_rank=1",
        tmp_path / "run.yaml",
        "--seed",
        2,
        "--precision=FP32",
        "--num-train-epochs",
        3,
    )
    assert (config.seed, config.precision, config.max_steps) == (2, "fp32", None)
    assert (config.num_train_epochs, config.ds_config) == (3, "zero2")


@pytest.mark.parametrize(
    ("flags", "option", "value"),
    [
        ("--gradient_checkpointing", "gradient_checkpointing", True),
        ("--gradient_checkpointing True --seed 1", "gradient_checkpointing", True),
        ("--shuffle false", "shuffle", False),
        ("--bf16", "precision", "bf16"),
        ("--bf16 false --fp16 true", "precision", "fp16"),
        ("--bf16 false", "precision", "fp32"),
        ("--max_steps -1", "max_steps", None),
        ("--max_steps 1e3", "max_steps", 1000),
        ("--warmup_steps 0.1", "warmup_ratio", 0.1),
        ("--max_time 3h50m", "max_time", 13800),
        ("--optim AdamW_Torch_Fused", "torch_optimizer", True),
        (
            "--optim_args etas=[0.5,1.2],nesterov=True",
            "optim_args",
            {"etas": [0.5, 1.2], "nesterov": True},
        ),
        ("--lr_scheduler_type reduce-on-plateau", "lr_scheduler_type", "reduce_lr_on_plateau"),
        ("--completion_only_loss false", "train_on", "all"),
        ("--added_tokens [PAD],<a>", "added_tokens", ("[PAD]", "<a>")),
        ("--dataset a.csv,b.csv", "dataset", ["a.csv", "b.csv"]),
        ("--eval_dataset x=a.csv,y=b.csv", "eval_dataset", {"x": "a.csv", "y": "b.csv"}),
    ],
)
def test_flag_spellings(flags, option, value):
    assert getattr(parse(*flags.split()), option) == value


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--learning_rat 1e-4", "did you mean --learning_rate"),
        ("--learning_rate fast", "--learning_rate 'fast' should be a valid number"),
        ("--learning_rate nan", "--learning_rate"),
        ("--global_batch_size 0", "greater than or equal to 1"),
        ("--global_batch_size true", "should be a number"),
        ("--optim adamv", "did you mean adam"),
        ("--bf16 --fp16", "contradict"),
        ("--max_time soon", "such as 90s"),
        ("--max_steps", "expected one argument"),
        ("missing.yaml", "cannot read missing.yaml"),
    ],
)
def test_a_wrong_flag_is_named(flags, message):
    with pytest.raises(UserError, match=message):
        parse(*flags.split())


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("seed: 1\nseed: 2\n", "line 2: seed is given twice"),
        ("seed: [1\n", "line 2"),
        ("", "not a run file"),
        ("- seed\n", "not a run file"),
        ("sead: 1\n", "did you mean --seed"),
        ('{"zero_optimization": {"stage": 2}}', "Pass it as --ds_config"),
    ],
)
def test_a_wrong_run_file_is_named(tmp_path, text, message):
    (tmp_path / "run.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        parse(tmp_path / "run.yaml")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optim": "sgd", "adam_beta1": 0.8}, "SGD has no use for --adam_beta1"),
        ({"optim": "rprop", "weight_decay": 0.1}, "no weight decay"),
        ({"optim": "sgd", "optim_args": "momentun=0.9"}, "did you mean momentum"),
        ({"lr_scheduler_type": "constant", "warmup_steps": 5}, "constant_with_warmup"),
        ({"warmup_steps": 5, "warmup_ratio": 0.1}, "keep one"),
        ({"eval_steps": 5}, "needs --eval_dataset"),
        ({"save_steps": 5, "save_strategy": "epoch"}, "no effect"),
        ({"streaming": True}, "give --max_steps"),
        ({"dataset": "a.csv", "dataset_weights": "1,2"}, r"2 weight\(s\) for 1 source"),
    ],
)
def test_no_option_is_accepted_and_ignored(options, message):
    with pytest.raises(UserError, match=message):
        check_consistency(RunConfig(**options), evaluates=False)


@pytest.mark.parametrize("command", ["", "train", "plan", "data", "export"])
def test_help_imports_nothing_heavy(command):
    arguments = [sys.executable, "-X", "importtime", "-m", "dstrain", *command.split(), "--help"]
    shown = subprocess.run(arguments, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in shown.stderr.splitlines()}
    assert shown.stdout.startswith(f"usage: dstrain {command}")
    assert not imported & {"torch", "transformers", "datasets", "deepspeed", "numpy"}


def test_local_data_displaces_the_run_files_hub_configuration(tmp_path):
    (tmp_path / "run.yaml").write_text("dataset: a/b\neval_dataset: a/b\ndataset_config: main\n")
    parser = Parser("train", None)
    parser.add_run_options()
    one = [str(tmp_path / "run.yaml"), "--dataset", "rows.jsonl"]
    assert parser.parse_run(one)[0].dataset_config == "main"
    assert parser.parse_run([*one, "--eval_dataset", "test.jsonl"])[0].dataset_config is None
