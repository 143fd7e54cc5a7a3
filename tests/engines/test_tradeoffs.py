"""Trading memory against time changes no result, and does save what it says."""

import contextlib
import dataclasses
import functools
import json
import sys
from collections import Counter
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers

from dstrain.config.planning.run_plan import Tradeoffs
from dstrain.data.examples import Example
from dstrain.engines.zero import gloo
from dstrain.loop.loop import Loop
from dstrain.models.layers import checkpoint_activations
from dstrain.models.paths import ForwardPath
from dstrain.workflows.finetune import run
from tests.rig import oracle, tiny
from tests.rig.runs import (
    DDP2,
    ZERO2,
    ZERO2_OFFLOAD,
    ZERO3,
    ZERO3_OFFLOAD,
    Layout,
    assert_same,
    on,
    outcome_of,
)

KEEPING = Layout(2, "zero3", {"stage3_param_persistence_threshold": "auto"})


@contextlib.contextmanager
def trading(**tradeoffs):
    build = run.build_workload

    def with_these(job, *rest):
        plan = dataclasses.replace(job.plan, tradeoffs=Tradeoffs(**tradeoffs))
        return build(dataclasses.replace(job, plan=plan), *rest)

    with mock.patch.object(run, "build_workload", with_these):
        yield


@contextlib.contextmanager
def counting(file):
    """Write down the elements that each collective carries, from step 2 to step 4."""
    counts, update = Counter(), Loop._update

    def counted(owner, name, size):
        original = getattr(owner, name)

        def call(*arguments, **keywords):
            counts[name] += size(*arguments[:1] or [keywords["tensor"]])
            return original(*arguments, **keywords)

        return mock.patch.object(owner, name, call)

    class Exchange(gloo._Exchange):
        def __init__(self, sent, received, group):
            counts[sys._getframe(1).f_code.co_name] += sum(map(torch.numel, sent.values()))
            super().__init__(sent, received, group)

    def watching(self, phase, step, progress):
        if step.number == 2:
            counts.clear()
        if step.number == 4 and dist.get_rank() == 0:
            file.write_text(json.dumps(counts))
        return update(self, phase, step, progress)

    with contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.object(Loop, "_update", watching))
        stack.enter_context(mock.patch.object(gloo, "_Exchange", Exchange))
        stack.enter_context(counted(dist, "all_reduce", torch.numel))
        stack.enter_context(counted(dist, "all_gather", len))
        yield


@pytest.fixture(scope="module")
def expected(job):
    return oracle.train(**job)


@pytest.fixture
def traffic(train, job, tmp_path):
    def run(layout, micro_size, **tradeoffs):
        faults = [
            functools.partial(counting, tmp_path / "n"),
            functools.partial(trading, **tradeoffs),
        ]
        train(layout, job, faults, per_device_train_batch_size=micro_size)
        return json.loads((tmp_path / "n").read_text())

    return run


@on(ZERO2, ZERO3, ZERO2_OFFLOAD, ZERO3_OFFLOAD, KEEPING)
@pytest.mark.parametrize("reduces_once", [False, True])
def test_every_trade_at_once_matches_the_oracle(train, job, expected, layout, reduces_once):
    trades = {"checkpointed_layers": 1 + reduces_once, "feed_forward_tiles": 3}
    fault = functools.partial(trading, reduces_once=reduces_once, **trades)
    run = train(layout, job, [fault], per_device_train_batch_size=1)
    assert_same(outcome_of(run.output_dir), expected)


@on(ZERO2, ZERO3)
def test_reducing_once_sends_what_one_micro_batch_would(traffic, layout):
    def reduced(micro_size, **tradeoffs):
        return traffic(layout, micro_size, **tradeoffs) | {"all_gather": 0}

    unsplit = reduced(5)
    assert reduced(1, reduces_once=True) == unsplit
    assert sum(reduced(1).values()) > 1.5 * sum(unsplit.values())


@on(KEEPING)
@pytest.mark.slow
def test_weights_that_stay_are_gathered_once_a_step(traffic, layout):
    assert traffic(layout, 1)["all_gather"] == traffic(layout, 5)["all_gather"]
    assert traffic(ZERO3, 1)["all_gather"] > 2 * traffic(layout, 1)["all_gather"]


@on(DDP2)
def test_a_step_takes_one_small_collective(traffic, layout):
    """A flag for new names, the loss, token accuracy's two counts, the FLOPs and three flags."""
    assert traffic(layout, 1) == {"all_reduce": 2 * 8}  # DDP's own all-reduce is in C++.


def saved_bytes(tradeoffs, tokens=120, skips_rows=False):
    model = transformers.AutoModelForCausalLM.from_config(tiny.llama_config(num_hidden_layers=4))
    path = ForwardPath(True, True, "sdpa", skips_rows=skips_rows)
    path.install(model)
    checkpoint_activations(model, tradeoffs)
    batch = path.collate([Example.of([1] * tokens, tokens - 2)], torch.device("cpu"))
    sizes = []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: sizes.append(t.nbytes) or t, lambda t: t
    ):
        path.losses(model, batch, summed=True)
    return sum(sizes)


def test_each_checkpointed_layer_saves_as_much():
    none, one, three = (saved_bytes(Tradeoffs(count)) for count in (0, 1, 3))
    assert none - three == 3 * (none - one) > none / 2


def test_the_last_layer_keeps_nothing_for_positions_with_no_target():
    mlp = 118 * 4 * 47 * 4  # four vectors of the inner width, for each such position
    assert saved_bytes(Tradeoffs()) - saved_bytes(Tradeoffs(), skips_rows=True) > mlp
