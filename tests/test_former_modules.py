"""Programs that import a public name from its module in the first release keep working."""

import importlib

import pytest

import dstrain

FIRST_RELEASE = {
    "dstrain.checking.run": ["check"],
    "dstrain.checkpoint.export": ["export"],
    "dstrain.config.options": ["RunConfig"],
    "dstrain.custom.task": ["Context", "Task"],
    "dstrain.distributed.spawning": ["spawn"],
    "dstrain.distributed.world": ["World"],
    "dstrain.errors": ["UserError"],
    "dstrain.finetune": ["train"],
    "dstrain.profiling.run": ["profile"],
    "dstrain.protocols": ["Callback", "Progress"],
    "dstrain.running": ["TrainResult"],
    "dstrain.scoring": ["evaluate", "predict"],
    "dstrain.trainer": ["Trainer"],
}


@pytest.mark.parametrize(("module", "names"), FIRST_RELEASE.items())
def test_a_public_name_imports_from_its_first_module(module, names):
    for name in names:
        assert getattr(importlib.import_module(module), name) is getattr(dstrain, name)


def test_main_and_the_run_file_reader_stay_where_they_were():
    from dstrain.cli import main
    from dstrain.config.run_file import read_run_file

    assert main(["--version"]) == 0 and callable(read_run_file)


def test_other_former_modules_are_gone():
    with pytest.raises(ModuleNotFoundError):
        importlib.import_module("dstrain.distributed.ranks")
