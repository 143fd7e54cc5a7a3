import contextlib
import functools

import pytest
import torch

import dstrain
from dstrain import UserError
from tests.rig.runs import DDP2


def barrier():
    dstrain.World().barrier()


def in_a_folder_of_its_own(root):
    own = root / f"disk-{torch.distributed.get_rank()}"
    own.mkdir()
    return contextlib.chdir(own)


def test_an_output_folder_that_is_not_shared_is_refused_at_the_start(pools, train, job, tmp_path):
    pools[2].call(barrier)  # before the short time-out applies
    apart = [functools.partial(in_a_folder_of_its_own, tmp_path)]
    with pytest.raises(UserError, match="out is not shared: rank 1 on .* cannot see what rank 0"):
        train(DDP2, job, apart, output_dir="out", ddp_timeout=10)
    assert "Optimizer" not in train.output
    assert not list(tmp_path.glob("disk-*/*"))
