import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

import dstrain
from dstrain import UserError
from tests.rig import oracle
from tests.rig.runs import DDP1, DDP2, ZERO3, assert_same, on, outcome_of

FIXTURES = Path(__file__).parent / "fixtures"
WITHOUT_DEEPSPEED = (
    "import sys; sys.modules['deepspeed'] = None; from dstrain.cli import main; sys.exit(main())"
)


@on(ZERO3)
def test_shards_in_another_dtype_without_deepspeed(train, job, tmp_path, layout):
    folder, out = train(layout, job).output_dir, tmp_path / "exported"
    arguments = [
        "export",
        folder / "checkpoint-5",
        out,
        "--dtype",
        "BF16",
        "--max_shard_size",
        "10KB",
    ]
    subprocess.run([sys.executable, "-c", WITHOUT_DEEPSPEED, *arguments], check=True)
    shards = list(out.glob("model-*.safetensors"))
    assert len(shards) > 3
    assert all(shard.stat().st_size < 11_000 for shard in shards)
    exported = transformers.AutoModelForCausalLM.from_pretrained(out)
    expected = {name: weight.bfloat16() for name, weight in outcome_of(folder).weights.items()}
    torch.testing.assert_close(exported.state_dict(), expected, atol=0, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(out).encode("w0 </s>") == [7, 2]


def test_refusals(train, job, tmp_path):
    folder = train(DDP1, job).output_dir
    with pytest.raises(UserError, match="already holds a model"):
        dstrain.export(folder, folder)
    with pytest.raises(UserError, match="does not exist"):
        dstrain.export(folder / "checkpoint-9", tmp_path / "out")
    with pytest.raises(UserError, match="Choose from fp32, bf16, fp16"):
        dstrain.export(folder, tmp_path / "out", dtype="int8")
    (folder / "checkpoint-5/rank-00000-000.safetensors").write_bytes(b"")
    with pytest.raises(UserError, match="not a whole checkpoint"):
        dstrain.export(folder, tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.hub
def test_frozen_weights_from_the_hub_are_referenced_not_stored(train, job):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    options = {
        "model_name_or_path": name,
        "freeze": "model.embed_tokens,model.layers",
        "max_steps": 2,
    }
    folder = train(DDP1, job | options, global_batch_size=1, save_steps=1).output_dir
    assert sum(file.stat().st_size for file in folder.glob("checkpoint-2/*.safetensors")) < 100_000
    exported = outcome_of(folder).weights
    original = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32
    ).state_dict()
    assert [key for key in original if not torch.equal(original[key], exported[key])] == [
        "model.norm.weight"
    ]


@on(DDP2, ZERO3)
@pytest.mark.parametrize("name", ["version-1", "version-1-stream"])
def test_what_an_earlier_version_stored_still_resumes(train, tmp_path, layout, name):
    """The fixtures are never made again. A change that stores something new adds its own."""
    folder = shutil.copytree(FIXTURES / name, tmp_path / name)
    inputs = {"model_name_or_path": FIXTURES / "model", "dataset": FIXTURES / "rows.jsonl"}
    stored = json.loads((folder / "expected.json").read_text())
    run = train(
        layout, stored["options"] | inputs, eval_dataset=inputs["dataset"], output_dir=folder
    )
    assert "at step 2" in train.output
    assert outcome_of(folder).losses == pytest.approx(stored["losses"], abs=1e-5)
    assert oracle.eval_loss(run.output_dir, inputs["dataset"]) == pytest.approx(
        stored["eval_loss"], abs=1e-5
    )


@on(DDP2)
def test_a_stored_checkpoint_of_split_layers_still_resumes(train, tmp_path, layout):
    folder = shutil.copytree(FIXTURES / "version-2", tmp_path / "out")
    options = json.loads((folder / "expected.json").read_text())["options"]
    options |= {"model_name_or_path": FIXTURES / "two-heads", "dataset": FIXTURES / "rows.jsonl"}
    train(layout, options, output_dir=folder)
    assert "at step 2" in train.output
    assert_same(outcome_of(folder), oracle.train(**options))


@pytest.mark.bitsandbytes
@on(DDP2)
def test_a_stored_adapter_of_a_quantised_base_still_resumes(train, tmp_path, layout):
    folder = shutil.copytree(FIXTURES / "version-1-qlora", tmp_path / "out")
    stored, rows = json.loads((folder / "expected.json").read_text()), FIXTURES / "rows.jsonl"
    dstrain.export(folder, tmp_path / "merged", merge=True, base_model=FIXTURES / "model")
    assert oracle.eval_loss(tmp_path / "merged", rows) == pytest.approx(
        stored["merged_loss"], abs=1e-5
    )
    inputs = {"model_name_or_path": FIXTURES / "model", "dataset": rows, "output_dir": folder}
    run = train(layout, stored["options"] | inputs)
    assert "at step 2" in train.output
    assert run.metrics["loss"] == pytest.approx(stored["loss"], abs=1e-4)


@on(DDP2, ZERO3)
def test_a_stored_adapter_average_and_references_still_resume(train, tmp_path, layout):
    folder = shutil.copytree(FIXTURES / "version-1-dpo-lora", tmp_path / "out")
    stored = json.loads((folder / "expected.json").read_text())
    pairs = folder / "pairs.jsonl"
    inputs = {"model_name_or_path": FIXTURES / "model", "dataset": pairs, "eval_dataset": pairs}
    run = train(layout, stored["options"] | inputs, output_dir=folder)
    assert "at step 2" in train.output
    assert "scoring the pairs" not in train.output
    assert run.metrics["eval_loss"] == pytest.approx(stored["eval_loss"], abs=1e-5)
    dstrain.export(folder / "checkpoint-2", tmp_path / "merged", merge=True)
    merged_loss = oracle.eval_loss(tmp_path / "merged", FIXTURES / "rows.jsonl")
    assert merged_loss == pytest.approx(stored["merged_loss"], abs=1e-5)


@on(DDP2)
def test_a_stored_rollout_still_resumes(train, tmp_path, layout):
    folder = shutil.copytree(FIXTURES / "version-1-grpo", tmp_path / "out")
    stored = json.loads((folder / "expected.json").read_text())
    inputs = {"model_name_or_path": FIXTURES / "model", "dataset": folder / "prompts.jsonl"}
    train(layout, stored["options"] | inputs, output_dir=folder)
    assert "at step 1" in train.output
    assert outcome_of(folder).grad_norms == pytest.approx(stored["grad_norms"], abs=1e-5)
