import json
import shutil

import pytest
import torch
import transformers

import dstrain
from dstrain import UserError
from tests.rig import adapters, families, oracle, quantised, tiny
from tests.rig.adapters import CAUSAL, adapter_outcome
from tests.rig.quantised import FP4, INT8, NF4
from tests.rig.runs import (
    DDP1,
    DDP2,
    ZERO1,
    ZERO2,
    ZERO3,
    ZERO3_OFFLOAD,
    ZERO3_ON_3,
    Layout,
    assert_same,
    metrics,
    on,
    shipped,
    stop_after,
)

pytestmark = pytest.mark.bitsandbytes
# Its quantised bytes stay gathered along with its floats, as under DeepSpeed's own threshold.
ZERO3_GATHERED = Layout(2, "zero3", {"stage3_param_persistence_threshold": 100_000})
SEVEN = "q_proj,k_proj,v_proj,o_proj,gate_proj,up_proj,down_proj"


@on(DDP2, ZERO1, ZERO2, ZERO3, ZERO3_OFFLOAD, ZERO3_GATHERED)
@pytest.mark.parametrize("options", [NF4, FP4, INT8], ids=["nf4", "fp4", "int8"])
def test_it_follows_the_oracle_with_evaluations_between_steps(
    train, job, tmp_path, layout, options
):
    job = job | {"load_in_4bit": False} | options
    plain = quantised.save_dequantised(job["model_name_or_path"], tmp_path / "plain", options)
    run = train(layout, job, eval_dataset=job["dataset"], eval_steps=1, eval_on_start=True)
    assert "are quantised to" in train.output and "Forward    packed" in train.output
    assert_same(adapter_outcome(run.output_dir), adapters.expected(train, job, plain))
    at_start = metrics(run.output_dir, "eval_loss")[0]["eval_loss"]
    assert at_start == pytest.approx(oracle.eval_loss(plain, job["dataset"]), abs=1e-5)
    assert abs(at_start - oracle.eval_loss(job["model_name_or_path"], job["dataset"])) > 1e-5


@on(ZERO3)
@pytest.mark.parametrize(
    "variant",
    [
        {"use_dora": True, "gradient_checkpointing": True, "per_device_train_batch_size": 2},
        pytest.param({"lora_modules_to_save": "o_proj,lm_head"}, marks=pytest.mark.slow),
        pytest.param({"packing": False, "fused_kernels": False}, marks=pytest.mark.slow),
    ],
    ids=lambda variant: next(iter(variant)),
)
def test_a_variant_follows_the_oracle_and_merges(train, job, model, tmp_path, layout, variant):
    skipped = ["o_proj"] * ("lora_modules_to_save" in variant)
    plain = quantised.save_dequantised(model, tmp_path / "plain", NF4, skipped=skipped)
    folder = train(layout, job | variant).output_dir
    assert_same(adapter_outcome(folder), adapters.expected(train, job | variant, plain))
    adapters.assert_merges(plain, folder)


@pytest.mark.deepspeed
def test_it_resumes_across_layouts_and_stores_no_base(train, job, plain, tmp_path):
    out, moved = tmp_path / "out", shutil.copytree(job["model_name_or_path"], tmp_path / "moved")
    train(ZERO3, job, stop_after(1), output_dir=out)
    train(DDP1, job, stop_after(2), output_dir=out)
    with pytest.raises(UserError, match="--load_in_4bit was True, and is now False"):
        train(DDP1, job, output_dir=out, load_in_4bit=False)
    train(ZERO2, job, output_dir=out, model_name_or_path=moved)
    assert_same(adapter_outcome(out), adapters.expected(train, job, plain))
    stored = json.loads((out / "checkpoint-4/manifest.json").read_text())["models"]["model"]
    assert all(".lora_" in name for name in stored["parameters"])
    assert stored["base"]["model"] == str(moved)


class Held(dstrain.Callback):
    """Write down the bytes of quantised weights that each rank holds as a backward pass starts."""

    def __init__(self, folder):
        self.folder = folder

    def on_start(self, progress):
        engine = progress.engines["model"]
        packed = [one for name, one in engine.frozen.items() if name.endswith("_quantised")]
        backward = engine.backward

        def measuring(loss):
            held = sum(one.ds_tensor.numel() + one.numel() for one in packed)
            share = held / sum(one.ds_numel for one in packed)
            (self.folder / str(torch.distributed.get_rank())).write_text(str(share))
            backward(loss)

        engine.backward = measuring


@pytest.mark.deepspeed
@pytest.mark.slow
def test_zero_3_holds_only_its_share_after_a_forward_pass(pools, job, tmp_path):
    config = tiny.llama_config(hidden_size=160, intermediate_size=480, num_hidden_layers=12)
    job = job | {"model_name_or_path": tiny.save_model(tmp_path / "model", config), "max_steps": 3}
    options = job | {"ds_config": "zero3", "output_dir": tmp_path / "out"}
    pools[2].call(dstrain.train, callbacks=[Held(tmp_path)], **options)
    assert all(0.5 <= float((tmp_path / rank).read_text()) <= 0.6 for rank in "01")


@on(DDP2, ZERO3)
@pytest.mark.parametrize("task", ["dpo", "classification", "seq2seq"])
@pytest.mark.slow
def test_every_task_learns_as_on_the_dequantised_base(train, evaluate, job, tmp_path, layout, task):
    auto, config, rows = {
        "dpo": (CAUSAL, None, tiny.preferences(23)),
        "classification": (transformers.AutoModel, tiny.bert_config(), tiny.labelled(23)),
        "seq2seq": (transformers.AutoModelForSeq2SeqLM, tiny.t5_config(), tiny.pairs(23)),
    }[task]
    model = tiny.save_model(tmp_path / "model", config, auto=auto)
    # Loaded without a head, transformers would take BERT's pooler for one.
    skips = {"llm_int8_skip_modules": []} if task == "classification" else {}
    plain = quantised.save_dequantised(model, tmp_path / "plain", NF4, auto, **skips)
    file = tiny.write_rows(tmp_path / "rows.jsonl", rows)
    job = job | {"dataset": file, "eval_dataset": file, "disable_dropout": True}
    run = train(layout, job, model_name_or_path=model)
    wanted = train(DDP1, job, model_name_or_path=plain, load_in_4bit=False)
    assert_same(adapter_outcome(run.output_dir), adapter_outcome(wanted.output_dir))
    scores = evaluate(layout, model_name_or_path=run.output_dir, precision="fp32")
    assert scores["eval_loss"] == pytest.approx(run.metrics["eval_loss"], abs=1e-5)


def train_family(train, job, folder, family, layout, **more):
    model, auto = families.save(family, folder / "model"), families.auto_class(family)
    plain = quantised.save_dequantised(model, folder / "plain", job, auto)
    job = job | {"max_steps": 2, "disable_dropout": True} | more
    run = train(layout, job, model_name_or_path=model).output_dir
    wanted = train(DDP1, job, model_name_or_path=plain, load_in_4bit=False).output_dir
    assert_same(adapter_outcome(run), adapter_outcome(wanted))
    merged = []
    for one in (run, wanted):
        dstrain.export(one, one / "merged", merge=True)
        merged.append(auto.from_pretrained(one / "merged").state_dict())
    torch.testing.assert_close(*merged)


@on(DDP1, ZERO3)
@pytest.mark.parametrize("targets", ["all-linear", SEVEN], ids=["frozen", "adapted"])
def test_fused_experts_are_quantised_too(train, job, tmp_path, layout, targets):
    train_family(train, job, tmp_path, "qwen3_moe", layout, lora_target_modules=targets)


@pytest.mark.slow
@pytest.mark.deepspeed
@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_learns_and_merges_as_on_the_dequantised_base(train, job, tmp_path, family):
    train_family(train, job, tmp_path, family, ZERO3)


@on(DDP2, ZERO2, ZERO3)
def test_bf16_stays_near_the_oracle(train, job, plain, layout):
    actual = adapter_outcome(train(layout, job, precision="bf16").output_dir)
    wanted = adapters.expected(train, job, plain)
    assert actual.losses == pytest.approx(wanted.losses, rel=2**-8)
    assert actual.grad_norms == pytest.approx(wanted.grad_norms, rel=5 * 2**-8)


@pytest.mark.slow
@pytest.mark.deepspeed
def test_three_ranks_and_deepspeeds_autocast(train, job, tmp_path):
    train_family(train, job, tmp_path, "qwen3_moe", ZERO3_ON_3)
    job = job | {"model_name_or_path": tmp_path / "model", "max_steps": 2}
    wanted = adapter_outcome(train(DDP1, job).output_dir)
    config = shipped("zero3") | {"torch_autocast": {"enabled": True, "dtype": "bfloat16"}}
    actual = adapter_outcome(train(ZERO3, job, ds_config=config, precision="bf16").output_dir)
    assert actual.losses == pytest.approx(wanted.losses, rel=2**-8)


@pytest.mark.slow
def test_it_starts_from_the_adapter_in_a_checkpoint(train, job, sgd_job, plain):
    lora = train(DDP1, job, load_in_4bit=False).output_dir
    network = adapters.load_adapter(plain, lora, is_trainable=True)
    run = train(DDP2, job, load_weights_from=lora)
    assert_same(adapter_outcome(run.output_dir), adapters.trained_by_peft(network, job))
    with pytest.raises(UserError, match="can take only an adapter of its own"):
        train(DDP1, job, load_weights_from=train(DDP1, sgd_job).output_dir)


@on(ZERO3)
def test_check_passes(pools, job, layout):
    options = job | layout.options | {"optim": "adamw_8bit", "learning_rate": 1e-3}
    result, _ = pools[2].call(dstrain.check, **options)
    verdicts = {finding.name: finding.verdict for finding in result.findings}
    assert result.passed, result.failures
    assert {verdicts[name] for name in ("weights", "gradient", "update", "export")} == {"pass"}
