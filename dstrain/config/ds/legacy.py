"""Keys of older DeepSpeed releases are translated to the current ones, or dropped."""

from typing import Any

from dstrain.config.ds.ds_config import AUTO, ZERO, DSConfig, leaves, spell
from dstrain.config.values import parse_scalar

_STAGE3_KEYS = (
    *("prefetch_bucket_size", "param_persistence_threshold", "model_persistence_threshold"),
    *("max_live_parameters", "max_reuse_distance", "gather_16bit_weights_on_model_save"),
    *("module_granularity_threshold", "use_all_reduce_for_fetch_params", "allgather_sequential"),
)
_FP16_KEYS = (
    *("loss_scale", "loss_scale_window", "initial_scale_power"),
    *("hysteresis", "min_loss_scale", "auto_cast"),
)
_RENAMED = {
    "bfloat16": "bf16",
    "bf16.check_overflow": "bf16.check_grad_overflow",
    "aio.thread_count": "aio.intra_op_parallelism",
    "optimizer.params.max_grad_norm": "gradient_clipping",
    "optimizer.params.adamw_mode": "optimizer.params.adam_w_mode",
    f"{ZERO}.stage3_gather_fp16_weights_on_model_save": (
        f"{ZERO}.stage3_gather_16bit_weights_on_model_save"
    ),
    **{f"{ZERO}.{key}": f"{ZERO}.stage3_{key}" for key in _STAGE3_KEYS},
}
# Switches that became a value of another key.
_REPLACED: dict[str, tuple[str, Any]] = {
    f"{ZERO}.cpu_offload": (f"{ZERO}.offload_optimizer.device", "cpu"),
    f"{ZERO}.cpu_offload_param": (f"{ZERO}.offload_param.device", "cpu"),
    f"{ZERO}.cpu_offload_params": (f"{ZERO}.offload_param.device", "cpu"),
    "fp32_allreduce": ("communication_data_type", "fp32"),
}
_NO_EFFECT = {
    **dict.fromkeys(
        ("compile.disable", "compile.enabled", "compile.backend", "compile.kwargs"),
        "DeepSpeed no longer compiles from this key, so the model runs uncompiled",
    ),
    **dict.fromkeys(
        (f"{ZERO}.{key}" for key in ("elastic_checkpoint", "load_from_fp32_weights")),
        "dstrain's checkpoints always hold fp32 weights and resume on any world size",
    ),
    **dict.fromkeys((f"bf16.{key}" for key in _FP16_KEYS), "it belongs to fp16"),
    **dict.fromkeys(("fp16.opt_level", "fp16.fp16_opt_level"), "it belongs to Apex"),
    f"{ZERO}.cpu_offload_use_pin_memory": "offloaded memory is pinned by default",
    f"{ZERO}.mics_hierarchical_params_gather": "DeepSpeed has removed MiCS",
    "optimizer.legacy_fusion": "dstrain picks the optimizer's kernel",
}
_REMOVED = (
    *("nebula", "compression_training", "quantize_training", "sparse_gradients", "eigenvalue"),
    *("sparse_attention", "elasticity", "graph_harvesting", "curriculum_learning"),
    *("progressive_layer_drop", f"{ZERO}.mics_shard_size", f"{ZERO}.zeropp_loco_param"),
    f"{ZERO}.legacy_stage1",
)
_ON_BY_PRESENCE = ("sparse_attention", f"{ZERO}.zeropp_loco_param")


def translate(ds: DSConfig) -> list[str]:
    """Update the config's old keys in place, and return a problem for each that cannot be."""
    problems: list[str] = []

    def move(old: str, new: str, value: Any) -> None:
        ds.pop(old)
        if ds.literal(new) not in (None, value):
            problems.append(f"{old} is an old spelling of {new}, and they differ; remove {old}")
            return
        ds.set(new, value, f"translated from {old}")
        ds.note(f"{old} is read as {new}" + ("" if old in _RENAMED else f": {spell(value)}"))

    if isinstance(zero := ds.get(ZERO), bool):
        move(ZERO, f"{ZERO}.stage", int(zero))
    for old, new in _RENAMED.items():
        if (value := ds.get(old)) is not None:
            move(old, new, value)
    for section in ("bf16", "fp16"):
        if (value := ds.get(section)) in (True, False, AUTO):
            move(section, f"{section}.enabled", value)
    for old, (new, value) in _REPLACED.items():
        if is_on(ds.get(old)):
            move(old, new, value)
        ds.drop(old, "it is an old key, and switched off")
    if is_on(ds.get("amp")) and str(ds.get("amp.opt_level")).upper() != "O0":
        ds.pop("fp16.enabled")  # Apex needed it off
        move("amp", "fp16.enabled", True)
    floor = parse_scalar(ds.get("fp16.min_loss_scale"))
    if isinstance(floor, int | float) and 0 <= floor < 1:
        ds.rewrite("fp16.min_loss_scale", 1, "DeepSpeed now takes only whole numbers")
        ds.note(f"fp16.min_loss_scale {floor} is read as 1")
    for path, reason in _NO_EFFECT.items():
        ds.drop(path, reason)
    for path in _REMOVED:
        if is_on(ds.get(path)) or (path in _ON_BY_PRESENCE and ds.get(path)):
            ds.pop(path)
            problems.append(f"{path} is switched on, but DeepSpeed has removed it; delete it")
    for path in ("amp", *_REMOVED):
        ds.drop(path, "DeepSpeed has removed it, and it is switched off")
    return problems


def is_on(value: Any) -> bool:
    """Return whether a switch, a size, or any `enabled` inside a section turns something on."""
    if isinstance(value, dict):
        if "enabled" in value:
            return is_on(value["enabled"])
        return any(is_on(leaf) for path, leaf in leaves(value) if path.endswith(".enabled"))
    value = parse_scalar(value)
    if isinstance(value, int | float):
        return value > 0
    return value not in (None, AUTO)
