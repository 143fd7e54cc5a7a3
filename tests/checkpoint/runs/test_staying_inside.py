"""A run writes and removes only in its own folder, and leaves the user's links alone."""

import contextlib
import json
import os
import shutil
from functools import partial
from pathlib import Path

import cloudpickle
import pytest
import torch
from safetensors.torch import load_file

import dstrain
from dstrain import RunConfig, UserError
from dstrain.checkpoint.manifest import read_manifest, write_manifest
from dstrain.models.source import ModelSource
from tests.rig import modules
from tests.rig.runs import DDP1, DDP2, after_step, metrics, on, replace_folder, stop_after


def tree(folder):
    return {
        file.relative_to(folder): file.is_file() and file.read_bytes() for file in folder.rglob("*")
    }


@on(DDP1, DDP2)
@pytest.mark.parametrize("step", [2, 5])
def test_a_run_whose_folder_was_replaced_leaves_the_new_one_alone(
    train, job, pools, tmp_path, layout, step
):
    out, other = tmp_path / "out", tmp_path / "other"
    train(DDP1, job, output_dir=other, seed=1, save_steps=1)
    (other / "STOP").touch()
    swap = partial(replace_folder, out, other, tmp_path / "moved")
    with pytest.raises(UserError, match="was moved, removed or taken over"):
        train(layout, job, [partial(after_step, step, swap)], output_dir=out, save_steps=1)
    pools[layout.ranks].close()  # one rank's failure breaks the group
    assert tree(out) == tree(other)
    assert train(DDP1, job, output_dir=tmp_path / "moved").step == 5
    assert [line["step"] for line in metrics(tmp_path / "moved")] == [1, 2, 3, 4, 5]


def test_links_in_the_folder_are_respected(train, job, tmp_path):
    out, archive = tmp_path / "out", tmp_path / "archive"
    options = job | {"output_dir": out, "save_steps": 1}
    train(DDP1, options, stop_after(2))
    archive.mkdir()
    for name in ("checkpoint-2", "metrics.jsonl"):
        (out / name).symlink_to(shutil.move(out / name, archive))
    (out / "keep").symlink_to("checkpoint-1")
    (out / ".checkpoint-9.partial").symlink_to(archive)
    kept = tree(archive / "checkpoint-2")
    train(DDP1, options)
    assert "at step 2" in train.output
    assert sorted(path.name[-1] for path in out.glob("checkpoint-*")) == list("1245")
    assert tree(archive / "checkpoint-2") == kept
    assert (out / "metrics.jsonl").is_symlink()
    assert len(metrics(archive)) == 5


def test_a_copy_made_of_links_leaves_the_original_as_it_was(train, job, tmp_path):
    original, copy = tmp_path / "original", tmp_path / "copy"
    train(DDP1, job, output_dir=original, save_steps=1)
    shutil.copytree(original, copy, copy_function=os.symlink)
    before = tree(original)
    train(DDP1, job, output_dir=copy, max_steps=8, save_steps=1)
    assert tree(original) == before
    assert len(metrics(copy)) == 8


def test_a_log_that_is_a_link_to_some_other_file_does_not_overwrite_it(train, job, tmp_path):
    out, notes = tmp_path / "out", tmp_path / "notes.txt"
    train(DDP1, job, stop_after(2), output_dir=out)
    notes.write_text("mine\n")
    for name in ("starts.jsonl", "logs/rank-0.log", ".run.json.partial"):
        (out / name).unlink(missing_ok=True)
        (out / name).symlink_to(notes)
    train(DDP1, job, output_dir=out)
    assert notes.read_text() == "mine\n"


@pytest.mark.parametrize("name", ["assets/{}", "assets/../../../notes.txt", "{}", "../notes.txt"])
def test_no_name_in_a_manifest_leads_outside(train, job, tmp_path, name):
    checkpoint = train(DDP1, job, max_steps=1).output_dir / "checkpoint-1"
    manifest = read_manifest(checkpoint)
    manifest["files"][name.format(tmp_path / "notes.txt")] = manifest["files"]["assets/config.json"]
    write_manifest(checkpoint, manifest)
    with pytest.raises(UserError, match="leads out of its folder"):
        dstrain.export(checkpoint, tmp_path / "exported")
    assert not (tmp_path / "notes.txt").exists()


def test_no_name_in_an_index_of_weights_leads_outside(model, tmp_path):
    folder = Path(shutil.copytree(model, tmp_path / "model"))
    (folder / "model.safetensors").rename(tmp_path / "model.safetensors")
    index = {"weight_map": {"lm_head.weight": "../model.safetensors"}}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(UserError, match="leads out of its folder"):
        ModelSource.open(RunConfig(model_name_or_path=folder)).fetch_weights()


def wander(home, elsewhere):
    class Wandering(dstrain.Callback):
        def on_step(self, progress):
            os.chdir(elsewhere / str(progress.step % 2))

    with contextlib.chdir(home):
        options = modules.OPTIONS | {"output_dir": "out", "save_steps": 1}
        with modules.trainer(
            options, tests=(modules.X, modules.Y), callbacks=[Wandering()]
        ) as trainer:
            os.chdir(elsewhere)
            return trainer.train().output_dir, trainer.cpu_model(best=True).state_dict()


def test_relative_paths_are_fixed_when_a_trainer_is_made(pools, tmp_path):
    for name in ("home", "elsewhere/0", "elsewhere/1"):
        (tmp_path / name).mkdir(parents=True)
    call = cloudpickle.dumps(partial(wander, tmp_path / "home", tmp_path / "elsewhere"))
    folder, best = cloudpickle.loads(pools[1].call(modules.call_pickled, call)[0])
    assert folder == tmp_path / "home/out"
    torch.testing.assert_close(best, load_file(folder / "model.safetensors"))
    assert not any(map(Path.is_file, (tmp_path / "elsewhere").rglob("*")))
