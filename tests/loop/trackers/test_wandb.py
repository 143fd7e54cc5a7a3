import contextlib
import glob
import json
import re
import shlex
import signal
import sys
import threading
from functools import partial
from unittest import mock

import psutil

from dstrain.core.run_files import read_log
from dstrain.loop.trackers.wandb import _has_credentials
from tests.rig.runs import DDP1, DDP2, after_step, metrics, stop_after
from tests.rig.trackers import as_dict, private_wandb, wandb_records, with_time_to_close

KEY = "0123456789abcdef" * 2 + "01234567"


def history(folder, key="loss"):
    lines = [as_dict(record.item) for record in wandb_records(folder, "history")]
    return [line for line in lines if key in line]


def test_a_resumed_run_is_one_wandb_run_with_all_it_logged(train, job, tmp_path):
    folder = tmp_path / "a run"
    offline = partial(private_wandb, tmp_path, WANDB_PROJECT="unused", WANDB_RUN_GROUP="sweep")
    options = job | {"output_dir": folder, "report_to": "wandb", "run_name": "<b>one</b>"}
    options |= {"wandb_project": "maths", "wandb_entity": "team", "wandb_tags": "a,b"}
    options |= {"eval_dataset": job["dataset"], "eval_steps": 2, "histogram_steps": 4}
    options |= {"eval_samples": 2, "max_new_tokens": 2}
    train(DDP1, options, [offline, with_time_to_close, *stop_after(2)])
    train(DDP2, options, [offline])

    (told,) = re.findall(r"wandb has no credentials .* `(.*)`", train.output)
    assert len(glob.glob(shlex.split(told)[2])) == 2  # noqa: PTH207
    runs = wandb_records(folder, "run")
    assert len({run.run_id for run in runs}) == 1
    run = runs[-1]
    assert (run.project, run.entity, list(run.tags)) == ("maths", "team", ["a", "b"])
    assert (run.display_name, run.run_group) == ("<b>one</b>", "sweep")
    config = as_dict(run.config.update)
    assert (config["world_size"], config["per_device_train_batch_size"]) == (2, 5)

    for key in ("loss", "eval_loss"):
        written = metrics(folder, key)
        assert [
            {name: line[name] for name in written[0]} for line in history(folder, key)
        ] == written
    (binned,) = read_log(folder / "histograms.jsonl")
    (logged,) = history(folder, "gradients/model.norm.weight.values")
    counts = binned["gradients"]["model.norm.weight"]["counts"]
    assert (logged["step"], logged["gradients/model.norm.weight.values"]) == (4, counts)
    tables = folder.glob("wandb/offline-run-*/files/media/table/*.json")
    rows = {tuple(row) for file in tables for row in json.loads(file.read_text())["data"]}
    assert rows == {tuple(line.values()) for line in read_log(folder / "samples.jsonl")}


def test_a_branch_from_another_runs_checkpoint_is_a_run_of_its_own(train, job, tmp_path):
    options, offline = job | {"report_to": "wandb"}, partial(private_wandb, tmp_path)
    trunk = train(DDP1, options, [offline, with_time_to_close, *stop_after(4)]).output_dir
    branch = train(DDP1, options, [offline], resume_from_checkpoint=trunk / "checkpoint-4")
    ids = {wandb_records(folder, "run")[0].run_id for folder in (trunk, branch.output_dir)}
    assert len(ids) == 2


def test_a_netrc_that_others_may_read_counts_as_credentials(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("NETRC", raising=False)
    (tmp_path / ".netrc").write_text(f"machine wandb.invalid login user password {KEY}\n")
    (tmp_path / ".netrc").chmod(0o644)
    given = mock.Mock(api_key=None, identity_token_file=None, base_url="https://wandb.invalid")
    assert _has_credentials(given)


def with_a_key_on_the_command_line():
    return mock.patch.object(sys, "argv", ["train.py", "--hub_token", "a-token-of-mine"])


@contextlib.contextmanager
def with_no_internet():
    import wandb

    def init(*, mode, real=wandb.init, **arguments):
        if mode != "offline":
            raise ConnectionError(f"no route for {KEY}")
        return real(mode=mode, **arguments)

    with mock.patch("wandb.init", init):
        yield


def test_variables_name_the_run_and_no_secret_is_recorded(train, job, tmp_path):
    named = {"PROJECT": "p", "ENTITY": "e", "NAME": "n", "TAGS": "x,y", "RUN_ID": "mine"}
    named |= {"API_KEY": KEY, "GIT_REMOTE_URL": "https://a-token-of-mine:x@git.invalid/r"}
    variables = {f"WANDB_{name}": value for name, value in named.items()}
    faults = [partial(private_wandb, tmp_path, **variables), with_no_internet]
    folder = train(
        DDP1, job, [*faults, with_a_key_on_the_command_line], report_to="wandb"
    ).output_dir

    assert "wandb cannot start online (no route for ***) and logs offline" in train.output
    run = wandb_records(folder, "run")[0]
    assert (run.project, run.entity, run.display_name, run.run_id) == ("p", "e", "n", "mine")
    assert list(run.tags) == ["x", "y"]
    assert len(history(folder)) == 5
    for file in filter(lambda path: path.is_file(), folder.rglob("*")):
        assert not re.search(f"{KEY}|a-token-of-mine".encode(), file.read_bytes()), file


@contextlib.contextmanager
def with_the_users_own_run(folder):
    import wandb

    run = wandb.init(mode="offline", dir=folder)
    yield
    run.log({"afterwards": 1})
    run.finish()


def test_a_run_that_the_user_opened_is_used_and_left_open(train, job, tmp_path):
    faults = [partial(private_wandb, tmp_path), partial(with_the_users_own_run, tmp_path)]
    train(DDP1, job, faults, report_to="wandb")
    assert len(history(tmp_path)) == 5
    assert history(tmp_path, "afterwards")


def with_a_broken_wandb():
    return mock.patch("wandb.init", side_effect=RuntimeError("no service"))


def test_a_tracker_that_fails_does_not_stop_training(train, job, tmp_path):
    faults = [partial(private_wandb, tmp_path), with_a_broken_wandb]
    folder = train(DDP1, job, faults, report_to="wandb").output_dir
    assert len(metrics(folder)) == 5
    assert train.output.count("wandb failed, and training goes on without it: no service") == 1
    train(DDP1, job, faults[:1], report_to="wandb", output_dir=folder, max_steps=6)
    assert [line["step"] for line in history(folder)] == [1, 2, 3, 4, 5, 6]


def freeze_the_service(progress):
    (service,) = (one for one in psutil.Process().children() if one.name() == "wandb-core")
    service.send_signal(signal.SIGSTOP)


def with_a_short_close_time_out():
    return mock.patch("dstrain.loop.trackers.relay.SECONDS_TO_CLOSE", 1)


def test_a_tracker_that_hangs_does_not_stop_training(train, job, tmp_path):
    hanging = [with_a_short_close_time_out, partial(after_step, 2, freeze_the_service)]
    result = train(DDP1, job, [partial(private_wandb, tmp_path), *hanging], report_to="wandb")
    assert len(metrics(result.output_dir)) == 5
    assert "wandb has not finished after 1 s and is left behind" in train.output


def with_a_start_that_never_returns():
    return mock.patch("wandb.init", lambda **_: threading.Event().wait())


def test_a_tracker_that_never_opens_keeps_no_rank_past_its_time_out(train, job, tmp_path):
    faults = [partial(private_wandb, tmp_path), with_a_start_that_never_returns]
    result = train(
        DDP2, job, [*faults, with_a_short_close_time_out], report_to="wandb", ddp_timeout=16
    )
    assert result.step == 5
    assert "is left behind" in train.output
