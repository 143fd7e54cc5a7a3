"""An export has all of its source's weights, under the source's names."""

import json
import shutil
import weakref
from dataclasses import replace
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import dstrain
from dstrain import UserError
from dstrain.checkpoint import adapter
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.stored import StoredTensor
from tests.rig import families, tiny
from tests.rig.runs import DDP1, SGD, ZERO3, on, stop_after

FIXTURES = Path(__file__).parent / "fixtures"
NORM = "model.norm.weight"
STANDING_STILL = SGD | {"max_steps": 1, "global_batch_size": 2, "learning_rate": 1e-30}


def weights_in(folder):
    return {
        name: weight
        for file in Path(folder).glob("model*.safetensors")
        for name, weight in load_file(file).items()
    }


def rewrite(folder, change):
    weights = {
        name: one.clone(memory_format=torch.contiguous_format)
        for name, one in change(weights_in(folder)).items()
    }
    save_file(weights, Path(folder, "model.safetensors"), metadata={"format": "pt"})
    return weights


def files_in(folder):
    return {file.name: file.read_bytes() for file in Path(folder).iterdir() if file.is_file()}


def with_prediction_layer(folder, family="mixtral"):
    """As in DeepSeek's and GLM's files, one more layer than transformers loads, with a head."""
    extra = {
        "model.layers.2.eh_proj.weight": torch.randn(32, 64).bfloat16(),
        "model.layers.2.shared_head.head.weight": torch.randn(101, 32),
    }
    rewrite(families.save(family, folder), lambda weights: weights | extra)
    return str(folder), extra


@pytest.mark.parametrize("family", ["mixtral", "gpt_neox", "gemma3"])
def test_untouched_weights_come_back_as_the_source_has_them(train, job, tmp_path, family):
    source = families.save(family, tmp_path / "source")
    folder = train(DDP1, job | STANDING_STILL, model_name_or_path=source).output_dir
    torch.testing.assert_close(weights_in(folder), weights_in(source), atol=1e-20, rtol=0)


@pytest.mark.parametrize(
    "change",
    [
        lambda weights: {name.removeprefix("model."): one for name, one in weights.items()},
        lambda weights: weights | {"lm_head.weight": weights["model.embed_tokens.weight"]},
    ],
    ids=["no prefix, as GPT-2", "a tied head stored too, as Qwen3"],
)
def test_names_that_save_pretrained_would_not_write(train, job, tmp_path, change):
    source = tiny.save_model(tmp_path / "source")
    expected = rewrite(source, change)
    folder = train(DDP1, job | STANDING_STILL, model_name_or_path=source).output_dir
    torch.testing.assert_close(weights_in(folder), expected, atol=1e-20, rtol=0)


@on(ZERO3)
def test_unloaded_weights_are_carried_through_a_resume(train, job, tmp_path, layout):
    source, extra = with_prediction_layer(tmp_path / "source")
    options = job | {"model_name_or_path": source, "output_dir": tmp_path / "out", "max_steps": 2}
    train(layout, options, stop_after(1))
    folder = train(DDP1, options, save_total_limit=1).output_dir
    exported = weights_in(folder)
    assert exported.keys() == weights_in(source).keys()
    torch.testing.assert_close({name: exported[name] for name in extra}, extra, atol=0, rtol=0)

    shutil.rmtree(source)
    dstrain.export(folder / "checkpoint-2", tmp_path / "again")
    again = files_in(tmp_path / "again")
    assert again == {name: files_in(folder)[name] for name in again}
    assert sorted(again.keys() - {"README.md"}) == json.loads(
        (folder / "run.json").read_text()
    ).get("model_files")


def test_a_merge_keeps_the_names_and_grows_an_unloaded_head(train, job, tmp_path):
    source, extra = with_prediction_layer(tmp_path / "source")
    options = {"model_name_or_path": source, "use_peft": True, "added_tokens": "<new>"}
    dstrain.export(train(DDP1, job | options, max_steps=1).output_dir, tmp_path / "m", merge=True)
    merged, name = weights_in(tmp_path / "m"), "model.layers.2.shared_head.head.weight"
    assert merged.keys() == weights_in(source).keys()
    torch.testing.assert_close(merged[name], torch.cat([extra[name], extra[name].mean(0)[None]]))


def test_a_classifier_leaves_its_sources_head_behind(train, job, tmp_path):
    source, _ = with_prediction_layer(tmp_path / "source")
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.labelled(4))
    options = {"model_name_or_path": source, "dataset": rows, "task": "classification"}
    folder = train(DDP1, job | options, max_steps=1).output_dir
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source, num_labels=3)
    model.save_pretrained(tmp_path / "expected")
    assert weights_in(folder).keys() == weights_in(tmp_path / "expected").keys()


def test_fused_experts_are_split_one_layer_at_a_time(train, job, tmp_path):
    source = families.save("mixtral", tmp_path / "source", num_hidden_layers=4)
    folder = train(DDP1, job | STANDING_STILL, model_name_or_path=source).output_dir
    read, storages, most_alive = StoredTensor.read_full, [], 0

    def counting(self, dtype=None):
        nonlocal most_alive
        tensor = read(self, dtype)
        if tensor.ndim == 3:
            storages.append(weakref.ref(tensor.untyped_storage()))
            most_alive = max(most_alive, sum(one() is not None for one in storages))
        return tensor

    with mock.patch.object(StoredTensor, "read_full", counting):
        dstrain.export(folder, tmp_path / "sharded", max_shard_bytes=5000)
    assert (len(storages), most_alive) == (8, 1)
    torch.testing.assert_close(weights_in(tmp_path / "sharded"), weights_in(folder), atol=0, rtol=0)
    _, report = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path / "sharded", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["unexpected_keys"]


def test_experts_that_the_source_stores_transposed(train, job, tmp_path):
    text = families.FAMILIES["qwen3_moe"] | {"head_dim": 8, "rope_parameters": families.MROPE}
    vision = families.QWEN_VISION | {"deepstack_visual_indexes": []}
    config = transformers.Qwen3VLMoeConfig(text_config=text, vision_config=vision)
    source = tiny.save_model(tmp_path / "s", config, auto=transformers.AutoModelForImageTextToText)
    expected = rewrite(
        source, lambda all_: {key: one.mT if one.ndim == 3 else one for key, one in all_.items()}
    )
    folder = train(DDP1, job | STANDING_STILL, model_name_or_path=source).output_dir
    name = "model.language_model.layers.0.mlp.experts.down_proj"
    assert weights_in(folder)[name].shape == expected[name].shape != expected[name].mT.shape
    torch.testing.assert_close(weights_in(folder)[name], expected[name], atol=1e-20, rtol=0)


def test_an_older_checkpoint_gains_its_sources_weights_when_resumed(train, tmp_path):
    folder = shutil.copytree(FIXTURES / "version-1", tmp_path / "out")
    options = json.loads((folder / "expected.json").read_text())["options"]
    rows = FIXTURES / "rows.jsonl"
    inputs = {"model_name_or_path": FIXTURES / "model", "dataset": rows, "eval_dataset": rows}
    assert Checkpoint(folder / "checkpoint-2").lacks_source
    dstrain.export(folder, tmp_path / "before")
    train(DDP1, options | inputs, output_dir=folder)
    names = Checkpoint(folder / "checkpoint-5").model()["source"]["shapes"].keys()
    assert names == weights_in(folder).keys() == weights_in(tmp_path / "before").keys()


def test_a_stored_description_of_the_source_still_exports(tmp_path):
    dstrain.export(FIXTURES / "version-1-source", tmp_path)
    expected = load_file(FIXTURES / "version-1-source/expected.safetensors")
    torch.testing.assert_close(weights_in(tmp_path), expected, atol=1e-20, rtol=0)


def test_a_model_with_code_of_its_own_is_merged_without_running_it(train, job, tmp_path):
    source = Path(tiny.save_model(tmp_path / "source"))
    expected = rewrite(source, lambda weights: weights | {"mtp.weight": torch.ones(3)})
    (source / "modeling_own.py").write_text(
        "import transformers\n\nclass Own(transformers.LlamaForCausalLM):\n    pass\n"
    )
    own = {"architectures": ["Own"], "auto_map": {"AutoModelForCausalLM": "modeling_own.Own"}}
    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | own))
    options = {"model_name_or_path": source, "trust_remote_code": True, "use_peft": True}
    folder = train(DDP1, job | STANDING_STILL | options).output_dir
    dstrain.export(folder, tmp_path / "merged", merge=True)
    torch.testing.assert_close(weights_in(tmp_path / "merged"), expected, atol=1e-20, rtol=0)
    assert (tmp_path / "merged/modeling_own.py").exists()
    with merging_with(lambda weights: weights.pop(NORM)), pytest.raises(UserError, match=NORM):
        dstrain.export(folder, tmp_path / "refused", merge=True)


def merging_with(damage):
    def faulty(model):
        weights, is_untied = adapter.merged_weights(model)
        damage(weights)
        return weights, is_untied

    return mock.patch("dstrain.checkpoint.exporter.merged_weights", faulty)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda weights: weights.pop(NORM), f"{NORM} is missing"),
        (lambda weights: weights.update(delta=weights[NORM]), "delta has no place"),
        (lambda weights: weights.update({NORM: replace(weights[NORM], shape=(5, 7))}), "5, 7"),
    ],
)
def test_an_incomplete_merge_is_refused(tmp_path, damage, message):
    refusal = f"cannot merge this adapter completely: .*{message}"
    with merging_with(damage), pytest.raises(UserError, match=refusal):
        dstrain.export(FIXTURES / "version-1-dpo-lora", tmp_path, merge=True)
    assert not any(tmp_path.iterdir())
