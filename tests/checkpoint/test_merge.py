"""Adapters that peft itself made are trained on and merged in full, or refused."""

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import dstrain
from dstrain import UserError
from dstrain.checkpoint.adapter import merged_weights
from dstrain.checkpoint.exporter import open_verified
from tests.rig import families, tiny
from tests.rig.adapters import CAUSAL, adapter_outcome, assert_merges, load_adapter, trained_by_peft
from tests.rig.runs import DDP1, DDP2, ZERO3, assert_same, on

BIASED = {"attention_bias": True}
KINDS = {
    "tokens": ("llama", {}, {"trainable_token_indices": [9, 2]}),
    "tied tokens": ("qwen3", {}, {"trainable_token_indices": [9, 2]}),
    "lora_bias": ("llama", BIASED, {"lora_bias": True}),
    "bias": ("llama", BIASED, {"bias": "all"}),
    "patterns": ("llama", {}, {"rank_pattern": {"v_proj": 5}, "alpha_pattern": {"q_proj": 20}}),
    "regex": ("llama", {}, {"target_modules": r".*\.1\..*_proj"}),
    "dora": ("llama", BIASED, {"use_dora": True, "target_modules": ["q_proj", "embed_tokens"]}),
    "pissa": ("llama", {}, {"init_lora_weights": "pissa"}),
    "tied copy": (
        "qwen3",
        {},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
    ),
    "buffers": ("glm4_moe", {}, {"modules_to_save": ["gate"]}),
    "all-linear": ("qwen3_moe", {}, {"target_modules": "all-linear"}),
    "parameters": ("gpt_oss", {}, {"target_parameters": ["experts.down_proj", "router.weight"]}),
}
QUICK = ("tied tokens", "lora_bias", "patterns", "buffers")


def made_by_peft(folder, family, changes, settings):
    base = families.save(family, folder / "base", **changes)
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", r=3, **{"target_modules": ["q_proj", "v_proj"]} | settings
    )
    peft.get_peft_model(CAUSAL.from_pretrained(base), config).save_pretrained(folder / "adapter")
    return base, folder / "adapter"


@pytest.fixture
def job(sgd_job):
    return sgd_job | {"max_steps": 2, "global_batch_size": 3, "router_aux_loss_coef": 0}


def check_against_peft(train, job, layout, base, adapter):
    folder = train(layout, job, model_name_or_path=adapter).output_dir
    outcome = adapter_outcome(folder)
    wanted = trained_by_peft(load_adapter(base, adapter, is_trainable=True), job)
    outcome.weights = {key: outcome.weights[key] for key in wanted.weights}
    assert_same(outcome, wanted)
    assert_merges(base, folder)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", QUICK)
def test_an_adapter_of_pefts_trains_on_and_merges(train, job, tmp_path, kind):
    check_against_peft(train, job, DDP1, *made_by_peft(tmp_path, *KINDS[kind]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@on(DDP2, ZERO3)
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_does_so_on_several_ranks(train, job, tmp_path, layout, kind):
    check_against_peft(train, job, layout, *made_by_peft(tmp_path, *KINDS[kind]))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::UserWarning")
@on(DDP1, ZERO3)
def test_trainable_tokens_in_a_grown_embedding(train, job, tmp_path, layout):
    network = CAUSAL.from_pretrained(families.save("llama", tmp_path / "base"))
    (tokenizer := tiny.word_tokenizer()).add_tokens(["<new>"])
    network.resize_token_embeddings(len(tokenizer))
    config = peft.LoraConfig(
        task_type="CAUSAL_LM", target_modules=["q_proj"], trainable_token_indices=[9, 101]
    )
    peft.get_peft_model(network, config).save_pretrained(tmp_path / "adapter")
    tokenizer.save_pretrained(tmp_path / "adapter")
    folder = train(layout, job, model_name_or_path=tmp_path / "adapter").output_dir
    dstrain.export(folder, tmp_path / "merged", merge=True)
    merged, tokens = CAUSAL.from_pretrained(tmp_path / "merged"), torch.tensor([[9, 101, 11]])
    adapted = peft.AutoPeftModelForCausalLM.from_pretrained(folder)
    torch.testing.assert_close(merged(tokens).logits, adapted(input_ids=tokens).logits)
    assert torch.equal(merged.lm_head.weight, network.lm_head.weight)


def test_an_adapter_from_before_the_experts_were_fused(train, job, tmp_path):
    base, adapter = made_by_peft(tmp_path, "qwen3_moe", {}, {"target_modules": ["down_proj"]})
    config = peft.LoraConfig(r=3, target_modules=["down_proj"], base_model_name_or_path=base)
    config.save_pretrained(adapter)
    key = "base_model.model.model.layers.{}.mlp.experts.{}.down_proj.lora_{}.weight"
    weights = {
        key.format(layer, expert, half): 0.1 * torch.randn(shape)
        for layer in range(2)
        for expert in range(4)
        for half, shape in {"A": (3, 16), "B": (32, 3)}.items()
    }
    assert not weights.keys() & load_file(adapter / "adapter_model.safetensors").keys()
    save_file(weights, adapter / "adapter_model.safetensors")
    check_against_peft(train, job, DDP1, base, adapter)


@pytest.mark.filterwarnings("ignore")
def test_a_bias_with_no_place_to_go_is_refused(train, job, tmp_path):
    _, adapter = made_by_peft(tmp_path, "llama", {}, {"lora_bias": True})
    folder = train(DDP1, job, model_name_or_path=adapter, max_steps=1).output_dir
    with pytest.raises(UserError, match="q_proj, which has none to merge it into"):
        dstrain.export(folder, tmp_path / "merged", merge=True)
    assert not any((tmp_path / "merged").glob("*"))


def test_a_tensor_that_the_merge_would_leave_out_is_refused(train, job, tmp_path):
    """Checkpoints of earlier versions do not say which tokens the trained rows belong to."""
    _, adapter = made_by_peft(tmp_path, *KINDS["tokens"])
    folder = train(DDP1, job, model_name_or_path=adapter, max_steps=1).output_dir
    model = open_verified(folder).full_model()
    del model["adapter"]["tokens"]
    with pytest.raises(UserError, match=r"cannot merge the adapter's .*trainable_tokens_delta"):
        merged_weights(model)


@pytest.mark.parametrize(
    "settings", [{"layer_replication": [(0, 2), (1, 2)]}, {"alora_invocation_tokens": [9]}], ids=str
)
def test_an_adapter_that_cannot_be_run_as_peft_runs_it_is_refused(train, job, tmp_path, settings):
    _, adapter = made_by_peft(tmp_path, "llama", {}, settings)
    with pytest.raises(UserError, match=f"has {next(iter(settings))}"):
        train(DDP1, job, model_name_or_path=adapter)
