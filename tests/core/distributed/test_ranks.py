import pytest
import torch

from dstrain import UserError
from dstrain.core.distributed import hardware, ranks
from dstrain.core.distributed.environment import LocalRankInfo


def fail_on_rank_1(kind):
    group = ranks.join()
    try:
        with group.sync_errors():
            if group.rank == 1:
                raise kind("only here")
    except Exception as error:
        return f"{type(error).__name__}: {error}"


def test_a_failure_on_one_rank_reaches_all(pools):
    assert pools[2].call(fail_on_rank_1, UserError) == ["UserError: only here"] * 2
    assert pools[2].call(fail_on_rank_1, KeyError) == [
        "UserError: rank 1 failed: KeyError: 'only here'",
        "KeyError: 'only here'",
    ]


@pytest.mark.parametrize(
    ("variables", "threads"),
    [
        ({}, [4]),
        ({"OMP_NUM_THREADS": "3"}, []),
        ({"OMP_NUM_THREADS": "1", "TORCHELASTIC_RUN_ID": "x"}, [4]),
    ],
    ids=["unset", "the user's", "torchrun's"],
)
def test_ranks_share_the_cores(monkeypatch, variables, threads):
    asked = []
    monkeypatch.setattr(hardware, "core_count", lambda: 16)
    monkeypatch.setattr(torch, "set_num_threads", asked.append)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    hardware.share_cores(4)
    assert asked == threads


@pytest.mark.parametrize(
    ("variables", "hosts", "expected"),
    [
        ({}, "abcd", (0, 1)),
        ({"LOCAL_RANK": "0"}, "abcd", (0, 1)),
        ({}, "abab", (1, 2)),
        ({"LOCAL_WORLD_SIZE": "2"}, "aaaa", (1, 2)),
    ],
    ids=["pods", "pods with a local rank", "srun", "the launcher's word"],
)
def test_ranks_on_a_machine_are_counted_by_host_name(monkeypatch, variables, hosts, expected):
    for name in ("LOCAL_RANK", "LOCAL_WORLD_SIZE", "LOCAL_SIZE"):
        monkeypatch.delenv(name, raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert LocalRankInfo.of(3, hosts) == LocalRankInfo(*expected)


def test_a_rank_that_sees_only_its_own_gpu_takes_it(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", (chosen := []).append)
    assert hardware.claim_device(LocalRankInfo(5, 8), has_own_gpu=True) == torch.device("cuda", 0)
    assert chosen == [0]
    with pytest.raises(UserError, match="8 ranks were started on a machine with 1 GPU"):
        hardware.claim_device(LocalRankInfo(5, 8), has_own_gpu=False)
