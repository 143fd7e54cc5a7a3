import pytest
import torch
import transformers

from dstrain import UserError
from dstrain.engines.optim.schedules import make_schedule
from tests.rig import oracle
from tests.rig.plans import plan
from tests.rig.runs import DDP1, ZERO2, assert_same, metrics, on, outcome_of

STEPS, PEAK = 30, 1e-3


def follow(scheduler, optimizer):
    """What each update would use, as a trainer drives the scheduler."""
    for _ in range(STEPS):
        yield optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["betas"]
        optimizer.step()
        scheduler.step()


def adam():
    return torch.optim.Adam([torch.zeros(1)], lr=PEAK)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        ("constant", {}),
        ("constant_with_warmup", {}),
        ("linear", {}),
        ("cosine", {}),
        ("cosine_with_min_lr", {"min_lr": 1e-4}),
        ("cosine_with_restarts", {"num_cycles": 3}),
        ("polynomial", {"power": 2}),
        ("inverse_sqrt", {}),
        ("warmup_stable_decay", {"num_decay_steps": 10}),
    ],
)
def test_against_transformers(name, arguments):
    warmup = 0 if name == "constant" else 4
    options = {"lr_scheduler_type": name, "lr_scheduler_kwargs": arguments, "warmup_steps": warmup}
    ours = make_schedule(plan("zero2", **options, max_steps=STEPS, learning_rate=PEAK))
    theirs = transformers.get_scheduler(name, optimizer := adam(), warmup, STEPS, arguments)
    assert [ours(step)["lr"] for step in range(STEPS)] == [
        lr for lr, _ in follow(theirs, optimizer)
    ]


CYCLE = {"cycle_min_lr": 1e-4, "cycle_max_lr": PEAK, "cycle_first_step_size": 7}


@pytest.mark.deepspeed
@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("WarmupLR", {"warmup_num_steps": 6, "warmup_min_lr": 1e-5}),
        ("WarmupLR", {"warmup_num_steps": "auto", "warmup_type": "linear"}),
        ("WarmupDecayLR", {"warmup_num_steps": 6, "warmup_min_lr": 1e-5}),
        ("WarmupDecayLR", {"warmup_num_steps": 5, "warmup_type": "linear"}),
        ("WarmupCosineLR", {"warmup_num_steps": 6}),
        ("WarmupCosineLR", {"warmup_num_steps": 1, "warmup_min_ratio": 0.1, "cos_min_ratio": 0.2}),
        ("OneCycle", CYCLE),
        ("OneCycle", CYCLE | {"cycle_min_lr": "auto", "cycle_momentum": False}),
        ("OneCycle", CYCLE | {"cycle_second_step_size": 9, "cycle_first_stair_count": 3}),
        ("OneCycle", CYCLE | {"decay_step_size": 2, "decay_lr_rate": 0.5, "decay_mom_rate": 0.01}),
        ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_step_rate": 2}),
        ("LRRangeTest", {"lr_range_test_step_size": 4, "lr_range_test_staircase": True}),
    ],
)
def test_against_deepspeed(name, parameters):
    from deepspeed.runtime import lr_schedules

    resolved = plan(
        {"scheduler": {"type": name, "params": parameters}}, max_steps=STEPS, learning_rate=PEAK
    )
    ours = make_schedule(resolved)
    theirs = getattr(lr_schedules, name)(
        optimizer := adam(), **resolved.ds_config["scheduler"]["params"]
    )
    for step, (lr, betas) in enumerate(follow(theirs, optimizer)):
        assert ours(step)["lr"] == pytest.approx(lr, rel=1e-12, abs=1e-18), step
        assert ours(step).get("betas", (0.9, 0.999)) == pytest.approx(betas, rel=1e-12), step


def test_plateau_against_torch_across_a_resume():
    options = {"lr_scheduler_type": "reduce_lr_on_plateau", "eval_dataset": "x", "eval_steps": 1}
    resolved = plan(
        **options, lr_scheduler_kwargs="patience=1,factor=0.5,cooldown=1", learning_rate=PEAK
    )
    theirs = torch.optim.lr_scheduler.ReduceLROnPlateau(
        optimizer := adam(), patience=1, factor=0.5, cooldown=1
    )
    ours = make_schedule(resolved)
    for step, loss in enumerate([3, 2, 2, 2, 2, 1, 1, 1, 1, 1, 1]):
        ours, state = make_schedule(resolved), ours.state_dict()
        ours.load_state_dict(state)
        ours.on_evaluate(None, {"eval_loss": loss})
        theirs.step(loss)
        assert ours(step)["lr"] == optimizer.param_groups[0]["lr"]
    assert ours(step)["lr"] == PEAK / 8


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("cosine_with_min_lr", {}, "min_lr"),
        ("warmup_stable_decay", {}, "num_decay_steps"),
        ("WarmupLR", {"warmup_type": "cubic"}, "warmup_type should be 'log' or 'linear'"),
        (
            "OneCycle",
            {"cycle_first_step_size": 0},
            "cycle_first_step_size should be greater than 0",
        ),
    ],
)
def test_bad_arguments_are_named(name, arguments, message):
    with pytest.raises(UserError, match=message):
        make_schedule(plan(lr_scheduler_type=name, lr_scheduler_kwargs=arguments))


@on(DDP1, ZERO2)
def test_a_schedule_in_the_config_is_applied_on_either_backend(train, job, layout):
    scheduler = {
        "type": "WarmupDecayLR",
        "params": {"warmup_num_steps": 2, "warmup_type": "linear"},
    }
    config = layout.options.get("ds_config", {}) | {"scheduler": scheduler}
    folder = train(layout, job, ds_config=config).output_dir
    rates = [0, 0, PEAK / 2, PEAK, PEAK * 2 / 3]
    assert [line["learning_rate"] for line in metrics(folder)] == pytest.approx(rates)
    assert_same(outcome_of(folder), oracle.train(**job, rate_at=rates.__getitem__))
