"""The keys of transformers' TrainingArguments, which TRL and LLaMA-Factory both take."""

from typing import Any

from pydantic import Json

from dstrain.config.dialects.sharding import fsdp_options
from dstrain.config.dialects.table import Table, no_effect, refused, renamed, ruled, same
from dstrain.config.dialects.translation import Translation
from dstrain.config.values import parse_scalar
from dstrain.core import limits
from dstrain.core.files import read_config_text

KERNELS, LOADING, LOGGING = "Kernels and memory", "Loading", "Logging and saving"
ORDER, PROCESSES = "Data order, which differs anyway", "Processes and devices"
TRACKERS = ("wandb", "tensorboard", "mlflow", "trackio")
_ALL_CHECKPOINTS = 10_000

KEYS: Table = {
    **same("output_dir run_name seed resume_from_checkpoint num_train_epochs max_steps"),
    **same("per_device_train_batch_size per_device_eval_batch_size gradient_accumulation_steps"),
    **same("optim optim_args learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon"),
    **same("max_grad_norm lr_scheduler_type lr_scheduler_kwargs warmup_steps warmup_ratio"),
    **same("gradient_checkpointing tf32 torch_empty_cache_steps logging_steps eval_on_start"),
    **same("eval_steps save_steps save_total_limit"),
    **same("metric_for_best_model greater_is_better load_best_model_at_end"),
    **same("push_to_hub hub_model_id hub_private_repo label_smoothing_factor neftune_noise_alpha"),
    **renamed(activation_checkpointing="gradient_checkpointing", project="trackio_project"),
    **renamed(full_determinism="deterministic"),
    **ruled("bf16 fp16", "`--precision`"),
    **ruled("ddp_timeout", "`--ddp_timeout`"),
    **ruled("deepspeed", "`--ds_config`"),
    **ruled("fsdp fsdp_config", "`--ds_config`, with the ZeRO stage that shards the same"),
    **ruled("eval_strategy evaluation_strategy", "`--eval_strategy`"),
    **ruled("save_strategy", "`--save_strategy`"),
    **ruled("report_to", "`--report_to`, without the trackers that dstrain lacks"),
    **ruled("train_sampling_strategy", "`--shuffle false`, if it is sequential"),
    **no_effect(
        KERNELS,
        "torch_compile torch_compile_* use_liger* liger_kernel_config use_cache *_full_eval",
    ),
    **no_effect(KERNELS, "*_checkpointing_kwargs auto_find_batch_size half_precision_backend"),
    **no_effect(KERNELS, "eval_accumulation_steps eval_do_concat_batches eval_use_gather_object"),
    **no_effect(LOADING, "dataloader_num_workers dataloader_* remove_unused_columns label_names"),
    **no_effect(ORDER, "data_seed group_by_length length_column_name ignore_data_skip"),
    **no_effect(PROCESSES, "ddp_find_unused_parameters ddp_* local_rank use_cpu no_cuda"),
    **no_effect(PROCESSES, "accelerator_config fsdp_*"),
    **no_effect(LOGGING, "do_train do_eval do_predict eval_delay prediction_loss_only debug"),
    **no_effect(LOGGING, "logging_* log_* disable_tqdm include_* batch_eval_metrics trackio_*"),
    **no_effect(LOGGING, "save_* overwrite_output_dir hub_* skip_memory_metrics"),
    **no_effect(LOGGING, "enable_jit_checkpoint restore_callback_states_from_checkpoint"),
    **refused("dstrain trains on every example of an epoch", "dataloader_drop_last"),
    **refused("a step's loss is always a mean over all ranks", average_tokens_across_devices=True),
    **refused("dstrain has no optimizer that takes it", "optim_target_modules"),
    **refused("give `--tensor_parallel_size` or `--sequence_parallel_size`", "parallelism_config"),
}
DEFAULTS = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 3,
    "gradient_checkpointing": "auto",  # It is on in both; here only if the memory is needed.
}


def precision(file: Translation) -> None:
    if file.is_on("fp16") or file.is_on("bf16"):
        file.set(precision="fp16" if file.is_on("fp16") else "bf16")
    elif file.get("bf16") is not None:
        file.set(precision="fp32")


def sharding(file: Translation) -> None:
    if seconds := file.typed("ddp_timeout", float, 0.0):
        file.set(ddp_timeout=min(seconds, limits.SECONDS))
    if isinstance(config := file.get("deepspeed"), str) and not config.lstrip().startswith("{"):
        config = str(file.find(config))
    file.set(ds_config=config)
    switches, settings = file.get("fsdp"), file.get("fsdp_config") or {}
    if parse_scalar(switches) in (False, "", []) or not (switches or settings):
        return
    if config:
        file.refuse("fsdp", "deepspeed is given too; keep one")
    if isinstance(settings, str):
        text = settings if settings.startswith("{") else read_config_text(file.find(settings))
        settings = file.checked("fsdp_config", text, Json, {})
    empty: dict[str, Any] = {}
    file.set(**fsdp_options(switches, file.checked("fsdp_config", settings, dict[str, Any], empty)))


def strategies(file: Translation) -> None:
    """Say when to evaluate and to save. Where the file is silent, dstrain's own habits hold."""
    when = str(file.get("eval_strategy") or file.get("evaluation_strategy") or "no").lower()
    if when == "steps":
        file.set(eval_steps=file.get("eval_steps") or file.get("logging_steps") or 500)
    else:
        file.drop("eval_steps")
        file.set(eval_strategy=None if when in ("no", "false") else when)
    when = str(file.get("save_strategy", "steps")).lower()
    if when == "best":
        file.set(metric_for_best_model=file.get("metric_for_best_model", "loss"))
    elif when != "steps":
        file.drop("save_steps")
        file.set(save_strategy="no" if when == "false" else when)
    if file.options.keys() & {"save_steps", "save_strategy"}:
        file.options.setdefault("save_total_limit", _ALL_CHECKPOINTS)


def trackers(file: Translation) -> None:
    names = [name.lower() for name in file.words("report_to")]
    file.set(report_to=[name for name in names if name in TRACKERS] or None)
    for name in set(names) - {*TRACKERS, "none"}:
        file.ignore(f"report_to {name}")


def optimizer(file: Translation) -> None:
    if file.options.get("optim") in ("adamw_torch_4bit", "ao_adamw_4bit", "ao_adamw_8bit"):
        file.notes.append(f"{file.options['optim']}: its moments are kept in bitsandbytes' 8 bits")
        file.set(optim="adamw_8bit")


def order(file: Translation) -> None:
    if file.get("train_sampling_strategy") == "sequential":
        file.set(shuffle=False)
    elif file.get("train_sampling_strategy") not in (None, "random"):
        file.ignore("train_sampling_strategy")


def packed_batch(file: Translation) -> None:
    """There a packed row counts as one example, so the batch is a number of tokens."""
    names = ("max_length", "per_device_train_batch_size", "gradient_accumulation_steps")
    length, rows, steps = (file.checked(one, file.options.get(one), int, 1) for one in names)
    del file.options[names[1]], file.options[names[2]]
    file.set(tokens_per_step=length * rows * steps, tokens_per_rank=True)


def from_adapter(file: Translation, adapter: Any) -> None:
    """Go on training an adapter, which brings its own base model and its own settings."""
    file.set(model_name_or_path=adapter)
    file.drop("model_revision", *(name for name in list(file.options) if name.startswith("lora_")))


RULES = (precision, sharding, strategies, trackers, optimizer, order)
