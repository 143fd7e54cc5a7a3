"""A rank that dies, freezes or gets stuck ends the job. benchmarks/clusters cuts a real link."""

import os
import socket
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from dstrain import RunConfig, UserError
from dstrain.core.distributed.environment import EXIT_RANK_LOST
from dstrain.core.distributed.failure import propagate_errors
from dstrain.core.distributed.ranks import join_as_asked
from dstrain.core.distributed.watchdog import Peer, judge, name_ranks
from tests.rig.launch import TIMEOUT_SECONDS, free_port, launcher, run
from tests.rig.runs import DDP1

HOST = socket.gethostname()
# By what happens, to whom and in which kind of wait: what the job says.
LOSSES = {
    "killed 0 untimed": f"rank 0 on {HOST} died",
    "frozen 1 untimed": f"rank 1 on {HOST} sent no sign of life for 8 s",
    "frozen 0 timed": f"rank 0 on {HOST} sent no sign of life for 8 s",
    "stuck 1 timed": f"rank 1 on {HOST} kept the others waiting for 8 s",
    "raises 1 deaf": f"rank 1 on {HOST} failed",
}


@pytest.fixture(scope="module")
def jobs():
    """All at once, since they mostly wait, and with no launcher to end a rank for them."""
    script, started = Path(__file__).with_name("mishaps.py"), {}
    for case in (*LOSSES, "slow 0 untimed", "exits 1 timed"):
        group = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
        started[case] = [
            subprocess.Popen(
                [sys.executable, script, *case.split()],
                env=os.environ | group | {"RANK": rank},
                stderr=subprocess.PIPE,
                text=True,
            )
            for rank in "01"
        ]
    yield started
    for ranks in started.values():
        for rank in ranks:
            rank.kill()
            rank.communicate()


def ending_of(rank):
    errors = rank.communicate(timeout=TIMEOUT_SECONDS)[1]
    return rank.returncode, errors


@pytest.mark.parametrize("case", LOSSES)
def test_a_lost_rank_ends_the_other_which_names_it(jobs, case):
    status, errors = ending_of(jobs[case][1 - int(case.split()[1])])
    assert status == EXIT_RANK_LOST, errors
    assert f"error: {LOSSES[case]}" in errors
    assert "Traceback" not in errors


def test_a_stuck_rank_is_ended_too_and_leaves_the_talking_to_another(jobs):
    status, errors = ending_of(jobs["stuck 1 timed"][1])
    assert status == EXIT_RANK_LOST
    assert "error:" not in errors


def test_a_rank_that_exits_early_is_named(jobs):
    assert f"raised: rank 1 on {HOST} left the job" in ending_of(jobs["exits 1 timed"][0])[1]


def test_slow_preparation_trips_no_time_out(jobs):
    endings = list(map(ending_of, jobs["slow 0 untimed"]))
    assert [status for status, _ in endings] == [0, 0], endings


@pytest.mark.parametrize(
    ("peers", "still_for", "verdict"),
    [
        ([Peer(5, True), Peer(5, True), Peer(5, True)], 99, None),
        ([Peer(6, True), Peer(5, True), Peer(6, True)], 59, None),
        ([Peer(6, True), Peer(5, True), Peer(5)], 60, "rank 1 on b and rank 2 on c kept"),
        ([Peer(7, True, is_untimed=True), Peer(6, True), Peer(6, True)], 99, None),
        ([Peer(7, True), *[Peer(6, True, is_untimed=True)] * 2], 99, None),
        ([Peer(5, True, has_failed=True), Peer(5, has_failed=True, is_gone=True)], 0, None),
        ([Peer(6), Peer(5), Peer(5)], 99, None),
        ([Peer(5, True), Peer(5, is_gone=True, silent_for=99), Peer(5)], 99, None),
        ([Peer(6, True), Peer(5, True), Peer(6, True, silent_for=59)], 60, None),
        ([Peer(6, True), Peer(5, True), Peer(6, True, silent_for=60)], 61, "rank 2 on c sent no"),
    ],
    ids=[
        "a long step",
        "not yet",
        "two behind",
        "ahead by a user's sends, and in a barrier",
        "behind by them, and in a barrier",
        "all know of the failure",
        "the user's own collectives",
        "one has finished",
        "behind because another is falling silent",
        "and now it is silent",
    ],
)
def test_who_is_at_fault(peers, still_for, verdict):
    found = judge(dict(enumerate(peers)), "abc", still_for, limit=60)
    assert found.startswith(verdict) if verdict else found is None


def test_many_names_are_cut_short():
    assert name_ranks(range(8), "aabbccdd").endswith("rank 2 on b, rank 3 on b and 4 more")


def time_outs_around_a_call():
    ranks = join_as_asked(RunConfig(ddp_timeout=60))
    group = dist.new_group(timeout=timedelta(hours=3))
    backend = group._get_backend(torch.device("cpu"))
    with propagate_errors(ranks):
        inside = backend.options._timeout
    dist.destroy_process_group(group)
    return inside, backend.options._timeout


def test_a_users_group_gets_its_own_time_out_back(pools):
    assert pools[1].call(time_outs_around_a_call) == [(timedelta(seconds=62), timedelta(hours=3))]


def test_a_time_out_too_short_to_keep_is_refused(train, job):
    with pytest.raises(UserError, match="Give 10s or more"):
        train(DDP1, job, ddp_timeout="2s")


@pytest.mark.slow
def test_ranks_that_cannot_meet_say_where(job, tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = str(taken.getsockname()[1])
        place = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": "2", "RANK": "0"}
        ended = run(launcher("python"), job | {"ddp_timeout": 10}, tmp_path, place)
    assert ended.returncode == EXIT_RANK_LOST
    assert f"rank 0 of 2 could not meet the others at 127.0.0.1:{port}" in ended.stderr
    assert "Traceback" not in ended.stderr
