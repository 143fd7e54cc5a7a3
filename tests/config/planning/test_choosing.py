"""The estimate's arithmetic, and the choice of a layout. No model is opened."""

import re
from dataclasses import replace

import pytest

from dstrain import RunConfig, UserError
from dstrain.cli.plan import parser
from dstrain.config.ds.reading import read_ds_config
from dstrain.config.planning.advice import advice_after_oom, refusal
from dstrain.config.planning.choosing import choose
from dstrain.config.planning.facts import DataShape, Machine, ModelShape, with_gpu
from dstrain.config.planning.footprint import RoughFootprint, Weights
from dstrain.config.planning.plan_inputs import PlanInputs
from dstrain.config.planning.settings import settle
from tests.rig.runs import shipped

GIB = 2**30
EIGHT_H100S = with_gpu(Machine(world_size=8), "H100")
SEVEN_B = Weights(7 * 10**9, 7 * 10**9, 131_072_000, 131_072_000, layers=32)
SHAPE = ModelShape(hidden_size=4096, num_layers=32)


def plan_inputs(machine=EIGHT_H100S, weights=SEVEN_B, longest=2048, why=None, **options):
    asked = RunConfig(**{"global_batch_size": 64} | options)
    settings = settle(asked, asked.ds_config and read_ds_config(asked.ds_config), machine)
    data = DataShape(10_000, longest, longest)
    return PlanInputs(settings, SHAPE, data, machine, RoughFootprint(weights, SHAPE, data, why))


def plan(**arguments):
    return choose(plan_inputs(**arguments))


@pytest.mark.parametrize(
    ("config", "gigabytes"), [("zero0", 120), ("zero1", 31.4), ("zero2", 16.6), ("zero3", 1.9)]
)
def test_model_states_are_those_of_the_zero_papers_first_figure(config, gigabytes):
    weights = replace(SEVEN_B, total=7_500_000_000, trained=7_500_000_000)
    machine = replace(EIGHT_H100S, world_size=64)
    memory = plan(machine=machine, weights=weights, ds_config=config, precision="fp16").memory
    assert memory.model_states / 1e9 == pytest.approx(gigabytes, abs=0.05)


@pytest.mark.parametrize(
    ("options", "per_weight"),
    [
        ({}, 12),
        ({"optim": "sgd"}, 4),
        ({"optim": "sgd", "optim_args": "momentum=0.9"}, 8),
        ({"optim": "lion", "ema_decay": 0.9}, 12),
    ],
)
def test_a_checkpoint_holds_the_weights_and_the_optimizers_moments(options, per_weight):
    assert plan(**options).memory.checkpoint_bytes == per_weight * SEVEN_B.trained


def test_offload_moves_the_state_to_the_host():
    kept, moved = (plan(ds_config=name).memory for name in ("zero3", "zero3_offload"))
    state = 12 * SEVEN_B.trained / 8
    assert (kept.device.phases["update"]["optimizer"], kept.host.phases["update"]["optimizer"]) == (
        state,
        0,
    )
    assert moved.host.phases["update"]["optimizer"] == state
    assert moved.device.phases["update"]["optimizer"] == 0
    assert "unverified on a GPU" in str(moved)


def test_less_memory_gives_a_leaner_layout_that_fits_and_the_same_steps():
    limits = (400, 100, 60, 30, 20, 12, 8)
    plans = [plan(ds_config="auto", memory_limit=limit * GIB) for limit in limits]
    assert all(one.memory.fits() and one.reason for one in plans)
    assert len({str(one.sharding) for one in plans}) >= 3
    assert "offload" in str(plans[-1].sharding) and "offload" not in str(plans[0].sharding)
    assert plans[0].tradeoffs.checkpointed_layers == 0
    assert {(one.batch.global_size, one.total_steps, one.precision) for one in plans} == {
        (64, 157, "bf16")
    }


def test_only_what_is_left_open_is_chosen():
    fixed = {"per_device_train_batch_size": 2, "gradient_checkpointing": False}
    chosen = plan(ds_config="auto", **fixed)
    assert (chosen.batch.micro_size, chosen.tradeoffs.checkpointed_layers) == (2, 0)
    assert plan(ds_config="zero3", memory_limit="20GiB").tradeoffs.checkpointed_layers == 0

    open_device = shipped("zero2", offload_optimizer={"device": "auto"})
    devices = [
        str(plan(ds_config=open_device, memory_limit=limit, gradient_checkpointing=True).sharding)
        for limit in ("79GiB", "28GiB")
    ]
    assert devices == ["DeepSpeed ZeRO-2", "DeepSpeed ZeRO-2, optimizer offload to cpu"]
    open_stage = shipped("zero2", stage="auto", offload_param={"device": "cpu"})
    assert str(plan(ds_config=open_stage).sharding) == "DeepSpeed ZeRO-3, param offload to cpu"


@pytest.mark.parametrize(
    "arguments",
    [
        {"optim": "muon"},
        {"backend": "ddp"},
        {"machine": replace(EIGHT_H100S, has_deepspeed=False)},
        {"machine": Machine(world_size=8), "precision": "fp16"},
    ],
)
def test_auto_shards_only_where_zero_can_run(arguments):
    assert str(plan(ds_config="auto", **arguments).sharding) == "DDP"


def test_as_few_layers_are_checkpointed_as_memory_demands():
    options = {"ds_config": "zero3", "per_device_train_batch_size": 4, "memory_limit": "50GiB"}
    chosen = plan(**options, gradient_checkpointing="auto")
    layers = chosen.tradeoffs.checkpointed_layers
    assert 1 < layers < 32 and chosen.memory.fits(0.1)
    assert not plan(**options, gradient_checkpointing_layers=layers - 1).memory.fits(0.1)
    assert plan(**options, gradient_checkpointing=True).tradeoffs.checkpointed_layers == 32
    assert plan(**options, gradient_checkpointing_layers=99).tradeoffs.checkpointed_layers == 32


@pytest.mark.parametrize("asked", [False, "auto"])
def test_two_counts_of_layers_contradict_each_other(asked):
    with pytest.raises(UserError, match="both say how many layers to checkpoint"):
        plan(gradient_checkpointing=asked, gradient_checkpointing_layers=3)


@pytest.mark.parametrize(("longest", "tiles"), [(16_383, 1), (16_384, 2), (65_536, 8)])
def test_only_long_examples_are_tiled(longest, tiles):
    assert plan(longest=longest, gradient_checkpointing=True).tradeoffs.feed_forward_tiles == tiles
    assert plan(longest=longest).tradeoffs.feed_forward_tiles == 1


def test_spare_memory_goes_to_less_communication():
    options = {"ds_config": "zero3", "per_device_train_batch_size": 1}
    roomy, tight = (plan(**options, memory_limit=size).tradeoffs for size in ("200GiB", "34GiB"))
    assert (roomy.reduces_once, roomy.kept_parameters) == (True, SEVEN_B.total)
    assert not tight.reduces_once and tight.kept_parameters < SEVEN_B.total
    literal = plan(**options | {"ds_config": shipped("zero3")}, memory_limit="200GiB")
    assert literal.ds_config["zero_optimization"]["stage3_param_persistence_threshold"] == 0
    users = choose(replace(plan_inputs(**options, memory_limit="200GiB"), is_users_module=True))
    assert not users.tradeoffs.reduces_once


@pytest.mark.parametrize(
    ("options", "advice"),
    [
        ({"ds_config": "zero3", "per_device_train_batch_size": 8}, "with --per_device_train_batch"),
        ({"ds_config": "zero3", "memory_limit": "26GiB"}, "--gradient_checkpointing"),
        ({}, "with --ds_config zero"),
        ({"ds_config": shipped("zero0", stage="auto"), "memory_limit": "12GiB"}, "--ds_config"),
    ],
)
def test_a_refusal_names_a_change_that_fits(options, advice):
    asked = plan_inputs(**options)
    message = str(refusal(choose(asked), asked))
    assert "does not fit in memory" in message and advice in message
    flags = message.rpartition("Run it with ")[2].partition(":")[0].replace(" and ", " ").split()
    changed, _ = parser().parse_run(flags)
    mended = plan_inputs(
        **options | {name: getattr(changed, name) for name in changed.model_fields_set}
    )
    assert refusal(choose(mended), mended) is None


def advice_for(**options):
    asked = plan_inputs(**options)
    return str(refusal(choose(asked), asked))


def test_advice_keeps_the_global_batch_that_accumulation_alone_was_given_with():
    batch = {"global_batch_size": None, "gradient_accumulation_steps": 1}
    advice = advice_for(ds_config="zero3", memory_limit="50GiB", **batch)
    assert "--global_batch_size 32 in place of the accumulation steps" in advice


def test_advice_names_the_sizes_that_deepspeed_would_make_too_large():
    config = {"zero_optimization": {"stage": 3}, "gradient_clipping": 0.3}
    lean = {"gradient_checkpointing": True, "per_device_train_batch_size": 1}
    advice = advice_for(ds_config=config, memory_limit="21GiB", **lean)
    assert '"sub_group_size": "auto"' in advice.partition("Run it with ")[2]


def test_advice_names_an_evaluation_batch_that_is_too_large():
    advice = advice_for(ds_config="zero3", eval_dataset="rows", per_device_eval_batch_size=512)
    assert "Run it with --per_device_eval_batch_size left out:" in advice


def test_when_no_layout_fits_the_advice_is_more_ranks_or_less_to_train():
    asked = plan_inputs(machine=Machine(world_size=2), memory_limit="24GiB", ds_config="auto")
    assert "Run it with 8 ranks that each have as much memory:" in str(
        refusal(choose(asked), asked)
    )
    asked = plan_inputs(memory_limit="1GiB", ds_config="auto")
    assert "try --use_peft" in str(refusal(choose(asked), asked))


def test_a_config_that_sets_options_is_to_be_edited_not_replaced():
    advice = advice_for(ds_config=shipped("zero0") | {"gradient_clipping": 0.3})
    assert re.search(r'with "stage": \d, "reduce_bucket_size": "auto".* in ds_config', advice)


def test_a_machines_ranks_share_the_mapped_weight_files():
    machine = replace(EIGHT_H100S, host_memory_per_rank=32 * GIB)
    weights = replace(SEVEN_B, file_bytes=16 * GIB)
    memory = plan(machine=machine, weights=weights, ds_config="zero2").memory
    assert memory.host.phases["loading"]["files"] == 2 * GIB and memory.host.fits(0.1)


def test_a_small_host_does_not_slow_a_large_gpu_down():
    weights = replace(SEVEN_B, trained=40_000_000, largest_trained=10**5, file_bytes=14 * GIB)
    one_h100 = replace(EIGHT_H100S, world_size=1)
    small, smaller, large = (
        plan(
            machine=replace(one_h100, host_memory_per_rank=size * GIB),
            weights=weights,
            ds_config="zero3",
        )
        for size in (16, 2, 500)
    )
    assert small.memory.fits(0.1) and not smaller.memory.fits()
    assert small.batch == large.batch
    assert smaller.batch == large.batch and large.batch.micro_size > 1


def test_a_gpu_holds_all_of_a_bucket_however_little_is_trained():
    weights = replace(SEVEN_B, trained=10**6, largest_trained=10**5)
    memory = plan(weights=weights, ds_config=shipped("zero2", reduce_bucket_size=5e8)).memory
    assert memory.device.phases["backward"]["buckets"] == 2 * 4 * 5e8


def test_a_cpu_rank_is_allowed_more_fragmentation_only_where_memory_is_spare():
    options = {"machine": Machine(), "global_batch_size": 1}
    roomy = plan(**options, memory_limit="1000GiB").memory.device
    tight = plan(**options, memory_limit=round(roomy.peak * 1.05)).memory.device
    assert roomy.peak == pytest.approx(1.07 * tight.peak) and tight.fits(0.08)


def test_a_guess_at_an_optimizers_state_refuses_nothing():
    asked = plan_inputs(why="it is a module", memory_limit="100GiB")
    assert refusal(choose(asked), asked)
    assert refusal(choose(asked), replace(asked, has_users_optimizer=True)) is None


def test_a_guess_at_activations_refuses_nothing():
    options = {"ds_config": "zero3", "per_device_train_batch_size": 8, "why": "it is odd"}
    asked = plan_inputs(**options)
    assert not choose(asked).memory.fits() and refusal(choose(asked), asked) is None
    asked = plan_inputs(**options, memory_limit="8GiB")
    assert refusal(choose(asked), asked)


def test_after_an_oom_the_next_layout_needs_less():
    asked = plan_inputs(ds_config="auto")
    failed = choose(asked)
    limit = advice_after_oom(failed, asked).partition("--memory_limit ")[2].partition(":")[0]
    following = plan(ds_config="auto", memory_limit=limit)
    assert following.memory.fits()
    assert following.memory.device.peak < 0.8 * failed.memory.device.peak


def test_a_gpu_by_name():
    assert with_gpu(Machine(), "nvidia a100 80gb") == with_gpu(Machine(), "A100-80GB")
    assert not with_gpu(Machine(), "t4").native_bf16
    with pytest.raises(UserError, match="choose from A100-40GB, A100-80GB"):
        with_gpu(Machine(), "A100")


def test_zero1_in_bf16_holds_a_cast_copy_of_the_whole_gradient():
    chosen = plan(ds_config="zero1", per_device_train_batch_size=1)
    assert chosen.memory.device.phases["update"]["gradients"] == (4 + 2 + 2) * SEVEN_B.trained
    assert not chosen.memory.fits()


def test_nvlink_makes_smaller_micro_batches_better_than_activation_checkpointing():
    chosen = plan(ds_config="auto", global_batch_size=128)
    assert chosen.tradeoffs.checkpointed_layers == 0 and chosen.memory.fits(0.1)


def test_ddp_holds_a_frozen_base_in_the_compute_precision():
    weights = replace(SEVEN_B, trained=40_000_000)
    held = plan(weights=weights).memory.device.phases["update"]["weights"]
    assert held == 2 * weights.total + 2 * weights.trained


def test_host_memory_is_given_for_each_machine():
    machine = replace(EIGHT_H100S, world_size=16, nodes=2, host_memory_per_rank=4 * GIB)
    asked = plan_inputs(machine, ds_config="zero3_offload", gradient_checkpointing=True)
    memory = (chosen := choose(asked)).memory
    assert memory.as_json()["host_per_machine"]["peak_bytes"] == 8 * memory.host.peak
    assert "of 32.0 GiB of host memory a machine" in str(memory)
    assert re.search("each machine needs .* host memory is 32.0 GiB", str(refusal(chosen, asked)))


def test_a_cpu_with_no_margin_returns_freed_memory_even_for_a_tiny_gain():
    small = {"machine": Machine(), "weights": Weights(10**5, 10**5, 100, 100), "longest": 1}
    small["global_batch_size"] = 1
    roomy = plan(**small)
    tight = plan(**small, memory_limit=roomy.memory.device.peak)
    assert roomy.tradeoffs.reuses_memory and not tight.tradeoffs.reuses_memory
