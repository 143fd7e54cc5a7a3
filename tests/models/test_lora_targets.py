"""Which modules and fused experts an adapter takes, on models that are not Llama."""

import contextlib
import json
import re
from unittest import mock

import peft
import pytest
import torch

from dstrain import RunConfig, UserError
from dstrain.models import lora_targets
from dstrain.models.lora_targets import choose_targets
from tests.rig import families
from tests.rig.adapters import (
    LORA,
    adapter_outcome,
    assert_merges,
    expected,
    load_adapter,
    trained_by_peft,
)
from tests.rig.runs import DDP1, DDP2, ZERO1, ZERO2, ZERO3, assert_same, on, stop_after

SEVEN = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"
EXPERTS = "experts.gate_up_proj,experts.down_proj"
ATTENTION = {"q_proj", "k_proj", "v_proj", "o_proj"}
MLP = {"gate_proj", "up_proj", "down_proj"}


def on_meta(family):
    with torch.device("meta"):
        return families.auto_class(family).from_config(families.config(family))


def chosen(family, **options):
    return choose_targets(on_meta(family), RunConfig(use_peft=True, **options), in_full=())


def leaves(names):
    return {name.rpartition(".")[2] for name in names}


@pytest.fixture
def job_on(sgd_job, tmp_path):
    def make(family, changes=None, **options):
        model = families.save(family, tmp_path / family, **changes or {})
        fixed = {"model_name_or_path": model, "max_steps": 3, "router_aux_loss_coef": 0}
        return sgd_job | LORA | fixed | {"global_batch_size": 3} | options

    return make


@pytest.mark.parametrize(
    ("family", "names"),
    [
        ("llama4_text", ATTENTION | MLP),  # its router is an nn.Linear that returns a pair
        ("jamba", ATTENTION | MLP | {"in_proj", "x_proj", "out_proj"}),
        ("bamba", ATTENTION | MLP | {"in_proj"}),  # a GPU kernel takes out_proj's weight
        ("mamba", {"in_proj"}),
        ("falcon", {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}),
        ("bloom", {"query_key_value", "dense", "dense_h_to_4h", "dense_4h_to_h"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_default_takes_the_linear_layers_whose_adapter_would_run(family, names):
    targets = chosen(family)
    assert leaves(targets.target_modules) == names
    assert not targets.target_parameters


@pytest.mark.parametrize("family", ["qwen3_moe", "qwen2_moe", "deepseek_v3", "mixtral", "phi3"])
def test_the_usual_names_adapt_what_they_do_in_peft(family):
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules=SEVEN.split(","))
    theirs = peft.get_peft_model(on_meta(family), config).base_model
    ours = chosen(family, lora_target_modules=SEVEN)
    assert ours.target_modules == sorted(theirs.targeted_module_names)
    assert ours.target_parameters == sorted(theirs.targeted_parameter_names)
    assert (ours.rank_pattern, ours.alpha_pattern) == (config.rank_pattern, config.alpha_pattern)


@pytest.mark.parametrize(
    ("family", "options", "said"),
    [
        ("phi3", {}, "no q_proj, k_proj, v_proj, gate_proj, up_proj. .* gate_up_proj, qkv_proj"),
        ("mixtral", {}, "pass --lora_target_parameters experts.down_proj,experts.gate_up_proj"),
        ("qwen2_moe", {"lora_dropout": 0.1}, "leaves the fused experts .* --lora_dropout"),
        ("laguna", {}, "leaves out 3 layer.* peft misreads their names"),
    ],
)
def test_what_the_usual_names_leave_out_is_said(family, options, said, capsys, monkeypatch):
    monkeypatch.setattr("dstrain.core.logs.messages._speaking", True)
    chosen(family, lora_target_modules=SEVEN, **options)
    assert re.search(said, capsys.readouterr().err)


def test_a_regular_expression_may_hold_commas_and_reach_one_layers_experts():
    pattern = r".*\.1\.self_attn\.[qv]{1,2}_proj,o_proj,.*\.0\..*\.(gate|up)_proj"
    targets = chosen("qwen3_moe", lora_target_modules=pattern)
    assert [name.removeprefix("model.layers.") for name in targets.target_modules] == [
        *("0.self_attn.o_proj", "1.self_attn.o_proj", "1.self_attn.q_proj", "1.self_attn.v_proj")
    ]
    assert targets.target_parameters == ["model.layers.0.mlp.experts.gate_up_proj"]


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama4_text", {"lora_target_modules": "router"}, "lora_target_parameters router.weight"),
        ("jamba", {"lora_target_modules": "dt_proj"}, "dt_proj: the model reads its weight"),
        ("bamba", {"lora_target_parameters": "conv1d.weight"}, "would bypass the adapter"),
        ("llama", {"lora_target_modules": "q_proj|k_proj"}, "must match a whole name"),
        ("llama", {"lora_target_modules": "(q_proj"}, "is not a regular expression"),
        ("gpt2", {"lora_target_modules": "q_proj,v_proj"}, "has no module q_proj"),
        ("mixtral", {"lora_target_parameters": "experts.dwn_proj"}, "mean experts.down_proj"),
        ("qwen3_moe", {"lora_target_modules": SEVEN, "lora_dropout": 0.1}, "use --lora_dropout"),
        ("gpt_oss", {"lora_target_parameters": EXPERTS, "use_dora": True}, "use --use_dora"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_work_is_refused_by_name(family, options, message):
    with pytest.raises(UserError, match=message):
        chosen(family, **options)


def check_against_peft(train, job, layout, **options):
    folder = train(layout, job, per_device_train_batch_size=1, **options).output_dir
    outcome = adapter_outcome(folder)
    assert_same(outcome, expected(train, job))
    assert all(weight.any() for weight in outcome.weights.values())
    assert any("experts.lora_B" in key for key in outcome.weights)
    assert_merges(job["model_name_or_path"], folder)


@on(ZERO3)
def test_transposed_experts_follow_peft_and_merge(train, job_on, layout):
    job = job_on("gpt_oss", lora_target_parameters=EXPERTS)
    check_against_peft(train, job, layout, gradient_checkpointing=True)


@pytest.mark.slow
@on(DDP2, ZERO1, ZERO2, ZERO3)
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3_moe", {"lora_target_modules": SEVEN}),
        ("deepseek_v3", {"lora_target_modules": "gate,gate_proj,up_proj,down_proj"}),
        ("mixtral", {"lora_target_modules": "w1,w2,w3", "use_rslora": True}),
        ("llama4_text", {"lora_target_parameters": f"{EXPERTS},router.weight"}),
        ("gpt_oss", {"lora_target_parameters": EXPERTS}),
        ("granitemoehybrid", {"lora_target_parameters": r".*\.experts\..*_proj"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_experts_follow_peft_and_merge(train, job_on, layout, family, options):
    check_against_peft(train, job_on(family, **options), layout)


@pytest.mark.deepspeed
def test_experts_resume_on_other_layouts_and_train_on(train, job_on, tmp_path):
    job, out = job_on("qwen3_moe", lora_target_modules=SEVEN), tmp_path / "out"
    train(ZERO3, job, stop_after(1), output_dir=out)
    train(DDP2, job, stop_after(2), output_dir=out)
    train(ZERO1, job, output_dir=out)
    assert_same(adapter_outcome(out), expected(train, job))
    assert_merges(job["model_name_or_path"], out)
    further = train(DDP1, job, model_name_or_path=out).output_dir
    network = load_adapter(job["model_name_or_path"], out, is_trainable=True)
    assert_same(adapter_outcome(further), trained_by_peft(network, job))


def test_a_long_list_of_targets_does_not_load_as_the_experts(train, job_on):
    """peft shortens twenty names or more, and reads a bare down_proj as the experts' too."""
    job = job_on("qwen2_moe", {"num_hidden_layers": 3}, max_steps=1)
    network = load_adapter(job["model_name_or_path"], train(DDP1, job).output_dir)
    assert len(network.base_model.targeted_module_names) == 3 * 8
    assert not network.base_model.targeted_parameter_names


@contextlib.contextmanager
def with_out_proj_by_default():
    with mock.patch.object(lora_targets, "_is_read_directly", return_value=False):
        yield


def test_a_run_keeps_its_targets_when_the_default_changes(train, job_on, tmp_path):
    job, out = job_on("bamba"), tmp_path / "out"
    straight = train(DDP1, job, [with_out_proj_by_default]).output_dir
    train(DDP1, job, [with_out_proj_by_default, *stop_after(1)], output_dir=out)
    train(DDP2, job, output_dir=out)
    assert_same(adapter_outcome(out), adapter_outcome(straight))
    config = json.loads((out / "adapter_config.json").read_text())
    assert "out_proj" in leaves(config["target_modules"])
