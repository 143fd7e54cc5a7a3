import functools

import pytest
import torch
from torch import nn

from dstrain import RunConfig, UserError
from dstrain.engines.optim import eight_bit
from tests.rig import oracle, plans
from tests.rig.adapters import LORA, adapter_outcome
from tests.rig.runs import (
    DDP1,
    DDP2,
    ZERO1,
    ZERO2,
    ZERO2_OFFLOAD,
    ZERO3,
    Layout,
    assert_same,
    on,
    outcome_of,
    shipped,
    stop_after,
)

pytestmark = pytest.mark.bitsandbytes


@pytest.fixture(scope="module")
def job(job):
    return job | {"optim": "adamw_8bit"}


def bnbs(groups, **settings):
    import bitsandbytes

    return bitsandbytes.optim.AdamW8bit(groups, min_8bit_size=0, **settings)


def distance(actual, expected, start):
    """The error of the whole update, as a share of it."""
    ours, theirs = (
        torch.cat([(one.weights[name] - start[name]).flatten() for name in start])
        for one in (actual, expected)
    )
    return (ours - theirs).norm() / theirs.norm()


@pytest.mark.parametrize(
    ("spelling", "name"),
    [
        *(
            (one, "adamw_8bit")
            for one in ("adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit")
        ),
        ("AdamW8bit", "adamw_8bit"),
        ("paged_adamw_32bit", "adamw"),
    ],
)
def test_the_peers_names_are_read(spelling, name):
    assert RunConfig(optim=spelling) == RunConfig(optim=name)


def test_the_updates_are_those_of_bitsandbytes_in_a_quarter_of_the_memory(monkeypatch):
    monkeypatch.setitem(eight_bit._CHUNK, "cpu", 512)
    torch.manual_seed(0)
    ours = nn.Parameter(torch.randn(33, 70))
    theirs, settings = (
        nn.Parameter(ours.detach().clone()),
        {"lr": 0.1, "betas": (0.8, 0.9), "eps": 1e-6},
    )
    optimizers = [
        make([{"params": [weight], "weight_decay": 0.1}], **settings)
        for make, weight in ((eight_bit.AdamW8bit, ours), (bnbs, theirs))
    ]
    for _ in range(5):
        ours.grad = theirs.grad = torch.randn_like(ours)
        for optimizer in optimizers:
            optimizer.step()
    torch.testing.assert_close(ours, theirs)
    assert sum(one.nbytes for one in optimizers[0].state[ours].values()) < 2.1 * ours.numel()


@on(DDP2, ZERO1, ZERO2_OFFLOAD, ZERO3)
def test_a_resume_on_the_same_layout_is_exact(train, job, tmp_path, layout):
    unbroken = outcome_of(train(layout, job).output_dir)
    assert train.output.count("8-bit optimizer state is rounded") == 1
    train(layout, job, stop_after(2), output_dir=tmp_path / "out")
    assert_same(outcome_of(train(layout, job, output_dir=tmp_path / "out").output_dir), unbroken, 0)


@on(Layout(1, "zero2"), Layout(1, "zero3"))
def test_flat_shards_are_cut_into_the_blocks_of_their_parameters(train, job, layout):
    job = job | LORA | {"max_steps": 2}  # LoRA's two matrices have gradients of unlike sizes.
    flat, apart = (adapter_outcome(train(one, job).output_dir) for one in (layout, DDP1))
    assert_same(flat, apart)


@pytest.mark.deepspeed
def test_resumes_across_layouts_end_as_near_to_adamw_as_bitsandbytes_does(train, job, tmp_path):
    for step, layout in enumerate([ZERO3, DDP1, ZERO2, DDP2], start=1):
        train(layout, job, stop_after(step), output_dir=tmp_path / "out")
    actual = outcome_of(train(ZERO1, job, output_dir=tmp_path / "out").output_dir)
    exact, start = oracle.train(**job), oracle.train(**job | {"max_steps": 0}).weights
    theirs = oracle.train(**job, make_optimizer=functools.partial(bnbs, eps=job["adam_epsilon"]))
    assert 0 < distance(actual, exact, start) < 2 * distance(theirs, exact, start) < 0.1
    assert actual.losses == pytest.approx(exact.losses, abs=1e-3)


def test_the_plan_counts_a_byte_for_each_moment_and_refuses_nvme():
    wide, narrow = (plans.plan(optim=name).memory.model_states for name in ("adamw", "adamw_8bit"))
    assert wide - narrow == pytest.approx(6 * plans.WEIGHTS.trained, rel=0.01)
    with pytest.raises(UserError, match="cannot offload the state of --optim adamw_8bit to NVMe"):
        plans.plan(shipped("zero3_nvme"), optim="adamw_8bit")
