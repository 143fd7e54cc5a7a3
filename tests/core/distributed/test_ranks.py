import pytest
import torch

from dstrain import UserError
from dstrain.core.distributed import hardware, ranks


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
