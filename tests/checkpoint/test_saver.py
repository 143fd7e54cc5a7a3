"""When checkpoints are made, which are kept, and what a failed write does."""

import contextlib
import errno
import json
import shutil
import threading
import time
from functools import partial
from unittest import mock

import pytest
import torch

import dstrain
from dstrain import UserError
from dstrain.checkpoint import saver, writer
from dstrain.checkpoint.reader import Checkpoint
from dstrain.core.distributed.environment import Launcher
from dstrain.loop.evaluation import Evaluation
from tests.rig import oracle, tiny
from tests.rig.runs import (
    DDP1,
    DDP2,
    ZERO2,
    ZERO3,
    after_step,
    assert_same,
    interrupt,
    metrics,
    on,
    outcome_of,
)


def saved_steps(folder):
    return sorted(int(path.name.partition("-")[2]) for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    ("options", "steps"),
    [
        ({}, [5]),
        ({"save_steps": 2}, [2, 4, 5]),
        ({"save_steps": 5}, [5]),
        ({"save_strategy": "epoch"}, [3, 5]),
        ({"save_interval": "0.0001s"}, [1, 2, 3, 4, 5]),
        ({"save_steps": 1, "save_total_limit": None}, [4, 5]),
    ],
    ids=str,
)
def test_cadence_and_retention(train, job, options, steps):
    folder = train(DDP2, job | {"save_total_limit": 9} | options).output_dir
    assert saved_steps(folder) == steps
    assert (folder / "latest").read_text() == "checkpoint-5\n"


def ask_for_a_save(progress):
    progress.save_requested = True


@on(DDP2, ZERO3)
def test_a_save_asked_for_on_one_rank_happens_on_all(train, job, layout):
    folder = train(layout, job, [partial(after_step, 2, ask_for_a_save, rank=1)]).output_dir
    assert saved_steps(folder) == [2, 5]


@on(DDP2, ZERO2, ZERO3)
def test_each_rank_writes_only_its_own_slices(train, job, layout):
    checkpoint = Checkpoint(train(layout, job).output_dir / "checkpoint-5")
    model = checkpoint.full_model()
    assert model["aliases"] == {"lm_head.weight": "model.embed_tokens.weight"}
    elements = sum(tensor.numel for tensor in model["parameters"].values())
    for rank in (0, 1):
        slices = [part for tensor in model["parameters"].values() for part in tensor.slices]
        own = sum(part.length for part in slices if part.file.name.startswith(f"rank-0000{rank}"))
        assert own == pytest.approx(elements / 2, abs=len(model["parameters"]))


def scripted_evaluations(losses):
    """Evaluation's result by step, for tests of what is decided from it."""

    def evaluate(self, progress, callbacks):
        for callback in callbacks:
            callback.on_evaluate(progress, {"eval_loss": losses[progress.step - 1]})

    return mock.patch.object(Evaluation, "__call__", evaluate)


@contextlib.contextmanager
def writing_with(wrapper):
    with mock.patch.object(writer, "save_file", partial(wrapper, writer.save_file)):
        yield


def slow_on_rank_1(save_file, tensors, path):
    time.sleep(0.3 * torch.distributed.get_rank())
    save_file(tensors, path)


@pytest.mark.parametrize(("greater", "losses"), [(None, [1, 2, 3, 2, 2]), (True, [3, 2, 1, 2, 2])])
def test_the_best_and_the_newest_survive_a_limit_of_one(train, job, tmp_path, greater, losses):
    options = {"validation_split": 0.1, "eval_steps": 1, "save_steps": 1, "save_total_limit": 1}
    options |= {"load_best_model_at_end": True, "greater_is_better": greater}
    faults = [partial(scripted_evaluations, losses), partial(writing_with, slow_on_rank_1)]
    folder = train(DDP2, job | options, faults).output_dir
    assert saved_steps(folder) == [1, 5]
    assert (folder / "best").read_text() == "checkpoint-1\n"
    dstrain.export(folder / "best", tmp_path / "best")
    assert (folder / "model.safetensors").read_bytes() == (
        tmp_path / "best/model.safetensors"
    ).read_bytes()


def test_patience_carries_over_a_resume(train, job):
    options = job | {"validation_split": 0.1, "eval_steps": 1, "early_stopping_patience": 2}
    script = partial(scripted_evaluations, [2, 1, 1.5, 1.5, 0])
    folder = train(DDP2, options, [script, partial(after_step, 3, interrupt)]).output_dir
    run = train(DDP1, options, [script], output_dir=folder)
    assert (run.step, run.interruption, saved_steps(folder)) == (4, None, [2, 3, 4])
    train(DDP1, options, [script], output_dir=folder)
    assert "nothing to do" in train.output


def test_a_plateau_lowers_the_rate_across_a_resume(train, job):
    options = job | {
        "validation_split": 0.1,
        "eval_steps": 1,
        "lr_scheduler_type": "reduce_lr_on_plateau",
    }
    options["lr_scheduler_kwargs"] = "patience=1,factor=0.5"
    script = partial(scripted_evaluations, [1, 1, 1, 1, 1])
    folder = train(DDP2, options, [script, partial(after_step, 2, interrupt)]).output_dir
    train(DDP1, options, [script], output_dir=folder)
    assert [line["learning_rate"] for line in metrics(folder)] == [1e-3, 1e-3, 1e-3, 5e-4, 5e-4]


@contextlib.contextmanager
def holding_the_write_until_a_later_step():
    later_step_is_done = threading.Event()

    def held(save_file, tensors, path):
        assert later_step_is_done.wait(60)
        save_file(tensors, path)

    with (
        writing_with(held),
        after_step(4, lambda _: later_step_is_done.set(), torch.distributed.get_rank()),
    ):
        yield


def test_training_goes_on_during_a_save_without_changing_it(train, job):
    train(DDP2, job, max_steps=1)  # starts the process group, which the fault asks for its rank
    held = train(DDP2, job, [holding_the_write_until_a_later_step], save_steps=3).output_dir
    at_once = train(DDP2, job, [partial(after_step, 3, interrupt)]).output_dir
    files = [Checkpoint(folder / "checkpoint-3").manifest["files"] for folder in (held, at_once)]
    assert files[0] == files[1]


@contextlib.contextmanager
def without_free_memory():
    writers = set()

    def noting_the_thread(save_file, tensors, path):
        writers.add(threading.current_thread())
        save_file(tensors, path)

    with (
        mock.patch.object(saver, "free_host_memory", lambda: 0),
        mock.patch.object(writer, "_FILE_BYTES", 20_000),
        writing_with(noting_the_thread),
    ):
        yield
    assert threading.main_thread() in writers


def test_with_no_memory_for_a_copy_the_loop_writes_file_by_file(train, job):
    folder = train(
        DDP2, job, [without_free_memory, partial(after_step, 3, interrupt)], save_steps=2
    ).output_dir
    assert len(list(folder.glob("checkpoint-2/rank-00001-*"))) > 3
    train(DDP1, job, resume_from_checkpoint=folder / "checkpoint-2", output_dir=folder)
    assert_same(outcome_of(folder), oracle.train(**job))


def disk_is_full_on_rank_1(save_file, tensors, path):
    if torch.distributed.get_rank() == 1 and "checkpoint-2" not in str(path):
        raise OSError(errno.ENOSPC, "No space left on device")
    save_file(tensors, path)


@on(DDP2, ZERO3)
def test_a_failed_write_ends_every_rank_and_leaves_earlier_checkpoints(
    train, job, tmp_path, layout
):
    options = job | {"save_steps": 2, "save_total_limit": 1, "output_dir": tmp_path / "out"}
    with pytest.raises(UserError, match="checkpoint-4 failed: rank 1 cannot write .*No space left"):
        train(layout, options, [partial(writing_with, disk_is_full_on_rank_1)])
    assert [path.name for path in (tmp_path / "out").glob("*checkpoint*")] == ["checkpoint-2"]
    assert_same(outcome_of(train(layout, options).output_dir), oracle.train(**job))


def test_a_run_outlives_the_loss_of_its_last_checkpoint(train, job, tmp_path):
    options = job | {"freeze": "*.mlp", "output_dir": tmp_path / "out"}
    train(DDP2, options, [partial(after_step, 2, interrupt)])
    train(DDP2, options, [partial(after_step, 3, partial(remove, tmp_path / "out/checkpoint-2"))])
    expected = oracle.train(**job, frozen=lambda name: ".mlp." in name)
    assert_same(outcome_of(tmp_path / "out"), expected)


def remove(folder, _progress):
    shutil.rmtree(folder)


def test_the_best_is_not_carried_over_to_other_evaluation_data(train, job, tmp_path):
    options = job | {"eval_dataset": job["dataset"], "eval_steps": 1, "early_stopping_patience": 1}
    script = partial(scripted_evaluations, [2, 1, 9, 8, 7])
    folder = train(DDP1, options, [script, partial(after_step, 2, interrupt)]).output_dir
    harder = tiny.write_rows(tmp_path / "harder.jsonl", tiny.pairs(3, seed=1))
    assert train(DDP1, options, [script], output_dir=folder, eval_dataset=harder).step == 5
    assert train.output.count("looked for anew") == 1


def with_a_short_grace_period():
    return mock.patch(
        "dstrain.workflows.build.find_launcher", lambda: Launcher((), seconds_until_killed=1e-6)
    )


def test_a_save_slower_than_the_launchers_grace_period_is_warned_of_once(train, job):
    train(DDP1, job, [with_a_short_grace_period], save_steps=1)
    assert train.output.count("a save on preemption would be lost") == 1


def test_state_of_any_shape_comes_back(tmp_path):
    from dstrain.checkpoint.manifest import decode
    from dstrain.checkpoint.stored import materialise

    state = {
        "a": [torch.arange(3), {"b": torch.tensor(2.0)}],
        "c": float("inf"),
        "d": None,
        "e": torch.zeros(0, 2),
    }
    part = writer.PartWriter(tmp_path, rank=0, max_held_bytes=0)
    part.add([(("state", "mine"), state)])
    part.write_held()
    stored = json.loads(json.dumps(part.tree, allow_nan=False))
    files = {name: tmp_path / name for name in part.files}
    torch.testing.assert_close(materialise(decode(stored, files))["state"]["mine"], state)
