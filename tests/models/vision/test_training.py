"""Vision-language models learn what their own processor and forward pass would teach them."""

import functools
import io
import json
import shutil
import sys
from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers

import dstrain
from dstrain import UserError, cli
from dstrain.core.logs.redaction import printable
from dstrain.models.vision import attention
from tests.rig import adapters, oracle, tiny, vision
from tests.rig.runs import (
    DDP1,
    DDP2,
    DDP3,
    ZERO1,
    ZERO2,
    ZERO3,
    assert_same,
    metrics,
    on,
    outcome_of,
    stop_after,
)

slow = pytest.mark.slow
families = pytest.mark.parametrize("family", vision.FAMILIES)


@pytest.fixture(scope="module")
def jobs(sgd_job, tmp_path_factory):
    rows = vision.write_rows(tmp_path_factory.mktemp("pictures"))
    own = {"dataset": rows, "global_batch_size": 4, "max_steps": 3, "weight_decay": 0.0}

    @functools.cache
    def job(family):
        model = vision.save(family, tmp_path_factory.mktemp(family))
        return sgd_job | own | {"model_name_or_path": model, "learning_rate": 0.05}

    return job


def outcome(folder):
    return outcome_of(folder, vision.AUTO)


@families
def test_a_family_follows_the_oracle_packed(train, jobs, family):
    job = jobs(family)
    assert_same(outcome(train(DDP2, job).output_dir), vision.train(job))
    assert "Forward    packed" in train.output


@slow
@on(ZERO3)
@pytest.mark.parametrize("family", vision.OTHERS)
def test_the_probe_accepts_other_families(train, predict, jobs, layout, family):
    job = jobs(family) | {"freeze_vision_tower": False}
    folder = train(layout, job).output_dir
    assert_same(outcome(folder), vision.train(job))
    lines = predict(DDP2, model_name_or_path=folder, max_new_tokens=3, precision="fp32")
    assert [line["prediction"] for line in lines] == vision.replies(folder, job["dataset"], 3)


@slow
@on(ZERO1.split(tensor=2))
def test_tensor_parallelism(train, jobs, tmp_path, layout):
    job = jobs("llava") | {
        "model_name_or_path": vision.save("llava", tmp_path, num_key_value_heads=2)
    }
    assert_same(outcome(train(layout, job).output_dir), vision.train(job))


@on(ZERO3)
@pytest.mark.parametrize(
    "family", [pytest.param(one, marks=[slow] * (one != "qwen3_vl")) for one in vision.FAMILIES]
)
def test_a_trained_tower_resumes_on_another_layout(train, jobs, tmp_path, layout, family):
    job = jobs(family) | {"freeze_vision_tower": False, "output_dir": tmp_path / "run"}
    train(layout, job, stop_after(2), eval_dataset=job["dataset"], eval_steps=1)
    assert_same(outcome(train(DDP2, job).output_dir), vision.train(job))


@slow
@families
@pytest.mark.parametrize(
    ("layout", "options"),
    [
        (DDP3, {"freeze_vision_tower": False, "packing": False}),
        pytest.param(ZERO3, {"gradient_checkpointing": True}, marks=pytest.mark.deepspeed),
    ],
    ids=["padded", "zero3"],
)
def test_a_family_on_other_layouts(train, jobs, family, layout, options):
    job = jobs(family) | options
    run = train(layout, job, per_device_train_batch_size=1 + (layout == DDP3))
    assert_same(outcome(run.output_dir), vision.train(job))


@slow
@on(ZERO1, ZERO2)
def test_the_other_stages_in_bf16(train, jobs, layout):
    job = jobs("gemma3") | {"freeze_vision_tower": False}
    folder = train(layout, job, precision="bf16").output_dir
    assert outcome(folder).losses == pytest.approx(vision.train(job).losses, rel=2**-8)


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("qwen2_5_vl", DDP1),
        *(pytest.param(one, ZERO3, marks=[slow, pytest.mark.deepspeed]) for one in vision.FAMILIES),
    ],
    ids=str,
)
def test_predictions_are_those_of_transformers(predict, evaluate, jobs, family, layout):
    model, rows = jobs(family)["model_name_or_path"], jobs(family)["dataset"]
    given = {"model_name_or_path": model, "precision": "fp32", "per_device_eval_batch_size": 3}
    lines = predict(layout, dataset=rows, max_new_tokens=5, **given)
    assert [line["prediction"] for line in lines] == vision.replies(model, rows, 5)
    network, examples = vision.AUTO.from_pretrained(model), vision.examples_of(model, rows)
    wanted = vision.mean_loss(network, examples).item()
    assert evaluate(layout, eval_dataset=rows, **given)["eval_loss"] == pytest.approx(wanted)


def test_the_same_text_with_another_image_has_another_loss(train, jobs, tmp_path):
    job = jobs("llava") | {"dataset": vision.write_rows(tmp_path, [1, 0, 1]), "learning_rate": 0.0}
    first, _, other = outcome(train(DDP1, job, global_batch_size=1).output_dir).losses
    assert abs(first - other) > 1e-3


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("idefics3", {}),
        pytest.param("gemma3", {"freeze_vision_tower": False}, marks=slow),
        pytest.param("qwen3_vl", {"freeze_projector": True}, marks=slow),
        pytest.param("llava", {"freeze_vision_tower": False}, marks=slow),
    ],
)
@on(ZERO3)
def test_lora_follows_peft_and_merges(train, jobs, tmp_path, family, options, layout):
    job = jobs(family) | adapters.LORA | options
    start = train(DDP1, job, max_steps=1, learning_rate=0.0).output_dir
    base = vision.AUTO.from_pretrained(job["model_name_or_path"])
    network = peft.PeftModel.from_pretrained(base, start, is_trainable=True)
    names = " ".join(name for name, one in network.named_parameters() if one.requires_grad)
    assert ("modules_to_save" in names) != options.get("freeze_projector", False)
    assert ("encoder.layers" in names) != options.get("freeze_vision_tower", True)
    expected = vision.train(job, network, frozen=lambda _: False)
    folder = train(layout, job).output_dir
    assert [line["loss"] for line in metrics(folder)] == pytest.approx(expected.losses, abs=1e-5)
    dstrain.export(folder, tmp_path / "merged", merge=True)
    examples = vision.examples_of(tmp_path / "merged", job["dataset"])
    both = vision.AUTO.from_pretrained(tmp_path / "merged"), network
    merged, wanted = (vision.mean_loss(one, examples).item() for one in both)
    assert merged == pytest.approx(wanted, abs=1e-5)


@slow
@pytest.mark.bitsandbytes
@pytest.mark.parametrize("family", ["idefics3", "qwen2_5_vl"])
@on(ZERO3)
def test_check_passes_qlora(pools, jobs, family, layout):
    job = jobs(family) | adapters.LORA | {"load_in_4bit": True}
    result, _ = pools[2].call(dstrain.check, **job | layout.options)
    assert result.passed, result.failures


def write_pairs(job, folder):
    shutil.copytree(Path(job["dataset"]).parent, folder)
    other = [{"role": "assistant", "content": [{"type": "text", "text": "No."}]}]
    rows = oracle.read_rows(job["dataset"])
    pairs = [row | {"chosen": row.pop("completion"), "rejected": other} for row in rows]
    return tiny.write_rows(folder / "pairs.jsonl", [one | {"completion": None} for one in pairs])


@on(ZERO3)
@pytest.mark.parametrize("family", ["gemma3", pytest.param("qwen2_5_vl", marks=slow)])
def test_dpo_shares_a_pairs_image(train, jobs, tmp_path, family, layout):
    job = jobs(family) | {"dataset": write_pairs(jobs(family), tmp_path / "pairs")}
    model, rows = job["model_name_or_path"], job["dataset"]
    reference = vision.AUTO.from_pretrained(model).requires_grad_(False)

    def loss_of(network, pairs):
        def gain(one):
            return (vision.losses_of(reference, one) - vision.losses_of(network, one)).sum()

        return -F.logsigmoid(0.1 * torch.stack([gain(a) - gain(b) for a, b in pairs])).mean()

    sides = (vision.examples_of(model, rows, side, True) for side in ("chosen", "rejected"))
    how = {"examples": list(zip(*sides, strict=True)), "loss_of": loss_of}
    expected = vision.train(job | {"dataset": jobs(family)["dataset"]}, **how)
    assert_same(outcome(train(layout, job).output_dir), expected)


def low_tokens(completion_ids, **_):
    return [sum(token < 128 for token in ids) for ids in completion_ids]


GRPO = {"reward_funcs": f"{__file__}:low_tokens", "num_generations": 3, "max_completion_length": 6}


@slow
@on(ZERO3)
def test_grpo_resumes_within_a_rollout(train, jobs, tmp_path, layout):
    job = jobs("qwen3_vl") | GRPO | {"num_iterations": 2, "beta": 0.1, "max_steps": 4}
    train(layout, job, stop_after(1), output_dir=tmp_path / "run")
    resumed = train(DDP2, job, output_dir=tmp_path / "run").output_dir
    assert_same(outcome(resumed), outcome(train(DDP1, job, packing=False).output_dir))
    assert all(line["grad_norm"] > 0 for line in metrics(resumed))


@slow
@pytest.mark.parametrize("task", ["grpo", "kto", "orpo", "distillation"])
def test_check_passes_the_other_tasks(pools, jobs, tmp_path, task):
    job = jobs("qwen2_5_vl") | {"task": task} | (GRPO if task == "grpo" else {})
    if task == "distillation":
        teacher = train_of(pools, jobs("qwen2_5_vl"), tmp_path / "teacher")
        job |= {"teacher_model_name_or_path": teacher}
    elif task != "grpo":
        job |= {"dataset": write_pairs(job, tmp_path / "pairs")}
    result, _ = pools[2].call(dstrain.check, **job)
    assert result.passed, result.failures


def train_of(pools, job, folder):
    pools[1].call(dstrain.train, **job, output_dir=folder)
    return str(folder)


@pytest.mark.parametrize(("family", "pixels"), [("qwen3_vl", 256), ("idefics3", 256)])
def test_the_export_scales_images_as_training_did(train, jobs, family, pixels):
    job = jobs(family) | {"max_steps": 1, "eval_dataset": jobs(family)["dataset"]}
    run = train(DDP1, job, image_max_pixels=pixels)
    own, before = (
        vision.examples_of(one, job["dataset"])
        for one in (run.output_dir, job["model_name_or_path"])
    )
    assert own[1][1] < before[1][1]
    served = vision.mean_loss(vision.AUTO.from_pretrained(run.output_dir), own).item()
    assert run.metrics["eval_loss"] == pytest.approx(served, abs=1e-5)


def test_a_resume_notices_a_changed_image_but_not_a_moved_one(train, jobs, tmp_path):
    (tmp_path / "a").mkdir()
    job = jobs("llava") | {"output_dir": tmp_path / "run"}
    train(DDP1, job, stop_after(1), dataset=vision.write_rows(tmp_path / "a"))
    job["dataset"] = (tmp_path / "a").rename(tmp_path / "b") / "rows.jsonl"
    train(DDP1, job, stop_after(2))
    vision.picture(99, (24, 24)).save(tmp_path / "b" / "9-0.png")
    with pytest.raises(UserError, match="data"):
        train(DDP1, job)
    assert "an image has changed" in train.output


def test_a_stream_learns_the_same(train, jobs):
    job = jobs("llava") | {"max_steps": 2}
    assert_same(outcome(train(DDP1, job, streaming=True).output_dir), vision.train(job))


def test_what_cannot_work_is_refused(train, jobs, language_job):
    job, text = jobs("llava"), language_job["model_name_or_path"]
    for changes, message in (
        ({"sequence_parallel_size": 2}, "the rows have images"),
        ({"model_name_or_path": text}, "line 2: .*reads only text"),
        ({"model_name_or_path": text, "image_max_pixels": 99}, "takes no images"),
        ({"dataset": language_job["dataset"], "freeze_projector": True}, "no training row has an"),
    ):
        with pytest.raises(UserError, match=message):
            train(DDP2, job | changes)


def a_call_for_each_image():
    whole = transformers.LlavaModel.get_image_features

    def one_by_one(model, pixel_values, **arguments):
        for image in pixel_values[1:]:
            whole(model, image[None], **arguments)
        return whole(model, pixel_values, **arguments)

    return mock.patch.object(transformers.LlavaModel, "get_image_features", one_by_one)


@slow
@on(ZERO3)
def test_a_tower_that_would_hang_zero_3_is_refused(train, jobs, layout):
    with pytest.raises(UserError, match="calls a layer once for each image"):
        train(layout, jobs("llava"), [a_call_for_each_image])


def test_chat_and_plan_take_images(jobs, monkeypatch, capsys, tmp_path):
    model, rows = jobs("gemma3")["model_name_or_path"], vision.write_rows(tmp_path, [1])
    monkeypatch.setattr(sys, "stdin", io.StringIO(f"/image {tmp_path / '0-0.png'}\nSay.\n"))
    assert cli.main(["chat", model, "--max_new_tokens=4", "--precision=fp32"]) == 0
    assert capsys.readouterr().out == printable(vision.replies(model, rows, 4)[0]) + "\n"

    def peak(*flags):
        arguments = [f"--model_name_or_path={model}", f"--dataset={rows}", "--json", *flags]
        assert cli.main(["plan", *arguments]) == 0
        return json.loads(capsys.readouterr().out)["memory"]["model_state_bytes"]

    assert peak("--freeze_projector") < peak() < peak("--freeze_vision_tower=false")


def test_the_towers_attention_is_torchs(monkeypatch):
    torch.manual_seed(0)
    states = [torch.randn(2, 256, 3, 8).bfloat16().transpose(1, 2) for _ in range(3)]
    wanted = F.scaled_dot_product_attention(*(one.float() for one in states), scale=0.25)
    monkeypatch.setattr(attention, "_has_amx", lambda: False)
    monkeypatch.setattr(attention, "sdpa_attention_forward", None)
    output, _ = attention.attend_by_head(None, *states, None, scaling=0.25, is_causal=False)
    assert (output.transpose(1, 2) - wanted).norm() < 4 * 2**-8 * wanted.norm()
