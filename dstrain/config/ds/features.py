"""These DeepSpeed features are refused, or dropped because they have no effect in dstrain."""

from collections.abc import Callable
from typing import Any

from dstrain.config.ds.ds_config import AUTO, ZERO, DSConfig, spell
from dstrain.config.ds.legacy import is_on
from dstrain.config.values import parse_scalar


def _above_one(value: Any) -> bool:
    return parse_scalar(value) not in (AUTO, 0, 1)


def _is_off(value: Any) -> bool:
    return value is False


LOWEST_STAGE_TO_OFFLOAD = {"optimizer": 1, "param": 3}
_ROUTING = (
    *("top_k", "route_norm", "route_scale", "score_func", "score_apply", "routed_scaling_factor"),
    *("num_expert_groups", "num_limited_groups", "load_balance_coeff", "expert_activation"),
)
_NEEDS_FP32 = "dstrain keeps master weights and optimizer state in fp32"
_CANNOT_SAVE = "dstrain's checkpoints cannot reach the optimizer state that it holds"
_NEEDS_NORM = "dstrain needs it to log the gradient norm and to skip a non-finite update"
_REFUSED: dict[str, tuple[Callable[[Any], bool], str]] = {
    "pipeline.stages": (_above_one, "dstrain has no pipeline parallelism"),
    "expert_parallel.expert_tensor_parallel_size": (_above_one, "AutoEP cannot split an expert"),
    "use_data_before_expert_parallelism": (is_on, "an expert group's ranks must be neighbours"),
    **{
        f"expert_parallel.{key}": (
            lambda value: value != AUTO,
            "the model's own config says how tokens are routed",
        )
        for key in _ROUTING
    },
    "hybrid_engine.enabled": (is_on, "the hybrid engine replaces the model's layers"),
    "data_efficiency.enabled": (is_on, "it changes which examples and tokens a step holds"),
    "quantization": (is_on, "quantised training would not give the same updates"),
    "weight_quantization": (bool, "quantised weights cannot be trained"),
    "compile.deepcompile": (is_on, "DeepCompile needs a fixed number of micro-batches"),
    "gradient_allreduce_op": ("sum".__eq__, "the gradient would grow with the number of ranks"),
    "bf16.bf16_master_weights_and_grads": (is_on, _NEEDS_FP32),
    "bf16.bf16_optimizer_states": (is_on, _NEEDS_FP32),
    "fp16.fp16_master_weights_and_grads": (is_on, _NEEDS_FP32),
    "optimizer.params.fp32_optimizer_states": (_is_off, _NEEDS_FP32),
    "optimizer.params.bias_correction": (_is_off, "only some of Adam's kernels can leave it out"),
    "bf16.check_grad_overflow": (_is_off, _NEEDS_NORM),
    f"{ZERO}.compute_grad_norm": (_is_off, _NEEDS_NORM),
    f"{ZERO}.zenflow": (lambda _: True, "ZenFlow delays updates, which changes what is learnt"),
    f"{ZERO}.reflow": (lambda _: True, _CANNOT_SAVE),
    f"{ZERO}.offload_optimizer.super_offload": (is_on, _CANNOT_SAVE),
    f"{ZERO}.offload_optimizer.ratio": (lambda ratio: ratio not in (AUTO, 1), _CANNOT_SAVE),
}
_NO_EFFECT = {
    **dict.fromkeys(
        ("tensorboard", "wandb", "comet", "csv_monitor"),
        "DeepSpeed would log one rank's share of the loss; see metrics.jsonl or use --report_to",
    ),
    **dict.fromkeys(("checkpoint", "datastates"), "dstrain writes checkpoints of its own"),
    **dict.fromkeys(("hybrid_engine", "data_efficiency", "quantization"), "it is off"),
    "weight_quantization": "it is off",
    "data_parallel_size": "it follows from the number of ranks",
    "autotuning": "dstrain does not run DeepSpeed's autotuner",
    "dataloader_drop_last": "dstrain never drops an example",
    "activation_checkpointing": (
        "it does not reach Hugging Face models; use --gradient_checkpointing"
    ),
}


def screen_features(ds: DSConfig) -> list[str]:
    """Drop the features that would have no effect, and return a problem for each refused one."""
    problems = []
    for path, (applies, reason) in _REFUSED.items():
        if (value := ds.get(path)) is not None and applies(value):
            problems.append(f"{path} is {spell(value)}, but {reason}; remove it")
    if ds.offload_device("optimizer") == "nvme" and ds.stage in (1, 2):
        key = f"{ZERO}.offload_optimizer.device"
        problems.append(f'{key} "nvme" needs stage 3; set that, or use "cpu"')
    for path, reason in _NO_EFFECT.items():
        ds.drop(path, reason)
    for what, lowest_stage in LOWEST_STAGE_TO_OFFLOAD.items():
        is_too_low = ds.stage < lowest_stage and not ds.leaves_stage_open
        if ds.offload_device(what) and is_too_low:
            ds.drop(f"{ZERO}.offload_{what}", f"it does nothing at stage {ds.stage}")
    return problems
