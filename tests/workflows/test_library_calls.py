"""dstrain as a library: run files, callbacks, and a process that is left as it was found."""

import csv
import gc
import logging
import os
import random
import signal
import sys
import threading
import warnings
from functools import partial

import numpy as np
import pytest
import torch
import torch.distributed as dist
import transformers
import yaml

import dstrain
from dstrain.checkpoint.runs.resume import Start
from dstrain.config.planning.facts import Machine
from dstrain.core.process import library_call
from dstrain.workflows.finetune.inputs import open_inputs, settle_options
from dstrain.workflows.preflight import plan_for
from tests.rig import modules, oracle
from tests.rig.pool import Pool
from tests.rig.runs import DDP1, DDP2, ZERO3, assert_same, metrics, on, outcome_of


@pytest.fixture
def run_file(job, tmp_path):
    options = job | {"eval_dataset": job["dataset"], "output_dir": str(tmp_path / "out")}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(options))
    return tmp_path / "run.yaml"


def process_state():
    comm = sys.modules.get("deepspeed.comm.comm")
    collective = getattr(comm and comm.cdb, "all_gather_function", None)
    return {
        "verbosity": transformers.logging.get_verbosity(),
        "progress bars": transformers.logging.is_progress_bar_enabled(),
        "generators": [torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()],
        "python's generator": random.getstate(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "threads": torch.get_num_threads(),
        "garbage collection": (gc.isenabled(), gc.get_threshold(), gc.get_freeze_count() > 0),
        "csv": csv.field_size_limit(),
        "environment": dict(os.environ),
        "warnings": (list(warnings.filters), warnings.showwarning),
        "DeepSpeed's logger": logging.getLogger("DeepSpeed").level,
        "our collectives": getattr(collective, "__module__", "").startswith("dstrain"),
        "signals": [signal.getsignal(number) for number in (signal.SIGTERM, signal.SIGINT)],
        "streams": (sys.stdout, sys.stderr),
    }


def refused(run_file):
    with pytest.raises(dstrain.UserError, match="does not exist"):
        dstrain.train(run_file, dataset="missing.jsonl")


def changes_by_each_call(run_file, rows, layout):
    """Runs on each rank."""
    folder, asked = run_file.with_name("out"), layout | {"deterministic": True}
    dstrain.train(
        run_file, output_dir=run_file.with_name("first"), max_steps=1, **layout
    )  # imports
    config = dstrain.RunConfig(**modules.OPTIONS | asked, output_dir=run_file.with_name("own"))
    data = (torch.zeros(8, 2), torch.zeros(8, 1))
    network = torch.nn.Linear(2, 1)
    calls = {
        "train": lambda: dstrain.train(run_file, **asked),
        "evaluate": lambda: dstrain.evaluate(run_file, eval_dataset=rows, **asked),
        "predict": lambda: dstrain.predict(run_file, output=folder / "p.jsonl", max_new_tokens=1),
        "Trainer": lambda: dstrain.Trainer(
            network, torch.nn.MSELoss(), data, config=config
        ).train(),
        "mistake": partial(refused, run_file),
    }
    threads = os.environ.pop("OMP_NUM_THREADS")
    transformers.logging.set_verbosity_info()
    transformers.logging.enable_progress_bar()
    torch.set_num_threads(os.cpu_count() + 1)
    try:
        changes = {}
        for name, call in calls.items():
            before = process_state() | {"our collectives": False}
            call()
            changes[name] = [key for key, value in process_state().items() if value != before[key]]
        return changes
    finally:
        os.environ["OMP_NUM_THREADS"] = threads
        transformers.logging.set_verbosity_warning()
        transformers.logging.disable_progress_bar()
        torch.set_num_threads(1)


@on(DDP1, ZERO3)
def test_every_call_leaves_the_process_as_it_was(pools, run_file, tmp_path, layout):
    (rows := tmp_path / "rows.csv").write_text("prompt,completion\nw1, w2\n")
    for changes in pools[layout.ranks].call(changes_by_each_call, run_file, rows, layout.options):
        assert changes == {
            name: [] for name in ("train", "evaluate", "predict", "Trainer", "mistake")
        }


def peak_after_a_large_allocation(options):
    torch.ones(2**28).sum()
    return dstrain.train(**options).metrics["peak_memory_bytes"]


@pytest.mark.skipif(not os.access("/proc/self/clear_refs", os.W_OK), reason="needs Linux's procfs")
def test_an_earlier_peak_is_not_reported_as_the_runs(pools, job, tmp_path):
    first = pools[1].call(dstrain.train, **job, output_dir=tmp_path / "a")[0]
    (peak,) = pools[1].call(peak_after_a_large_allocation, job | {"output_dir": tmp_path / "b"})
    assert peak < first.metrics["peak_memory_bytes"] + 2**29


def test_check_profile_and_a_trainer_take_a_run_file(pools, run_file, tmp_path):
    assert pools[1].call(dstrain.check, str(run_file))[0].passed
    (profile,) = pools[1].call(dstrain.profile, run_file, steps=1, trace=tmp_path / "trace.json")
    assert profile.total_steps == 5
    run_file.write_text(f"max_steps: 3\nprecision: fp32\noutput_dir: {tmp_path / 'own'}\n")
    assert pools[1].call(steps_of_a_trainer, run_file) == [3]


def steps_of_a_trainer(config):
    data = (torch.zeros(8, 2), torch.zeros(8, 1))
    return (
        dstrain.Trainer(torch.nn.Linear(2, 1), torch.nn.MSELoss(), data, config=config).train().step
    )


def test_a_config_of_another_type_is_refused():
    with pytest.raises(dstrain.UserError, match="the config is a dict"):
        dstrain.train({"max_steps": 1})


class Counting(dstrain.Callback):
    """Adds metrics, keeps state, and interrupts the run once."""

    seen = 0

    def on_log(self, progress, metrics):
        self.seen += 1
        metrics["seen"] = torch.tensor(self.seen)
        if self.seen == 2:
            progress.interruption = "the callback"

    def on_evaluate(self, progress, metrics):
        metrics["eval_distance"] = abs(progress.step - 3)

    def state_dict(self):
        return {"seen": self.seen}

    def load_state_dict(self, state):
        self.seen = state["seen"]


@on(DDP2, ZERO3)
def test_a_callback_adds_metrics_steers_and_resumes(pools, job, run_file, layout):
    options = {"eval_steps": 1, "metric_for_best_model": "distance", "greater_is_better": False}
    (first,) = pools[1].call(dstrain.train, run_file, callbacks=[Counting()], **options)
    assert (first.step, first.interruption) == (2, "the callback")
    options |= layout.options
    result, _ = pools[2].call(dstrain.train, run_file, callbacks=[Counting()], **options)
    assert [line["seen"] for line in metrics(result.output_dir)] == [1, 2, 3, 4, 5]
    assert result.best_history == [(1, 2), (2, 1), (3, 0)]
    assert_same(outcome_of(result.output_dir), oracle.train(**job))


def test_a_misspelt_hook_is_refused_before_anything_loads():
    class Misspelt(dstrain.Callback):
        def on_logs(self, progress, metrics):
            raise AssertionError

    with pytest.raises(dstrain.UserError, match="on_logs is never called; did you mean on_log"):
        dstrain.train(model_name_or_path="none", dataset="none", callbacks=[Misspelt()])


def train_shut_down_and_resume(options):
    """Runs on each rank."""
    trainer = dstrain.Trainer(torch.nn.Linear(2, 1), torch.nn.MSELoss())
    dstrain.train(**options, callbacks=[Counting()])
    dstrain.shutdown()
    dstrain.shutdown()
    left = (
        dist.is_initialized(),
        [one.name for one in threading.enumerate() if "dstrain" in one.name],
    )
    with pytest.raises(dstrain.UserError, match="has ended this Trainer"):
        trainer.predict(torch.zeros(1, 2))
    return left, dstrain.train(**options).step


def shut_down_an_adopted_group(options):
    dstrain.shutdown()
    dist.init_process_group("gloo")
    dstrain.train(**options, max_time="0.001s")
    dstrain.shutdown()
    dist.all_reduce(count := torch.ones(1))
    return count.item()


@on(DDP2, ZERO3)
def test_shutdown_ends_our_process_group_and_leaves_the_users(job, tmp_path, layout):
    options, pool = job | layout.options, Pool(2)
    try:
        ends = pool.call(train_shut_down_and_resume, options | {"output_dir": tmp_path / "a"})
        assert ends == [((False, []), 5)] * 2
        assert pool.call(shut_down_an_adopted_group, options | {"output_dir": tmp_path / "b"}) == [
            2,
            2,
        ]
    finally:
        pool.close()
    assert_same(outcome_of(tmp_path / "a"), oracle.train(**job))


def test_there_is_one_copy_of_the_resolved_options(job):
    inputs = open_inputs(settle_options(dstrain.RunConfig(**job), Machine()), Machine())
    holders = (inputs.spec, inputs.corpus.encoder, plan_for(inputs.plan_inputs(Start())))
    assert all(holder.options is inputs.options for holder in holders)
    assert inputs.options.task and inputs.options.output_dir


def steps_with_a_full_collection(options):
    steps = []

    class Litter(dstrain.Callback):
        def on_start(self, progress):
            gc.callbacks.append(partial(self.note, progress))

        def note(self, progress, phase, details):
            if phase == "start" and details["generation"] == 2:
                steps.append(progress.step)

        def on_step_start(self, progress):
            self.kept = [
                [] for _ in range(20_000)
            ]  # Python would start full collections for these.

        def on_end(self, progress):
            gc.callbacks.pop()

    modules.trainer(options, callbacks=[Litter()]).train()
    return steps


def test_every_rank_collects_garbage_at_the_same_steps(pools, tmp_path):
    options = modules.OPTIONS | {"max_steps": 110, "logging_steps": 50, "output_dir": tmp_path}
    assert pools[2].call(steps_with_a_full_collection, options) == [[50, 100]] * 2


def test_onednns_kernel_caches_are_bounded_unless_the_user_has_chosen(monkeypatch):
    monkeypatch.delenv("ONEDNN_PRIMITIVE_CACHE_CAPACITY", raising=False)
    monkeypatch.setenv("LRU_CACHE_CAPACITY", "7")
    with library_call(dstrain.RunConfig()) as ranks:
        if ranks.device.type != "cpu":
            pytest.skip("oneDNN runs only on a CPU")
        assert os.environ["ONEDNN_PRIMITIVE_CACHE_CAPACITY"] == "128"
        assert os.environ["LRU_CACHE_CAPACITY"] == "7"
