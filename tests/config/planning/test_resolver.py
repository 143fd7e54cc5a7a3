import copy
import json
from dataclasses import replace

import pytest
import torch
import transformers
from hypothesis import given, settings
from hypothesis import strategies as st

from dstrain import UserError
from dstrain.config.ds.ds_config import leaves
from dstrain.config.ds.reading import shipped_configs
from dstrain.config.ds.schema import SCHEMA
from dstrain.config.planning.facts import ModelShape
from dstrain.config.planning.resolver import DEEPSPEEDS_OWN_AUTO
from tests.rig.plans import CPU, GPU, parse_with_deepspeed, plan
from tests.rig.runs import shipped

EVERYTHING_AUTO = {
    **json.loads(shipped_configs()["zero3"].read_text()),
    "steps_per_print": "auto",
    "torch_autocast": {"enabled": "auto", "dtype": "auto"},
    "data_types": {"keep_in_fp32_modules": "auto"},
    "pipeline": {"stages": "auto"},
}
EVERYTHING_AUTO["zero_optimization"] |= dict.fromkeys(
    ("allgather_bucket_size", "stage3_gather_16bit_weights_on_model_save", "overlap_comm"), "auto"
)


def stray_autos(config):
    return [
        path
        for path, value in leaves(config)
        if "auto" in (value if isinstance(value, list) else [value])
        and path not in DEEPSPEEDS_OWN_AUTO
    ]


def test_every_auto_is_filled_from_the_options():
    options = {"global_batch_size": 24, "per_device_train_batch_size": 4, "learning_rate": 3e-4}
    resolved = plan(
        EVERYTHING_AUTO, GPU, **options, max_steps=50, warmup_ratio=0.1, max_grad_norm=0.5
    )
    assert dict(leaves(resolved.ds_config)) == {
        "train_batch_size": 24,
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 3,
        "gradient_clipping": 0.5,
        "steps_per_print": 1,
        "bf16.enabled": True,
        "fp16.enabled": False,
        "torch_autocast.enabled": False,
        "data_types.grad_accum_dtype": "fp32",
        "data_types.keep_in_fp32_modules": "auto",
        "pipeline.stages": "auto",
        "optimizer.type": "AdamW",
        "optimizer.params.lr": 3e-4,
        "optimizer.params.betas": [0.9, 0.999],
        "optimizer.params.eps": 1e-8,
        "optimizer.params.weight_decay": 0.0,
        "scheduler.type": "linear",
        "scheduler.params.warmup_max_lr": 3e-4,
        "scheduler.params.warmup_num_steps": 5,
        "scheduler.params.total_num_steps": 50,
        "zero_optimization.stage": 3,
        "zero_optimization.reduce_bucket_size": 1024,
        "zero_optimization.allgather_bucket_size": 500_000_000,
        "zero_optimization.sub_group_size": 100_000_000,
        "zero_optimization.stage3_prefetch_bucket_size": 921,
        "zero_optimization.stage3_param_persistence_threshold": 30_000,
        "zero_optimization.stage3_model_persistence_threshold": 30_000,
        "zero_optimization.stage3_max_live_parameters": 32_768,
        "zero_optimization.stage3_max_reuse_distance": 16_384,
        "zero_optimization.stage3_gather_16bit_weights_on_model_save": False,
        "managed_gradient_accumulation": False,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "timers.throughput.enabled": False,
    }
    assert resolved.ds.origins["optimizer.params.lr"] == "--learning_rate"
    assert {path for path, value in leaves(EVERYTHING_AUTO) if value == "auto"} - set(
        DEEPSPEEDS_OWN_AUTO
    ) <= set(resolved.ds.origins)


@pytest.mark.parametrize(
    ("config", "width"),
    [
        (transformers.GPT2Config(n_embd=48, n_head=4), 48),
        (transformers.T5Config(d_model=96), 96),
        (transformers.ConvNextConfig(hidden_sizes=[8, 16, 64, 32]), 64),
        (transformers.Gemma3Config(text_config={"hidden_size": 4096}), 4096),
        (
            transformers.EncoderDecoderConfig.from_encoder_decoder_configs(
                transformers.BertConfig(hidden_size=24), transformers.BertConfig(hidden_size=120)
            ),
            120,
        ),
    ],
    ids=lambda value: getattr(value, "model_type", ""),
)
def test_the_width_is_the_largest_anywhere_in_the_config(config, width):
    assert ModelShape.from_config(config.to_dict()).hidden_size == width


def test_a_plain_module_gives_its_width_by_its_parameters():
    module = torch.nn.Sequential(
        torch.nn.Embedding(5000, 16), torch.nn.Linear(16, 64), torch.nn.Linear(64, 200)
    )
    assert ModelShape.from_config({"model_type": "odd"}) is None
    assert ModelShape.from_parameters(p.shape for p in module.parameters()).hidden_size == 64


@pytest.mark.parametrize(
    ("config", "options", "expected"),
    [
        (None, {}, (32, 16, 1)),
        (None, {"per_device_train_batch_size": 2}, (32, 2, 8)),
        (None, {"gradient_accumulation_steps": 4}, (32, 4, 4)),
        (None, {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 3}, (12, 2, 3)),
        (None, {"global_batch_size": 10, "per_device_train_batch_size": 2}, (10, 2, 3)),
        (None, {"global_batch_size": 512}, (512, 40, 7)),
        ({"train_micro_batch_size_per_gpu": 3}, {}, (6, 3, 1)),
        ({"train_micro_batch_size_per_gpu": 3}, {"global_batch_size": 12}, (12, 3, 2)),
        ({"train_batch_size": 24, "gradient_accumulation_steps": "2"}, {}, (24, 6, 2)),
    ],
)
def test_batch_arithmetic(config, options, expected):
    batch = plan(config, **options).batch
    assert (batch.global_size, batch.micro_size, batch.accumulation) == expected


def test_a_batch_that_does_not_divide_keeps_its_size_and_the_rewrite_is_listed():
    resolved = plan({"train_batch_size": 10, "train_micro_batch_size_per_gpu": 2})
    assert (resolved.batch.global_size, resolved.ds_config["train_batch_size"]) == (10, 12)
    assert resolved.ds.origins["train_batch_size"].startswith("rewritten from 10")
    assert plan(resolved.ds_config).batch == resolved.batch


def test_three_batch_numbers_that_contradict():
    with pytest.raises(
        UserError, match=r"2 x 2 x 2 rank\(s\) is 8, not 10\n  train_batch_size in ds_config is 10"
    ):
        plan({"train_batch_size": 10}, per_device_train_batch_size=2, gradient_accumulation_steps=2)


@pytest.mark.parametrize(("epochs", "steps"), [(1, 32), (2.5, 80), (0.01, 1)])
def test_epochs_end_with_a_short_step(epochs, steps):
    assert plan(num_train_epochs=epochs).total_steps == steps


def test_literals_are_adopted():
    config = {
        "gradient_clipping": 0.3,
        "fp16": {"enabled": True},
        "optimizer": {"type": "sgd", "params": {"lr": "1e-2", "momentum": 0.9, "betas": "auto"}},
        "scheduler": {
            "type": "WarmupDecayLR",
            "params": {"warmup_num_steps": 7, "total_num_steps": 70},
        },
    }
    resolved = plan(config)
    options = resolved.options
    assert (options.optim, options.optim_args, options.learning_rate) == (
        "sgd",
        {"momentum": 0.9},
        0.01,
    )
    assert (options.max_grad_norm, resolved.precision) == (0.3, "fp16")
    assert (resolved.warmup_steps, resolved.total_steps) == (7, 70)
    # DeepSpeed's own default would put the peak at 0.001.
    assert resolved.ds_config["scheduler"]["params"]["warmup_max_lr"] == 0.01


def test_all_conflicts_come_in_one_message():
    config = {
        "gradient_accumulation_steps": 4,
        "bf16": {"enabled": False},
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "scheduler": {"type": "WarmupLR"},
    }
    with pytest.raises(UserError) as refusal:
        plan(
            config,
            learning_rate=5e-5,
            gradient_accumulation_steps=2,
            lr_scheduler_type="cosine",
            bf16=True,
        )
    assert str(refusal.value).splitlines() == [
        "ds_config and the run options disagree",
        "  bf16.enabled is false, but --precision is bf16",
        "  gradient_accumulation_steps is 4, but --gradient_accumulation_steps is 2",
        "  optimizer.params.lr is 0.0001, but --learning_rate is 5e-05",
        '  scheduler.type is "WarmupLR", but --lr_scheduler_type is cosine',
        'Set those keys to "auto", or leave the options out.',
    ]


def test_a_number_as_a_string_is_no_conflict():
    assert (
        plan({"gradient_accumulation_steps": "2"}, gradient_accumulation_steps=2).batch.accumulation
        == 2
    )


def test_a_literal_length_must_agree_with_the_epochs():
    config = {"scheduler": {"type": "WarmupDecayLR", "params": {"total_num_steps": 70}}}
    with pytest.raises(UserError, match="is 70, but --num_train_epochs comes to 64 steps"):
        plan(config, num_train_epochs=2)


@pytest.mark.parametrize(
    ("written", "options", "meant"),
    [
        ({"type": "Adam"}, {}, "adamw"),
        ({"type": "Adam", "params": {"adam_w_mode": False}}, {}, "adam"),
        ({"type": "Adam"}, {"optim": "adam"}, "adam"),
        ({"type": "NAdam"}, {}, "nadam"),
    ],
)
def test_adam_means_what_it_means_to_deepspeed(written, options, meant):
    assert plan({"optimizer": written}, **options).options.optim == meant


@pytest.mark.parametrize(
    ("machine", "config", "precision"),
    [
        (CPU, shipped("zero2"), "fp32"),
        (replace(CPU, native_bf16=True), shipped("zero2"), "bf16"),
        (GPU, shipped("zero2"), "bf16"),
        (replace(GPU, native_bf16=False), shipped("zero2"), "fp16"),
        (GPU, {"bf16": {"enabled": False}}, "fp32"),
        (GPU, {"bf16": {"enabled": False}, "fp16": {"enabled": "auto"}}, "fp16"),
        (CPU, {"torch_autocast": {"enabled": True}}, "bf16"),
    ],
)
def test_precision(machine, config, precision):
    assert plan(config, machine).precision == precision


def test_without_deepspeed_the_config_still_holds_and_one_notice_says_what_is_lost():
    resolved = plan(shipped("zero3") | {"train_batch_size": 6}, replace(CPU, has_deepspeed=False))
    assert (resolved.backend, resolved.batch.global_size) == ("ddp", 6)
    (notice,) = resolved.notices
    assert "without ZeRO's sharding or offload" in notice
    with pytest.raises(UserError, match="pip install deepspeed"):
        plan("zero3", replace(CPU, has_deepspeed=False), backend="deepspeed")


@pytest.mark.parametrize("optim", ["adafactor", "lamb", "muon", "lbfgs"])
def test_flat_shards_are_refused_where_they_change_the_mathematics(optim):
    with pytest.raises(UserError, match="ZeRO stage 2 would change its mathematics\nUse stage 0"):
        plan("zero2", optim=optim)
    assert plan("zero0", optim=optim).backend == "ddp"


@pytest.mark.deepspeed
@pytest.mark.parametrize("name", shipped_configs())
def test_deepspeed_accepts_the_shipped_configs(pools, name):
    assert pools[2].call(parse_with_deepspeed, plan(name, GPU).ds_config) == [32, 32]


def test_transformers_fills_the_same_values():
    pytest.importorskip("accelerate")
    pytest.importorskip("deepspeed")
    from types import SimpleNamespace

    from transformers.integrations import deepspeed as theirs

    config = json.loads(shipped_configs()["zero3"].read_text())
    config["optimizer"]["type"], config["scheduler"]["type"] = "AdamW", "WarmupDecayLR"
    config["scheduler"]["params"]["warmup_min_lr"] = "auto"
    options = {
        **{
            "per_device_train_batch_size": 3,
            "gradient_accumulation_steps": 5,
            "max_grad_norm": 0.7,
        },
        **{"learning_rate": 1e-4, "weight_decay": 0.1, "adam_beta1": 0.8, "adam_beta2": 0.9},
        **{"adam_epsilon": 1e-6, "bf16": True, "fp16": False},
    }
    unused = dict.fromkeys(("fp16_full_eval", "bf16_full_eval", "save_on_each_node"), False)
    arguments = SimpleNamespace(**options, **unused, world_size=2, get_warmup_steps=lambda _: 0)
    dummy = theirs.HfTrainerDeepSpeedConfig(copy.deepcopy(config))
    theirs.unset_hf_deepspeed_config()
    dummy.trainer_config_process(arguments)
    dummy.trainer_config_finalize(
        arguments, SimpleNamespace(config=SimpleNamespace(hidden_size=32)), 40
    )
    filled = {path: value for path, value in leaves(dummy.config) if value != "auto"}
    # On one rank, or without memory to spare, no further weights are left gathered.
    ours = plan(config, **options, max_steps=40, memory_limit="1MiB").ds_config
    assert filled.items() <= dict(leaves(ours)).items()


def maybe(values):
    return st.just("auto") | values


CONFIGS = st.fixed_dictionaries(
    {
        "zero_optimization": st.fixed_dictionaries(
            {"stage": st.integers(0, 3)},
            optional={
                "reduce_bucket_size": maybe(st.sampled_from([1000, 5e8])),
                "stage3_prefetch_bucket_size": maybe(st.integers(0, 10**6)),
                "contiguous_gradients": maybe(st.booleans()),
                "overlap_comm": maybe(st.booleans()),
            },
        )
    },
    optional={
        "train_batch_size": maybe(st.integers(1, 64)),
        "train_micro_batch_size_per_gpu": maybe(st.integers(1, 8)),
        "gradient_accumulation_steps": maybe(st.integers(1, 4)),
        "gradient_clipping": maybe(st.sampled_from([0, 0.5])),
        "bf16": st.fixed_dictionaries({"enabled": maybe(st.booleans())}),
        "fp16": st.fixed_dictionaries({"enabled": maybe(st.just(False))}),
        "optimizer": st.fixed_dictionaries(
            {
                "type": maybe(st.sampled_from(["Adam", "adamw", "Lion", "SGD"])),
                "params": st.fixed_dictionaries(
                    {"betas": st.just("auto")},
                    optional={"lr": maybe(st.just(1e-3)), "weight_decay": maybe(st.just(0.1))},
                ),
            }
        ),
        "scheduler": st.fixed_dictionaries(
            {
                "type": maybe(
                    st.sampled_from(["WarmupLR", "WarmupDecayLR", "WarmupCosineLR", "OneCycle"])
                ),
                "params": st.fixed_dictionaries(
                    {},
                    optional={
                        "warmup_num_steps": maybe(st.integers(1, 9)),
                        "warmup_max_lr": st.just("auto"),
                    },
                ),
            }
        ),
    },
)
OPTIONS = st.fixed_dictionaries(
    {},
    optional={
        "global_batch_size": st.integers(1, 64),
        "gradient_accumulation_steps": st.integers(1, 4),
        "learning_rate": st.just(1e-3),
        "warmup_ratio": st.just(0.1),
        "num_train_epochs": st.just(2),
    },
)


@settings(max_examples=400)
@given(CONFIGS, OPTIONS, st.integers(1, 5), st.sampled_from([CPU, GPU]))
def test_resolving_is_pure_complete_faithful_and_idempotent(config, options, world_size, machine):
    machine, before = replace(machine, world_size=world_size), copy.deepcopy(config)
    try:
        first = plan(config, machine, **options)
    except UserError:
        assert config == before
        return
    assert config == before
    assert not stray_autos(first.ds_config)
    resolved = dict(leaves(first.ds_config))
    for path, written in leaves(config):
        if written not in ("auto", resolved.get(path)):
            assert first.ds.origins[path].startswith("rewritten from"), path
    if isinstance(config.get("train_batch_size"), int):
        assert first.batch.global_size == config["train_batch_size"]
    second = plan(first.ds_config, machine, **options)
    assert (second.ds_config, second.batch, second.precision) == (
        first.ds_config,
        first.batch,
        first.precision,
    )


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5) | st.just("auto"),
    lambda inner: (
        st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["enabled", "x"]), inner)
    ),
    max_leaves=4,
)
PATHS = sorted(
    {path for tree in (EVERYTHING_AUTO, SCHEMA) for path, _ in leaves(tree)}
    | {*SCHEMA, "amp", "bfloat16", "eigenvalue", "zero_optimization.cpu_offload"}
)


@settings(max_examples=1000)
@given(st.dictionaries(st.sampled_from(PATHS), JSON, min_size=1, max_size=2))
def test_a_mutated_config_resolves_or_is_refused(mutations):
    config = copy.deepcopy(EVERYTHING_AUTO)
    for path, value in mutations.items():
        *sections, key = path.split(".")
        node = config
        for section in sections:
            node[section] = node[section] if isinstance(node.get(section), dict) else {}
            node = node[section]
        node[key] = value
    try:
        assert not stray_autos(plan(config).ds_config)
    except UserError as refusal:
        assert "ds_config" in str(refusal) or "--" in str(refusal)


def test_every_truncation_is_refused():
    text = json.dumps(EVERYTHING_AUTO, indent=1)
    for end in range(1, len(text)):
        with pytest.raises(UserError):
            plan(text[:end])
