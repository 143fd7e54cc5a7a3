"""What a second command does to an output folder."""

import errno
import json
import os
import shutil
from functools import partial
from unittest import mock

import pytest
from filelock import FileLock

import dstrain
from dstrain import RunConfig, UserError
from dstrain.checkpoint.runs.identity import default_output_dir
from tests.rig import oracle, tiny
from tests.rig.runs import DDP1, DDP2, after_step, assert_same, interrupt, metrics, outcome_of


def contents(folder):
    files = (file for file in folder.rglob("*") if file.is_file() and file.name != ".lock")
    return {file: (file.read_bytes(), file.stat().st_mtime_ns) for file in files}


@pytest.fixture
def unfinished(train, job, tmp_path):
    """The options of a run that was interrupted at step 4, with checkpoints of steps 2 and 4."""
    options = job | {"output_dir": tmp_path / "out", "save_steps": 2}
    train(DDP2, options, [partial(after_step, 4, interrupt)])
    return options


def test_what_a_run_leaves(train, job):
    run = train(DDP2, job, ds_config="zero0", eval_dataset=job["dataset"])
    assert {file.name for file in run.output_dir.iterdir()} >= {
        *("config.json", "model.safetensors", "tokenizer.json", "run.json", "ds_config.json"),
        *("metrics.jsonl", "checkpoint-5", "latest"),
    }
    record = json.loads((run.output_dir / "run.json").read_text())
    assert (record["backend"], record["world_size"], record["status"]) == ("ddp", 2, "finished")
    assert record["options"].keys() == RunConfig.model_fields.keys()
    assert (record["options"]["max_length"], record["options"]["per_device_train_batch_size"]) == (
        128,
        5,
    )
    lines = metrics(run.output_dir)
    assert list(lines[0]) == [
        "step",
        "epoch",
        "loss",
        "grad_norm",
        "learning_rate",
        "mean_token_accuracy",
        "num_tokens",
        "tokens_per_second",
        "model_flops_per_second",
        "utilisation",
        "peak_memory_bytes",
    ]
    assert [line["epoch"] for line in lines] == pytest.approx(
        [10 / 23, 20 / 23, 1, 33 / 23, 43 / 23]
    )
    examples = oracle.read_examples(job["model_name_or_path"], job["dataset"])
    assert lines[2]["num_tokens"] == sum(len(tokens) for tokens, _ in examples)
    assert run.metrics == lines[-1] | metrics(run.output_dir, "eval_loss")[-1]
    assert {file.suffix for file in run.output_dir.glob("checkpoint-5/**/*.*")} == {
        ".json",
        ".safetensors",
        ".jinja",
    }


def test_rerunning_a_finished_run_changes_nothing(train, job):
    folder = train(DDP2, job).output_dir
    before = contents(folder)
    assert train(DDP1, job, output_dir=folder).step == 5
    assert "nothing to do" in train.output
    assert contents(folder) == before


@pytest.mark.parametrize(
    "longer", [{"max_steps": 6}, {"max_steps": None, "num_train_epochs": 2}], ids=str
)
def test_a_longer_run_continues_a_finished_one(train, job, longer):
    job = job | {"lr_scheduler_type": "constant"}
    folder = train(DDP2, job, max_steps=3).output_dir
    train(DDP1, job | longer, output_dir=folder)
    assert_same(outcome_of(folder), oracle.train(**job | {"max_steps": 6}, rate_at=lambda _: 1e-3))


def test_a_run_killed_before_its_export_only_exports(train, unfinished):
    folder = train(DDP2, unfinished).output_dir
    expected = outcome_of(folder)
    (folder / "config.json").unlink()
    record = json.loads((folder / "run.json").read_text())
    del record["final_step"]
    (folder / "run.json").write_text(json.dumps(record | {"status": "unfinished"}))
    train(DDP1, unfinished)
    assert_same(outcome_of(folder), expected, tolerance=0)


def test_a_changed_result_option_is_refused_by_name(train, unfinished, tmp_path):
    before = contents(unfinished["output_dir"])
    changes = {
        "seed": 1,
        "learning_rate": 0.01,
        "global_batch_size": 8,
        "max_steps": 4,
        "dataset": tiny.write_rows(tmp_path / "other.jsonl", tiny.pairs(23, seed=1)),
        "model_name_or_path": tiny.save_model(tmp_path / "other", seed=1),
    }
    for name, value in changes.items():
        with pytest.raises(
            UserError, match=f"--{name} was .*(.|\n)*--output_dir(.|\n)*--load_weights_from"
        ) as refusal:
            train(DDP2, unfinished | {name: value})
        assert (f"--allow_changed {name}" in str(refusal.value)) == (name != "model_name_or_path")
    assert contents(unfinished["output_dir"]) == before


def test_data_is_known_by_its_content_not_its_path(train, unfinished, job, tmp_path):
    moved = {
        "dataset": shutil.copy(job["dataset"], tmp_path / "moved.jsonl"),
        "model_name_or_path": shutil.copytree(job["model_name_or_path"], tmp_path / "moved"),
    }
    assert train(DDP1, unfinished | moved).step == 5
    tiny.write_rows(moved["dataset"], tiny.pairs(22))
    with pytest.raises(UserError, match="gives other examples than it did"):
        train(DDP1, unfinished | moved)


def test_an_allowed_change_goes_on_with_a_notice(train, unfinished):
    run = train(
        DDP1, unfinished, learning_rate=0.01, allow_changed="learning_rate", precision="bf16"
    )
    assert "notice: --learning_rate was 0.001, and is now 0.01" in train.output
    assert "the precision changes from fp32 to bf16" in train.output
    assert run.metrics["learning_rate"] == pytest.approx(0.002)


def test_loading_weights_only(train, unfinished, job, tmp_path):
    checkpoint = unfinished["output_dir"] / "checkpoint-2"
    dstrain.export(checkpoint, tmp_path / "exported")
    run = train(DDP2, job, load_weights_from=checkpoint)
    assert_same(
        outcome_of(run.output_dir),
        oracle.train(**job | {"model_name_or_path": tmp_path / "exported"}),
    )
    wider = tiny.save_model(tmp_path / "wider", tiny.llama_config(intermediate_size=48))
    with pytest.raises(UserError, match="does not fit this model: .*gate_proj.weight"):
        train(DDP2, job, load_weights_from=checkpoint, model_name_or_path=wider)


@pytest.mark.parametrize("is_same_folder", [True, False])
def test_resuming_from_a_named_checkpoint(train, unfinished, job, tmp_path, is_same_folder):
    first = unfinished["output_dir"]
    options = unfinished | {"resume_from_checkpoint": first / "checkpoint-2", "save_total_limit": 9}
    options["output_dir"] = first if is_same_folder else tmp_path / "elsewhere"
    train(DDP1, options, [partial(after_step, 3, interrupt)])
    assert (first / ("set-aside/checkpoint-4" if is_same_folder else "checkpoint-4")).exists()
    folder = train(DDP2, options).output_dir
    assert "at step 3" in train.output
    assert [line["loss"] for line in metrics(folder)][-3:] == pytest.approx(
        oracle.train(**job).losses[2:], abs=1e-5
    )


def flip_a_byte(file):
    content = bytearray(file.read_bytes())
    content[-9] ^= 1
    file.write_bytes(content)


def edit_the_step(manifest):
    manifest.write_text(manifest.read_text().replace('"step": 4', '"step": 3'))


SHARD = "rank-00001-000.safetensors"


@pytest.mark.parametrize(
    ("file", "damage", "why"),
    [
        (SHARD, lambda file: os.truncate(file, 100), "has 100 of its"),
        (SHARD, flip_a_byte, "does not match its checksum"),
        (SHARD, os.remove, "is missing"),
        ("manifest.json", os.remove, "it has no manifest.json"),
        ("manifest.json", lambda file: os.truncate(file, 100), "not valid JSON"),
        ("manifest.json", edit_the_step, "does not match its checksum"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_checkpoint_is_set_aside_for_the_one_before(
    train, unfinished, job, file, damage, why
):
    folder = unfinished["output_dir"]
    damage(folder / "checkpoint-4" / file)
    train(DDP2, unfinished)
    assert why in train.output
    assert "at step 2" in train.output
    assert (folder / "set-aside/checkpoint-4").is_dir()
    assert_same(outcome_of(folder), oracle.train(**job))


def test_with_no_whole_checkpoint_a_run_never_starts_again(train, unfinished):
    folder = unfinished["output_dir"]
    for step in (2, 4):
        flip_a_byte(folder / f"checkpoint-{step}" / SHARD)
    before = contents(folder)
    with pytest.raises(UserError, match="no whole checkpoint of it\n  checkpoint-4 is damaged"):
        train(DDP2, unfinished)
    assert contents(folder) == before


def test_an_unfinished_run_whose_checkpoints_are_gone_never_starts_again(train, unfinished):
    for checkpoint in unfinished["output_dir"].glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    with pytest.raises(UserError, match="no checkpoint to go on from"):
        train(DDP2, unfinished)


def test_a_newer_format_is_not_taken_for_damage(train, unfinished):
    manifest = unfinished["output_dir"] / "checkpoint-4/manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | {"version": 99}))
    with pytest.raises(UserError, match="Upgrade dstrain"):
        train(DDP2, unfinished)


@pytest.mark.parametrize(
    "name", ["config.json", "model.safetensors", "checkpoint-500", "ds_config.json", "run.json"]
)
def test_another_programs_results_are_never_overwritten(train, job, tmp_path, name):
    (tmp_path / name).write_text("{}")
    with pytest.raises(UserError, match=f"holds {name}, which no dstrain run wrote"):
        train(DDP2, job, output_dir=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == [name]


def test_a_final_model_without_checkpoints_is_never_overwritten(train, job):
    folder = train(DDP1, job).output_dir
    shutil.rmtree(folder / "checkpoint-5")
    (folder / "metrics.jsonl").unlink()
    before = contents(folder)
    assert train(DDP1, job, output_dir=folder).step == 5
    assert "nothing to do" in train.output
    for changes in ({"max_steps": 6}, {"seed": 1}):
        with pytest.raises(UserError, match="another --output_dir"):
            train(DDP1, job | changes, output_dir=folder)
    assert contents(folder) == before


def test_two_live_runs_cannot_share_a_folder(train, job, tmp_path):
    with FileLock(tmp_path / ".lock"), pytest.raises(UserError, match="another live run"):
        train(DDP2, job, output_dir=tmp_path)


def without_locks():
    refusing = mock.Mock(side_effect=OSError(errno.ENOSYS, "not implemented"))
    return mock.patch("dstrain.checkpoint.runs.claim.fcntl", flock=refusing, LOCK_EX=0, LOCK_NB=0)


def test_a_file_system_without_locks_gets_a_notice(train, job):
    assert train(DDP1, job, [without_locks]).step == 5
    assert "has no locks" in train.output


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"dataset": None}, "a model is given, but no --dataset"),
        ({"model_name_or_path": None}, "no --model_name_or_path"),
        ({"dataset": "missing.jsonl"}, "missing.jsonl does not exist"),
        ({"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2}, "contradict"),
        ({"dataset": "https://me:pw@store.invalid/a.csv"}, r"//\*\*\*@store.invalid/a.csv does"),
        ({"wandb_project": "maths"}, "--wandb_project needs --report_to wandb"),
        ({"freeze": "nothing*"}, "matches no parameter"),
        ({"validation_split": 0.1, "metric_for_best_model": "accuracy"}, "never computed"),
    ],
    ids=str,
)
def test_a_refused_run_leaves_no_folder(train, job, tmp_path, changes, message):
    with pytest.raises(UserError, match=message):
        train(DDP2, job | changes, output_dir=tmp_path / "new/run")
    assert not (tmp_path / "new").exists()


def test_the_default_folder_follows_the_result_not_the_layout():
    def folder(**options):
        return default_output_dir(
            RunConfig(model_name_or_path="org/name", dataset="a.csv", **options)
        )

    assert folder().startswith("runs/name-")
    assert folder() == folder(
        ds_config="zero3", per_device_train_batch_size=1, bf16=True, max_steps=9
    )
    assert len({folder(), folder(seed=1), folder(global_batch_size=8)}) == 3
