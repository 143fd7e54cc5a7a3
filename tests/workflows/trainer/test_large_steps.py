"""A step never holds all of its micro-batches, and BatchNorm's exception to the promise is said."""

import weakref
from unittest import mock

import torch
from torch import nn

from dstrain.core.protocols import LazyBatches
from dstrain.workflows.trainer.custom import spilling
from tests.rig import modules
from tests.rig.runs import DDP1, DDP2, assert_same, on


def test_a_micro_batch_is_let_go_once_it_has_run():
    batches = LazyBatches(torch.ones, [1, 2, 3])
    for _ in range(2):  # an fp16 overflow runs the step again
        seen = [(weakref.ref(batch), len(batch)) for batch in batches]
        assert [(batch(), size) for batch, size in seen] == [(None, 1), (None, 2), (None, 3)]


def test_batches_beyond_the_budget_wait_on_disk(monkeypatch):
    monkeypatch.setattr(spilling, "BYTES_IN_MEMORY", 100)
    store, batches = spilling.StepStore(), [torch.full((20,), float(n)) for n in range(4)]
    loads, alive = list(map(store.keep, batches)), list(map(weakref.ref, batches))
    del batches
    assert [batch() is not None for batch in alive] == [True, True, False, False]
    assert [load()[0].item() for load in (*loads, loads[2])] == [0, 1, 2, 3, 2]


@on(DDP1, DDP2)
def test_that_changes_nothing_that_is_learnt(script, layout):
    def spilt(options):
        with mock.patch("dstrain.workflows.trainer.custom.spilling.BYTES_IN_MEMORY", 1):
            return modules.outcome(modules.trainer(options))

    assert_same(script(layout, spilt, per_device_train_batch_size=2), modules.plain())


def test_the_banner_names_batchnorm(script):
    def normed(options):
        modules.trainer(options, nn.Sequential(nn.BatchNorm1d(5), modules.network())).train()

    script(DDP1, normed)
    assert "Exception  BatchNorm takes its statistics over each micro-batch" in script.output
