"""Which degrees of parallelism are refused, and which the planner chooses."""

import json

import pytest
import torch

import dstrain
from benchmarks import architectures
from dstrain import UserError, cli
from tests.rig import families, oracle
from tests.rig.runs import DDP2, assert_same, outcome_of

deepspeed = pytest.mark.deepspeed


@pytest.fixture
def plan(capsys, tmp_path):
    def run(config, options):
        config.save_pretrained(tmp_path)
        status = cli.main(
            ["plan", "--model_name_or_path", str(tmp_path), "--json", *options.split()]
        )
        output = capsys.readouterr()
        return status, json.loads(output.out) if status == 0 else " ".join(output.err.split())

    return run


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", "--sequence_parallel_size 3", "does not divide the 4 rank(s)"),
        ("llama", "--sequence_parallel_size 2 --packing false", "--packing is false"),
        ("lfm2", "--sequence_parallel_size 2", "recurrent or convolutional layers"),
        *(
            pytest.param(*case, marks=deepspeed)
            for case in [
                ("llama", "--tensor_parallel_size 4", "only 2 key-value head(s)"),
                ("llama", "--tensor_parallel_size 2 --use_peft", "has a LoRA adapter"),
                ("gpt2", "--tensor_parallel_size 2", "separate q, k and v"),
                ("llama", "--expert_parallel_size 2", "can be split with --sequence_parallel"),
                ("gpt_oss", "--expert_parallel_size 2", "AutoEP knows only mixtral"),
                ("mixtral", "--expert_parallel_size 2 --tensor_parallel_size 2", "be combined"),
                (
                    "mixtral",
                    "--expert_parallel_size 2 --use_peft --lora_target_modules q_proj "
                    "--ds_config zero2",
                    "Pass --ds_config zero3",
                ),
            ]
        ),
    ],
)
def test_what_cannot_run_is_refused_without_weights(plan, family, options, message):
    status, said = plan(families.config(family), f"--world_size 4 --max_length 32 {options}")
    assert status == 2 and message in said


@deepspeed
def test_the_configs_sections_are_adopted_and_filled(plan, tmp_path):
    config = {"zero_optimization": {"stage": 2}}
    config |= {"expert_parallel": {"enabled": True, "autoep_size": 2}}
    (file := tmp_path / "ds.json").write_text(json.dumps(config))
    options = f"--world_size 4 --max_length 32 --ds_config {file}"
    _, planned = plan(families.config("mixtral"), options)
    assert planned["expert_parallel_size"] == 2
    status, said = plan(families.config("mixtral"), f"{options} --expert_parallel_size 4")
    assert status == 2 and "expert_parallel.autoep_size" in said


def test_a_degree_does_not_change_the_implied_batch(plan):
    options = "--world_size 4 --max_length 32 --per_device_train_batch_size 2"
    options += " --gradient_accumulation_steps 3 --sequence_parallel_size"
    batches = [plan(families.config("llama"), f"{options} {size}")[1]["batch"] for size in (1, 2)]
    assert [batch["global_size"] for batch in batches] == [24, 24]


def test_without_the_engine_only_the_sequence_is_split(train, job, tmp_path):
    job = job | {"model_name_or_path": families.save("llama", tmp_path / "m"), "max_steps": 2}
    run = train(DDP2, job, backend="ddp", tensor_parallel_size=2, sequence_parallel_size=2)
    assert "goes on without --tensor_parallel_size" in train.output
    assert "sequence parallel x 2" in train.output
    assert_same(outcome_of(run.output_dir), oracle.train(**job))


def test_a_users_module_is_not_split():
    with pytest.raises(UserError, match="sequence_parallel_size"):
        dstrain.Trainer(torch.nn.Linear(2, 2), config=dstrain.RunConfig(sequence_parallel_size=2))


@deepspeed
@pytest.mark.slow
def test_auto_splits_half_a_million_tokens(plan):
    options = "--world_size 8 --gpu H100 --ds_config auto --max_length 524288"
    status, planned = plan(
        architectures.llama_8b(), f"{options} --rope_scaling rope_type=yarn,factor=4"
    )
    assert status == 0 and planned["sequence_parallel_size"] == 8


@deepspeed
@pytest.mark.slow
def test_auto_keeps_the_experts_of_235b_inside_a_machine(plan):
    options = "--world_size 128 --gpu H100 --ds_config auto --max_length 4096"
    status, planned = plan(architectures.qwen_235b(), f"{options} --global_batch_size 256")
    assert status == 0 and 1 < planned["expert_parallel_size"] <= 8
