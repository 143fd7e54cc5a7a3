"""`spawn`, `World`, and one rank's failure."""

import os
import time
from unittest import mock

import pytest
import torch

import dstrain
from dstrain import UserError
from dstrain.checkpoint.writer import PartWriter
from tests.rig.launch import free_port
from tests.rig.modules import OPTIONS, trainer


def test_each_rank_returns_its_result():
    def work(offset):
        world = dstrain.World()
        world.barrier()
        return {
            "place": (world.rank, world.size, os.environ["MASTER_PORT"], world.device.type),
            "gathered": world.gather({world.rank + offset}),
            "reduced": [world.reduce(world.rank + 1, how) for how in ("sum", "mean", "min", "max")],
            "tensor": world.reduce(torch.tensor([1.0, world.rank])).tolist(),
            "ran": world.run(lambda: -world.rank),
            "first": world.one_first(lambda: world.rank),
        }

    port = free_port()
    alike = {"gathered": [{5}, {6}], "reduced": [3, 1.5, 1, 2], "tensor": [2, 1], "ran": [0, -1]}
    assert dstrain.spawn(work, 2, args=(5,), port=port, devices=[]) == [
        {"place": (rank, 2, str(port), "cpu"), "first": rank, **alike} for rank in (0, 1)
    ]


@pytest.mark.slow
def test_one_ranks_exception_reaches_every_rank_and_the_caller(tmp_path):
    class Failing(dstrain.Callback):
        def on_backward_start(self, progress):
            if progress.step == 2 and dstrain.World().rank == 1:
                raise KeyError("only on rank 1")

    def write_slowly(self, write=PartWriter.write_held):
        time.sleep(5 * self._folder.name.startswith(".checkpoint-2"))  # beyond the failure
        write(self)

    def work():
        options = OPTIONS | {"output_dir": tmp_path / "out", "save_steps": 1}
        try:
            with mock.patch.object(PartWriter, "write_held", write_slowly):
                trainer(options, callbacks=[Failing()]).train()
        except KeyError as error:
            (tmp_path / f"caught-{dstrain.World().rank}").write_text(str(error))
            raise

    with pytest.raises(KeyError, match="only on rank 1") as raised:
        dstrain.spawn(work, 2)
    assert "Raised on rank 1" in raised.value.__notes__[0]
    assert "in on_backward_start" in raised.value.__notes__[0]
    assert [(tmp_path / f"caught-{rank}").read_text() for rank in (0, 1)] == [
        "'only on rank 1'"
    ] * 2
    assert (tmp_path / "out/latest").read_text() == "checkpoint-2\n"


@pytest.mark.slow
def test_the_process_group_starts_as_asked(tmp_path):
    def work():
        torch.distributed.destroy_process_group()
        del os.environ["MASTER_ADDR"]
        options = OPTIONS | {"ddp_backend": "gloo", "ddp_init_method": f"file://{tmp_path}/meeting"}
        step = trainer(options | {"output_dir": tmp_path / "out"}).train().step
        with pytest.raises(UserError, match="exists already"):
            trainer(options | {"ddp_init_method": "env://"})
        return step, (tmp_path / "meeting").exists()

    assert dstrain.spawn(work, 2) == [(5, True)] * 2


@pytest.mark.parametrize(
    ("arguments", "message"), [({}, "one rank or more"), ({"devices": [7]}, "no GPU 7")]
)
def test_mistakes(arguments, message):
    with pytest.raises(UserError, match=message):
        dstrain.spawn(print, **arguments)
