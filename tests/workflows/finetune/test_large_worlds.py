"""Worlds of very many ranks, and worlds that change."""

import contextlib
import json
import sys
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.testing._internal.distributed import fake_pg  # noqa: F401 - it registers the backend

from dstrain.config.planning import batch
from dstrain.core.distributed.ranks import Ranks
from dstrain.models.tasks.causal_lm import CausalLM
from tests.rig import launch, oracle, tiny
from tests.rig.pool import Pool
from tests.rig.runs import DDP3, ZERO3, assert_same, metrics, on, outcome_of, stop_after, train_with


def each_rank_reads_alone():
    return mock.patch.object(batch, "_MOST_READERS", 1)


@on(ZERO3, DDP3)
@pytest.mark.parametrize("streaming", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_groups_that_read_their_own_part_follow_the_oracle(train, job, layout, streaming):
    """The third step has one example, so some groups have none."""
    job = job | {"global_batch_size": 11, "per_device_train_batch_size": 1, "streaming": streaming}
    run = train(layout, job, [each_rank_reads_alone])
    assert_same(outcome_of(run.output_dir), oracle.train(**job))


def as_first_of_1024(options):
    """Return how many examples this rank reads a step, and the most bytes that it all-gathers."""
    torch.distributed.init_process_group(
        "fake", rank=0, world_size=1024, store=torch.distributed.HashStore()
    )
    with (
        mock.patch.object(
            Ranks, "_all_gather", autospec=True, side_effect=Ranks._all_gather
        ) as sent,
        mock.patch.object(
            CausalLM, "denominators", autospec=True, side_effect=CausalLM.denominators
        ) as read,
    ):
        train_with(options, stop_after(1))
    return (
        max(len(call.args[1]) for call in read.call_args_list),
        max(len(call.args[1]) for call in sent.call_args_list),
    )


@pytest.mark.deepspeed
def test_one_rank_of_1024_steps_and_saves_without_everyones_data(job, tmp_path):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(2048))
    job = job | {"dataset": rows, "global_batch_size": 2048, "output_dir": tmp_path / "run"}
    with contextlib.closing(Pool(1)) as pool:
        [(examples, gathered)] = pool.call(
            as_first_of_1024, job | {"memory_limit": "8GiB", "ds_config": "zero3"}
        )
    assert examples == 2048 // 16 and gathered < 256
    assert len(metrics(tmp_path / "run")) == 1
    assert (tmp_path / "run" / "checkpoint-1" / "manifest.json").is_file()


_PACED = """
import json, os, pathlib, sys, time
import dstrain

class Paced(dstrain.Callback):
    def on_step(self, progress):
        if os.environ["RANK"] == "0":
            with open("worlds", "a") as file:
                file.write(os.environ["WORLD_SIZE"])
        time.sleep(0 if pathlib.Path("hurry").exists() else 1)

result = dstrain.train(**json.loads(sys.argv[1]), callbacks=[Paced()])
sys.exit(bool(result.interruption))
"""


@pytest.mark.slow
@pytest.mark.deepspeed
def test_an_elastic_run_goes_on_when_a_node_joins_and_when_it_is_lost(sgd_job, tmp_path):
    job = sgd_job | {"max_steps": 60, "learning_rate": 0.01}
    options = job | ZERO3.options | {"output_dir": "run", "save_steps": 2}
    (tmp_path / "paced.py").write_text(_PACED)
    (worlds := tmp_path / "worlds").touch()
    agent = f"""--nnodes 1:2 --nproc-per-node 1 --max-restarts 5 --local-addr 127.0.0.1
        --rdzv-backend c10d --rdzv-endpoint 127.0.0.1:{launch.free_port()} --rdzv-id elastic
        --rdzv-conf last_call_timeout=1,keep_alive_interval=1 paced.py"""
    command = [
        Path(sys.executable).parent / "torchrun",
        *agent.split(),
        json.dumps(options, default=str),
    ]
    own_store = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # docs/clusters.md says why.
    with launch.start(command, {}, tmp_path, own_store) as first:
        launch.wait_until(lambda: "11" in worlds.read_text() or first.poll() is not None)
        with launch.start(command, {}, tmp_path, own_store) as second:
            launch.wait_until(lambda: "222" in worlds.read_text() or first.poll() is not None)
            assert first.poll() is None and second.poll() is None
        (tmp_path / "hurry").touch()  # Leaving the block has killed the second node.
        assert first.wait(launch.TIMEOUT_SECONDS) == 0
    assert worlds.read_text().endswith("1")
    expected = oracle.train(**job, make_optimizer=torch.optim.SGD)
    assert_same(outcome_of(tmp_path / "run"), expected)
