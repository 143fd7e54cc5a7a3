import contextlib
import logging
import sys
import warnings
from functools import partial

import pytest
import torch

import dstrain
from dstrain.core.logs import capture, log_file
from tests.rig.runs import DDP2, after_step


def within(module, code, **names):
    """Run code as if it stood in that module."""
    exec(code, {"__name__": module, "warnings": warnings, "sys": sys, **names})


def by_a_library(code, caller="dstrain.loop.loop"):
    library = compile(code, "library.py", "exec")
    scope = {"__name__": "deepspeed.runtime", "warnings": warnings, "sys": sys}
    within(caller, "exec(library, scope)", library=library, scope=scope)


@contextlib.contextmanager
def logged_to(path):
    with log_file.kept_in(path), capture.redirected():
        yield


def test_a_librarys_own_prints_and_warnings_go_to_the_log_alone(tmp_path, capsys, recwarn):
    with logged_to(tmp_path / "log"):
        by_a_library("print('\\x1b[93mbuilding'); print('more', file=sys.stderr)")
        by_a_library("warnings.warn('deprecated')")
        logging.getLogger("transformers.modeling_utils").warning("newly %s", "initialised")
    assert capsys.readouterr() == ("", "")
    assert not recwarn
    assert capture.warnings_logged == 2
    lines = [line.partition("  ")[2] for line in (tmp_path / "log").read_text().splitlines()]
    assert lines == [
        *("building", "more", "library.py:1: UserWarning: deprecated"),
        "transformers.modeling_utils: warning: newly initialised",
    ]


@pytest.mark.parametrize("caller", ["__main__", "dstrain.workflows.trainer.custom.losses"])
def test_what_the_users_code_causes_stays_on_the_console(tmp_path, capsys, recwarn, caller):
    with logged_to(tmp_path / "log"):
        by_a_library("print('trainable params'); warnings.warn('sizes differ')", caller)
    assert capsys.readouterr().out == "trainable params\n"
    assert str(recwarn.pop().message) == "sizes differ"
    assert "trainable params" in (tmp_path / "log").read_text()


def test_a_librarys_error_reaches_the_console_once(tmp_path, capsys):
    logger = logging.getLogger("DeepSpeed")
    before = (sys.stdout, warnings.showwarning, list(logger.handlers), logger.level)
    with logged_to(tmp_path / "log"), capture.redirected():
        logger.error("out of memory")
    assert capsys.readouterr().err == "DeepSpeed: error: out of memory\n"
    assert (tmp_path / "log").read_text().count("out of memory") == 1
    assert (sys.stdout, warnings.showwarning, logger.handlers, logger.level) == before


def test_nothing_is_hidden_while_there_is_no_log(capsys, recwarn):
    with capture.redirected():
        by_a_library("print('building'); warnings.warn('cached')")
        logging.getLogger("huggingface_hub").warning("retrying")
    assert capsys.readouterr() == ("building\n", "huggingface_hub: warning: retrying\n")
    assert str(recwarn.pop().message) == "cached"


def test_a_log_that_cannot_be_written_stops_nothing(tmp_path, capsys):
    with logged_to(tmp_path):
        print("still here")
    assert capsys.readouterr().out == "still here\n"


class Talks(dstrain.Callback):
    def on_epoch_end(self, progress):
        print(f"hello from {dstrain.World().rank}")


def train_a_module(folder):
    config = dstrain.RunConfig(output_dir=folder, global_batch_size=4, precision="fp32")
    data, loss = (torch.ones(8, 2), torch.ones(8, 1)), torch.nn.MSELoss()
    model = partial(torch.nn.Linear, 2, 1)
    dstrain.Trainer(model, loss, data, config=config, callbacks=[Talks()]).train()


def test_a_trainer_keeps_the_prints_of_every_rank(pools, tmp_path):
    pools[2].call(train_a_module, tmp_path)
    assert pools[2].output.count("Next       dstrain report") == 1
    for rank in range(2):
        assert pools[2].output.count(f"hello from {rank}") == 1
        assert f"hello from {rank}" in (tmp_path / f"logs/rank-{rank}.log").read_text()


def divide_by_zero(progress):
    return progress.step / 0


def train_and_fail(options):
    with after_step(2, divide_by_zero, dstrain.World().rank), pytest.raises(ZeroDivisionError):
        dstrain.train(**options)


def test_an_error_is_raised_and_is_in_each_ranks_log(pools, job, tmp_path):
    pools[DDP2.ranks].call(train_and_fail, job | {"output_dir": tmp_path})
    for rank in range(2):
        assert "in divide_by_zero" in (tmp_path / f"logs/rank-{rank}.log").read_text()
