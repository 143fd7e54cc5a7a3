"""The real launchers: training, mistakes, signals, and deaths."""

import json
import os
import signal

import psutil
import pytest

from dstrain.workflows.preflight import is_installed
from tests.rig import oracle
from tests.rig.launch import TIMEOUT_SECONDS, launcher, ranks_of, run, start, wait_until
from tests.rig.runs import DDP1, ROOT, assert_same, metrics, outcome_of

DEEPSPEED = pytest.param("deepspeed", marks=pytest.mark.deepspeed)
UNFINISHED = 75


def slow(*values, marks=()):
    """A launch starts new interpreters, so `make test` takes one of each kind."""
    return pytest.param(*values, marks=[pytest.mark.slow, *marks])


@pytest.mark.parametrize("name", [DEEPSPEED, *map(slow, ("torchrun", "nproc", "python"))])
def test_the_same_arguments_train_under_every_launcher(job, tmp_path, name):
    (tmp_path / "run.yaml").write_text(
        "".join(f"{option}: {value}\n" for option, value in job.items())
    )
    ended = run(
        [*launcher(name), "run.yaml"], {"ds_config": ROOT / "ds_configs/zero3.json"}, tmp_path
    )
    assert ended.returncode == 0, ended.stderr
    (folder,) = (tmp_path / "runs").iterdir()
    ranks, has_deepspeed = 1 if name == "python" else 2, is_installed("deepspeed")
    assert json.loads((folder / "run.json").read_text())["world_size"] == ranks
    (start,) = oracle.read_rows(folder / "starts.jsonl")
    assert (
        start["layout"]
        == f"{'DeepSpeed ZeRO-3' if has_deepspeed else 'DDP'}, {ranks} rank(s), fp32"
    )
    assert ended.stdout.count("step 5/5  loss") == 1
    assert_same(outcome_of(folder), oracle.train(**job))


@pytest.mark.parametrize(
    ("name", "mistake", "message"),
    [
        slow(
            "deepspeed",
            {"learning_rat": 1},
            "did you mean --learning_rate",
            marks=[pytest.mark.deepspeed],
        ),
        ("nproc", {"dataset": "missing.jsonl"}, "missing.jsonl does not exist"),
    ],
)
def test_a_mistake_is_told_once_without_a_traceback(job, tmp_path, name, mistake, message):
    ended = run(launcher(name), job | mistake, tmp_path)
    assert ended.returncode == 2
    assert ended.stderr.count(message) == 1
    assert "Traceback" not in ended.stderr + ended.stdout


@pytest.mark.slow
def test_a_half_set_environment_is_refused(job, tmp_path):
    ended = run(launcher("python"), job, tmp_path, {"WORLD_SIZE": "2"})
    assert ended.returncode == 2
    assert "sets WORLD_SIZE but not RANK" in ended.stderr


@pytest.fixture
def endless(job, tmp_path):
    return job | {"max_steps": 10**6, "output_dir": tmp_path / "out"}


def wait_for_training(folder):
    file = folder / "metrics.jsonl"
    wait_until(lambda: file.exists() and file.stat().st_size)


def assert_saved_its_last_step(folder):
    assert (folder / "latest").read_text() == f"checkpoint-{metrics(folder)[-1]['step']}\n"


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.parametrize(
    ("name", "whom", "number", "status"),
    [
        slow("deepspeed", "rank 1", signal.SIGTERM, UNFINISHED, marks=[pytest.mark.deepspeed]),
        pytest.param(
            "deepspeed", "launcher", signal.SIGTERM, -signal.SIGTERM, marks=pytest.mark.deepspeed
        ),
        slow("torchrun", "rank 1", signal.SIGUSR1, 1),
        slow("torchrun", "launcher", signal.SIGKILL, -signal.SIGKILL),
        slow("nproc", "launcher", signal.SIGINT, UNFINISHED),
        slow("nproc", "launcher", signal.SIGKILL, -signal.SIGKILL),
    ],
)
def test_a_signal_makes_all_ranks_save_and_exit(endless, tmp_path, name, whom, number, status):
    with start(launcher(name), endless | {"ds_config": "zero3"}, tmp_path) as job:
        wait_for_training(endless["output_dir"])
        ranks = ranks_of(job)
        try:
            os.kill(job.pid if whom == "launcher" else ranks[1].pid, number)
            assert job.wait(TIMEOUT_SECONDS) == status
            wait_until(lambda: all(map(has_ended, ranks)))
        finally:
            for rank in ranks:
                has_ended(rank) or rank.kill()
    assert_saved_its_last_step(endless["output_dir"])
    assert "Run the same command to go on" in (tmp_path / "stdout").read_text()


def test_a_killed_rank_ends_the_job(endless, tmp_path):
    with start(launcher("nproc"), endless, tmp_path) as job:
        wait_for_training(endless["output_dir"])
        ranks = ranks_of(job)
        ranks[1].kill()
        assert job.wait(TIMEOUT_SECONDS) not in (0, UNFINISHED)
        assert has_ended(ranks[0])


def test_the_stop_file_and_max_time(train, endless):
    folder = endless["output_dir"]
    folder.mkdir()
    (folder / "STOP").touch()
    stopped = train(DDP1, endless)
    assert (stopped.step, stopped.interruption) == (1, f"the file {folder / 'STOP'}")
    timed = train(DDP1, endless, max_time="0.001s")
    assert (timed.step, timed.interruption) == (2, "--max_time")
    assert_saved_its_last_step(folder)


@pytest.mark.gpu
@pytest.mark.parametrize("config", ["zero0", "zero2", "zero3", "zero3_offload"])
def test_a_gpu_follows_the_oracle(job, tmp_path, with_gpus, config):
    options = job | {"ds_config": config, "output_dir": tmp_path / "out"}
    ended = run(launcher("python"), options, tmp_path, with_gpus)
    assert "on cuda" in ended.stdout, ended.stderr
    assert_same(outcome_of(tmp_path / "out"), oracle.train(**job))
