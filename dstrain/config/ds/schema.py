"""The schema lists every key of a DeepSpeed config, with its type.

DeepSpeed cannot do the check: it ignores unknown keys in most sections, and may not be installed.
A test compares this table with DeepSpeed's own pydantic models.
"""

import functools
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from dstrain.config import values as v
from dstrain.config.ds.ds_config import AUTO, ZERO, DSConfig, leaves, spell
from dstrain.config.spellings import reason_of
from dstrain.core.errors import nearest

Integer = Annotated[int, BeforeValidator(v.parse_scalar)]
Device = Annotated[Literal["none", "cpu", "nvme"], v.FoldCase]
ShortDtype = Annotated[Literal["fp32", "bf16", "fp16"], v.FoldCase]
Dtype = Annotated[
    Literal["fp32", "float32", "float", "bf16", "bfloat16", "fp16", "float16", "half"],
    BeforeValidator(lambda value: str(value).lower().removeprefix("torch.")),
]
# A section whose keys depend on its "type", or that matters only as on or off.
Section = dict[str, Any]
_adapter = functools.cache(TypeAdapter)


def _each(kind: Any, keys: str) -> dict[str, Any]:
    return dict.fromkeys(keys.split(), kind)


_OFFLOAD = {"device": Device, "nvme_path": str, "buffer_count": v.Natural, "pin_memory": bool}
SCHEMA: dict[str, Any] = {
    **_each(v.Count, "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps"),
    **_each(v.Count, "steps_per_print sequence_parallel_size data_parallel_size vocabulary_size"),
    **_each(bool, "managed_gradient_accumulation prescale_gradients disable_allgather dump_state"),
    **_each(bool, "zero_allow_untested_optimizer zero_force_ds_cpu_optimizer deterministic_mode"),
    **_each(bool, "wall_clock_breakdown memory_breakdown disable_python_gc dataloader_drop_last"),
    **_each(ShortDtype, "communication_data_type seq_parallel_communication_data_type"),
    **_each(Section, "datastates data_efficiency quantization weight_quantization"),
    # These sections are refused or dropped, so their key names are enough to catch a typo.
    **_each(_each(Any, "enabled output_path job_name"), "tensorboard csv_monitor"),
    "wandb": _each(Any, "enabled group team project"),
    "comet": _each(Any, "enabled samples_log_interval project workspace api_key online mode")
    | _each(Any, "experiment_name experiment_key"),
    "checkpoint": _each(Any, "tag_validation load_universal use_node_local_storage writer")
    | _each(Any, "parallel_write checkpoint_serialization"),
    "autotuning": {
        **_each(Any, "enabled fast overwrite metric metric_path arg_mappings results_dir exps_dir"),
        **_each(Any, "start_step end_step start_profile_step end_profile_step mp_size model_info"),
        **_each(Any, "model_info_path tuner_type tuner_early_stopping tuner_num_trials"),
        **_each(Any, "max_train_batch_size min_train_batch_size num_tuning_micro_batch_sizes"),
        **_each(Any, "max_train_micro_batch_size_per_gpu min_train_micro_batch_size_per_gpu"),
    },
    "hybrid_engine": {
        **_each(Any, "enabled max_out_tokens inference_tp_size release_inference_cache"),
        **_each(Any, "pin_parameters tp_gather_partition_size"),
        **_each(Any, "enable_graph_capture enable_cuda_graph"),
    },
    "tensor_parallel": {
        **_each(Any, "autotp_size tp tensor_parallel dtype tp_overlap_comm partition_config"),
        **_each(Any, "vocab_parallel_lm_head vocab_parallel_ce_backend vocab_parallel_embedding"),
        **_each(Any, "preset_model keep_module_on_host replace_with_kernel_inject"),
        "injection_policy_tuple": Any,
    },
    "expert_parallel": {
        "enabled": bool,
        **_each(Any, "autoep_size expert_tensor_parallel_size validate_folding_routing top_k"),
        **_each(Any, "async_split_plan preset_model moe_layer_pattern expert_pattern top_k_attr"),
        **_each(Any, "router_pattern use_grouped_mm disable_triton_grouped_mm route_norm"),
        **_each(Any, "route_scale score_apply combine_impl row_weighting_impl gate_up_impl"),
        **_each(Any, "overlap_weight_grad deferred_dw_flush_period deferred_dw_rows_per_expert"),
        **_each(Any, "comm_backend comm_num_sm comm_qp_margin comm_max_tokens_per_rank"),
        **_each(Any, "skip_recompute_combine num_expert_groups num_limited_groups score_func"),
        **_each(Any, "load_balance_coeff routed_scaling_factor expert_w1 expert_w2 expert_w3"),
        **_each(Any, "num_experts_attr has_shared_experts shared_experts_pattern"),
        **_each(Any, "shared_experts_gate_pattern expert_activation"),
    },
    "use_data_before_expert_parallelism": bool,
    "gradient_clipping": v.Amount,
    "gradient_predivide_factor": v.Positive,
    "gradient_allreduce_op": Annotated[Literal["mean", "sum"], v.FoldCase],
    "log_level": str,
    "dstrain": {"global_batch_size": v.Count},
    "optimizer": {"type": str, "params": Section},
    "scheduler": {"type": str, "params": Section},
    "bf16": _each(bool, "enabled immediate_grad_update check_grad_overflow")
    | _each(bool, "bf16_master_weights_and_grads bf16_optimizer_states"),
    "fp16": {
        **_each(bool, "enabled auto_cast consecutive_hysteresis fp16_master_weights_and_grads"),
        **_each(v.Count, "loss_scale_window hysteresis min_loss_scale"),
        "loss_scale": v.Amount,
        "initial_scale_power": Annotated[v.Natural, Field(le=64)],
    },
    "torch_autocast": {"enabled": bool, "dtype": Dtype, "lower_precision_safe_modules": list[str]},
    "data_types": _each(Dtype, "grad_accum_dtype param_dtype buffer_dtype")
    | {"keep_in_fp32_modules": list[str]},
    ZERO: {
        "stage": Annotated[v.Natural, Field(le=3)],
        "reduce_bucket_size": v.Count,
        **_each(v.Natural, "allgather_bucket_size sub_group_size zero_hpz_partition_size"),
        **_each(v.Natural, "stage3_prefetch_bucket_size stage3_param_persistence_threshold"),
        **_each(v.Natural, "stage3_model_persistence_threshold stage3_max_live_parameters"),
        **_each(v.Natural, "stage3_max_reuse_distance stage3_module_granularity_threshold"),
        **_each(bool, "stage3_gather_16bit_weights_on_model_save stage3_allgather_sequential"),
        **_each(bool, "stage3_use_all_reduce_for_fetch_params use_multi_rank_bucket_allreduce"),
        **_each(bool, "contiguous_gradients reduce_scatter allgather_partitions overlap_comm"),
        **_each(bool, "compute_grad_norm retain_gpu_grad_partition_until_step"),
        **_each(bool, "ignore_unused_parameters round_robin_gradients parameter_alignment"),
        **_each(bool, "zero_quantized_weights zero_quantized_nontrainable_weights"),
        **_each(bool, "zero_quantized_gradients memory_efficient_linear override_module_apply"),
        **_each(bool, "pipeline_loading_checkpoint log_trace_cache_warnings enable_sanity_checks"),
        "save_muon_momentum_buffer_in_memory": bool,
        **_each(Section, "zenflow reflow"),
        "offload_param": _OFFLOAD | _each(v.Natural, "buffer_size max_in_cpu"),
        "offload_optimizer": _OFFLOAD
        | _each(bool, "pipeline_read pipeline_write fast_init super_offload")
        | _each(v.Fraction, "ratio cpuadam_cores_perc"),
        "leaf_module": _each(list[str], "classes names name_suffixes"),
    },
    "aio": _each(v.Count, "block_size queue_depth intra_op_parallelism")
    | _each(bool, "single_submit overlap_events use_gds"),
    "activation_checkpointing": {
        **_each(bool, "partition_activations contiguous_memory_optimization cpu_checkpointing"),
        **_each(bool, "synchronize_checkpoint_boundary profile"),
        "number_checkpoints": v.Natural,
    },
    "pipeline": {
        **_each(v.Natural, "stages activation_checkpoint_interval"),
        **_each(bool, "seed_layers pipe_partitioned grad_partitioned use_reentrant"),
        "partition": str,
    },
    "compile": {
        **_each(bool, "deepcompile autoep_non_moe free_activation offload_activation debug_log"),
        **_each(bool, "offload_activation_pin_memory offload_opt_states offload_parameters"),
        **_each(bool, "double_buffer symmetric_memory sync_before_reduce sync_after_reduce"),
        **_each(bool, "sync_before_allgather sync_after_allgather keep_int_input_tensors"),
        "keep_all_input_tensors": bool,
        "free_activation_threshold": v.Natural,
        "passes": list[str],
    },
    "flops_profiler": {
        **_each(bool, "enabled detailed"),
        **_each(Integer, "profile_step module_depth top_modules"),
        "recompute_fwd_factor": v.Amount,
        "output_file": str,
    },
    "comms_logger": _each(bool, "enabled prof_all verbose debug") | {"prof_ops": list[str]},
    "timers": {"throughput": _each(bool, "enabled synchronized")},
}


def check_keys(ds: DSConfig) -> list[str]:
    """Coerce values in place, as "8" to 8, and return a problem for each bad key or value."""
    return list(_check(ds.tree, SCHEMA, prefix=""))


def _check(section: dict[str, Any], schema: dict[str, Any], prefix: str) -> Iterator[str]:
    for key, value in section.items():
        path = prefix + key
        if key not in schema:
            yield f"{path} is not a DeepSpeed key; {_advice(key, schema, prefix)}"
        elif isinstance(schema[key], dict) or schema[key] is Section:
            if not isinstance(value, dict):
                yield f"{path} is {spell(value)}, but should be a section in braces"
            elif schema[key] is not Section:
                yield from _check(value, schema[key], f"{path}.")
        elif value != AUTO:
            try:
                section[key] = _adapter(schema[key]).validate_python(value)
            except ValidationError as error:
                yield f"{path} is {spell(value)}, but {reason_of(error.errors()[0]['msg'])}"


def _advice(key: str, schema: dict[str, Any], prefix: str) -> str:
    elsewhere = [path for path, _ in leaves(SCHEMA) if path.rpartition(".")[2] == key]
    if len(elsewhere) == 1:
        return f"did you mean {elsewhere[0]}?"
    match = nearest(key, schema)
    return f"did you mean {prefix}{match}?" if match else "remove it"
