"""MLflow and Trackio, each against its real store on disk."""

import functools
import json
import os
import sqlite3
import sys
from unittest import mock

import pytest

from dstrain import UserError
from tests.rig.pool import Pool
from tests.rig.runs import DDP1, metrics, stop_after, train_with
from tests.rig.trackers import with_time_to_close


def variables(**values):
    return mock.patch.dict(os.environ, values)


@pytest.fixture
def interrupted_run(job, tmp_path):
    """Train in two starts, in a process of its own, since each library keeps global state."""
    pool = Pool(1)

    def run(options, **environment):
        options |= {"output_dir": tmp_path / "out", "eval_dataset": job["dataset"]}
        options |= {"histogram_steps": 5, "eval_samples": 1, "max_new_tokens": 2}
        setting = [functools.partial(variables, **environment), with_time_to_close]
        pool.call(train_with, job | options, [*setting, *stop_after(2)])
        pool.call(train_with, job | options | {"per_device_train_batch_size": 2}, setting)
        assert "failed" not in pool.output
        return [(line["step"], pytest.approx(line["loss"])) for line in metrics(tmp_path / "out")]

    yield run
    pool.close()


@pytest.mark.slow
def test_mlflow_has_one_run_with_each_step_once(interrupted_run, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    from mlflow import MlflowClient

    client = MlflowClient(uri := f"sqlite:///{tmp_path}/mlflow.db")
    experiment = client.create_experiment("trial", str(tmp_path / "artifacts"))
    options = {"report_to": "mlflow", "mlflow_tracking_uri": uri, "run_name": "first"}
    expected = interrupted_run(
        options | {"mlflow_experiment_name": "trial"}, MLFLOW_DISABLE_TELEMETRY="true"
    )
    (run,) = client.search_runs([experiment])
    assert (run.info.run_name, run.info.status) == ("first", "FINISHED")
    history = client.get_metric_history(run.info.run_id, "loss")
    assert sorted((one.step, one.value) for one in history) == expected
    assert run.data.params["learning_rate"] == "0.001" and "eval_loss" in run.data.metrics
    files = tmp_path / "artifacts" / run.info.run_id / "artifacts"
    assert (
        json.loads((files / "config/step-2.json").read_text())["per_device_train_batch_size"] == 2
    )
    assert len(json.loads((files / "samples/step-5.json").read_text())["data"]) == 1
    assert "weights/model.norm.weight" in json.loads((files / "histograms/step-5.json").read_text())


@pytest.mark.slow
def test_trackio_has_one_run_with_each_step_once(interrupted_run, tmp_path):
    options = {"report_to": "trackio", "trackio_project": "trial"}
    expected = interrupted_run(options, TRACKIO_DIR=str(tmp_path / "store"))
    with sqlite3.connect(tmp_path / "store/trial.db") as store:
        rows = store.execute("select run_id, step, metrics from metrics order by step").fetchall()
        ((config,),) = store.execute("select config from configs").fetchall()
    assert len({run for run, *_ in rows}) == 1 and json.loads(config)["learning_rate"] == 1e-3
    lines = [(step, json.loads(line)) for _, step, line in rows]
    assert [(step, line["loss"]) for step, line in lines if "loss" in line] == expected
    last = {name for step, line in lines for name in line if step == 5}
    assert {"eval_loss", "samples", "weights/model.norm.weight"} <= last


def without(name):
    return mock.patch.dict(sys.modules, {name: None})


@pytest.mark.parametrize("name", ["mlflow", "trackio"])
def test_an_absent_one_is_named_before_anything_is_trained(train, job, name):
    with pytest.raises(UserError, match=f"pip install {name}"):
        train(DDP1, job, [functools.partial(without, name)], report_to=name)
