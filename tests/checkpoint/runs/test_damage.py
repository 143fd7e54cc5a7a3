"""One file of a run's folder or cache is damaged at random, and the command is run again.

The outcome must be the unbroken run's model or a clear error. `--cases 2000` tries more.
"""

import json
import re
import shutil

import datasets
import pytest

from dstrain import UserError
from dstrain.checkpoint.store import locate
from dstrain.data.examples import Example, Preference
from dstrain.models.tasks.references import References
from tests.checkpoint.runs.scenes import Scene, try_cases
from tests.rig import modules, tiny
from tests.rig.runs import DDP1, stop_after

KINDS = ("full", "dpo", "module")
STARTS = [(kind, is_finished) for kind in KINDS for is_finished in (False, True)]


@pytest.mark.parametrize(("kind", "is_finished"), STARTS)
def test_damage_never_changes_the_model(pools, job, tmp_path, pytestconfig, kind, is_finished):
    options = {"output_dir": tmp_path / "live/out", "save_steps": 2, "eval_steps": 2}
    if kind == "module":
        options |= modules.OPTIONS | {"histogram_steps": 2}
    elif kind == "full":
        options |= job | {"eval_dataset": job["dataset"], "load_best_model_at_end": True}
        options |= {"eval_samples": 1, "max_new_tokens": 2}
    else:
        pairs = tiny.write_rows(tmp_path / "pairs.jsonl", tiny.preferences(23))
        options |= job | {"dataset": pairs, "validation_split": 0.1, "use_peft": True}
    cases = pytestconfig.getoption("cases") or 36
    seeds = range(STARTS.index((kind, is_finished)), cases, len(STARTS))
    (outcomes,) = pools[1].call(
        try_cases, Scene(kind, options, tmp_path / "live"), is_finished, seeds
    )
    print(outcomes)
    # There are two checkpoints, so the loss of any one file loses nothing.
    assert outcomes == {"the same model": len(seeds)}


@pytest.fixture
def finished(train, job, tmp_path):
    options = job | {"output_dir": tmp_path / "out", "eval_dataset": job["dataset"]}
    train(DDP1, options, save_steps=2, metric_for_best_model="loss")
    return options | {"metric_for_best_model": "loss"}


def flip_last_byte(file):
    content = file.read_bytes()
    file.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_an_altered_model_is_kept_aside_and_exported_again(train, evaluate, finished, pools):
    out = finished["output_dir"]
    weights, score = (out / "model.safetensors").read_bytes(), evaluate(DDP1, output_dir=out)
    flip_last_byte(out / "model.safetensors")
    assert evaluate(DDP1, output_dir=out) == score
    assert "does not match its checksum, so the run's checkpoint is used" in pools[1].output
    with pytest.raises(UserError, match="not what the run exported"):
        train(DDP1, finished, model_name_or_path=out, output_dir=out.with_name("next"))
    train(DDP1, finished)
    assert (out / "model.safetensors").read_bytes() == weights
    assert (out / "set-aside/model.safetensors").read_bytes() != weights


def test_an_altered_model_without_a_checkpoint_is_an_error(train, finished):
    for checkpoint in finished["output_dir"].glob("checkpoint-*"):
        shutil.rmtree(checkpoint)
    (finished["output_dir"] / "tokenizer.json").unlink()
    with pytest.raises(UserError, match=r"(?s)no checkpoint is left.*tokenizer.json is missing"):
        train(DDP1, finished)


def test_an_altered_record_is_not_believed(train, evaluate, finished):
    record = finished["output_dir"] / "run.json"
    record.write_text(record.read_text().replace('"max_length": 128', '"max_length": 12'))
    with pytest.raises(UserError, match=r"run\.json is damaged"):
        evaluate(DDP1, output_dir=record.parent)
    train(DDP1, finished)
    assert "run.json is damaged, and is written again" in train.output
    assert json.loads(record.read_text())["options"]["max_length"] == 128


def test_a_lost_record_does_not_open_the_folder_to_another_run(train, finished, tmp_path):
    other = train(DDP1, finished, output_dir=tmp_path / "other", seed=1).output_dir
    (finished["output_dir"] / "run.json").unlink()
    with pytest.raises(UserError, match="holds the results of a run with other options"):
        train(DDP1, finished, seed=1, resume_from_checkpoint=other)


def test_a_random_seed_outlives_the_record(train, job, tmp_path):
    options = job | {"output_dir": tmp_path / "out", "random_seed": True}
    train(DDP1, options, stop_after(2))
    (tmp_path / "out/run.json").unlink()
    assert train(DDP1, options).step == 5


@pytest.mark.parametrize("steps", [5, 6])
def test_an_altered_metric_is_noticed(train, finished, steps):
    file = finished["output_dir"] / "metrics.jsonl"
    train(DDP1, finished)
    assert "metrics.jsonl" not in train.output
    file.write_text(file.read_text().replace('"loss": 4', '"loss": 1', 1))
    train(DDP1, finished, max_steps=steps)
    assert re.search(r"metrics\.jsonl .* numbers .*may be missing or wrong", train.output)


def test_a_pointer_is_not_believed_over_the_checkpoints(finished, capsys):
    out = finished["output_dir"]
    (out / "best").write_text("checkpoint-4\n")
    (out / "latest").write_bytes(b"\xff../..")
    assert locate(out / "best") == locate(out / "latest") == out / "checkpoint-5"
    assert capsys.readouterr().err.count("is damaged or out of date") == 2


def test_altered_reference_scores_are_not_used(tmp_path, capsys):
    written, read, file = References(), References(), tmp_path / "references.cache"
    pair = Preference(Example.of([1, 2], 1), Example.of([1, 3], 1))
    written.complete([[pair]], lambda _: [[-1.0, -2.0]])
    written.write(file, "origin")
    read.read(file, "origin")
    assert read.of([pair]).tolist() == [[-1.0, -2.0]]
    flip_last_byte(file)
    (read := References()).read(file, "origin")
    assert len(read) == 0
    assert "is damaged" in capsys.readouterr().err


@pytest.mark.parametrize("row", [0, 5, 150])
def test_a_stream_that_changed_does_not_resume(train, job, tmp_path, row):
    rows = tiny.pairs(200)
    options = job | {"output_dir": tmp_path / "out", "streaming": True, "max_length": 128}

    def stream():
        return datasets.Dataset.from_list(rows).to_iterable_dataset()

    options |= {"shuffle": True, "shuffle_window": 50, "global_batch_size": 80, "max_steps": 3}
    train(DDP1, options, stop_after(2), dataset=stream())
    rows[row] = {"prompt": "w1", "completion": " w2"}
    with pytest.raises(UserError, match=r"other (examples|rows)"):
        train(DDP1, options, dataset=stream())
