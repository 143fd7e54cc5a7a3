"""Axolotl's run files. Their data set entries are read in axolotl_data.py."""

from typing import Any

from dstrain.config.dialects import axolotl_data, trl
from dstrain.config.dialects import training_arguments as common
from dstrain.config.dialects.table import Dialect, Table, no_effect, refused, renamed, ruled, same
from dstrain.config.dialects.training_arguments import KERNELS, LOADING, LOGGING, ORDER, PROCESSES
from dstrain.config.dialects.translation import Translation
from dstrain.config.values import parse_scalar

_UNUSED = "Settings of a refused feature"
KEYS: Table = {
    **same("output_dir seed resume_from_checkpoint trust_remote_code max_steps hub_model_id"),
    **same("learning_rate weight_decay adam_beta1 adam_beta2 adam_epsilon max_grad_norm"),
    **same("optim_args lr_scheduler_kwargs warmup_steps warmup_ratio gradient_accumulation_steps"),
    **same("lora_r lora_alpha lora_dropout lora_target_modules lora_target_parameters"),
    **same("lora_modules_to_save load_in_4bit load_in_8bit neftune_noise_alpha streaming"),
    **same("logging_steps eval_steps save_steps save_total_limit eval_on_start dataset_num_proc"),
    **same("metric_for_best_model greater_is_better load_best_model_at_end"),
    **same("early_stopping_patience chat_template_kwargs torch_empty_cache_steps"),
    **same("wandb_project wandb_entity mlflow_tracking_uri mlflow_experiment_name"),
    **same("tensor_parallel_size expert_parallel_size"),
    **renamed(base_model="model_name_or_path", revision_of_model="model_revision"),
    **renamed(tokenizer_config="tokenizer_name_or_path", tokens="added_tokens"),
    **renamed(sequence_len="max_length", val_set_size="validation_split"),
    **renamed(micro_batch_size="per_device_train_batch_size", num_epochs="num_train_epochs"),
    **renamed(eval_batch_size="per_device_eval_batch_size", dataset_processes="dataset_num_proc"),
    **renamed(optimizer="optim", lr_scheduler="lr_scheduler_type", reinit_weights="from_scratch"),
    **renamed(peft_use_rslora="use_rslora", peft_use_dora="use_dora"),
    **renamed(context_parallel_size="sequence_parallel_size"),
    **renamed(sequence_parallel_degree="sequence_parallel_size"),
    **renamed(default_system_message="system_prompt", full_determinism="deterministic"),
    **renamed(wandb_name="run_name", mlflow_run_name="run_name", trackio_run_name="run_name"),
    **renamed(trackio_project_name="trackio_project"),
    **renamed("dpo kto simpo grpo", rl_beta="beta", dpo_beta="beta"),
    **renamed("orpo", orpo_alpha="beta"),
    **renamed("dpo", dpo_label_smoothing="label_smoothing", dpo_loss_type="loss_type"),
    **renamed("dpo", dpo_loss_weights="loss_weights"),
    **renamed("dpo kto orpo simpo", max_prompt_len="max_prompt_length"),
    **renamed("kto", kto_desirable_weight="desirable_weight"),
    **renamed("kto", kto_undesirable_weight="undesirable_weight"),
    **same("simpo_gamma cpo_alpha", "simpo"),
    **same("center_rewards_coefficient", "reward"),
    **ruled("datasets pretraining_dataset", "entries of `--dataset`"),
    **ruled("test_datasets", "entries of `--eval_dataset`"),
    **ruled("chat_template chat_template_jinja", "`--chat_template_path`, or the model's own"),
    **ruled("special_tokens", "`--special_tokens` and `--added_tokens`"),
    **ruled("train_on_inputs", "`--train_on all`"),
    **ruled("excess_length_strategy", "`--truncation_mode`"),
    **ruled("curriculum_sampling", "`--shuffle false`"),
    **ruled("sample_packing", "`--tokens_per_step`"),
    **ruled("batch_size", "`--gradient_accumulation_steps`"),
    **ruled("rl reward_model", "`--task`"),
    **ruled("trl", "the options of GRPO, as in a file of TRL"),
    **ruled("adapter lora_target_linear", "`--use_peft`, which adapts all linear layers"),
    **ruled("lora_model_dir", "`--model_name_or_path`"),
    **ruled("bnb_config_kwargs", "`--bnb_4bit_quant_type` and `--use_bnb_nested_quant`"),
    **ruled("processor_type freeze_mm_modules", "`--freeze_vision_tower` and `--freeze_projector`"),
    **ruled("cosine_min_lr_ratio", "`--lr_scheduler_type cosine_with_min_lr`"),
    **ruled("bf16 fp16 bfloat16 float16 float32 tf32", "`--precision` and `--tf32`"),
    **ruled("gradient_checkpointing", "`--gradient_checkpointing`"),
    **ruled("activation_offloading", "`--activation_offloading`"),
    **ruled("ddp_timeout", "`--ddp_timeout`"),
    **ruled("deepspeed", "`--ds_config`"),
    **ruled("fsdp fsdp_config", "`--ds_config`, with the ZeRO stage that shards the same"),
    **ruled("evals_per_epoch eval_strategy evaluation_strategy", "`--eval_steps`"),
    **ruled("saves_per_epoch save_strategy", "`--save_steps`"),
    **ruled("use_wandb use_tensorboard use_mlflow use_trackio", "`--report_to`"),
    **ruled("plugins", "nothing if they are kernels or trackers; any other is refused"),
    **no_effect(KERNELS, "attn_implementation *_attention flash_* flex_* sdpa_varlen liger_*"),
    **no_effect(KERNELS, "*_kernel *_kernels use_scattermoe use_sonicmoe *cross_entropy*"),
    **no_effect(KERNELS, "tiled_mlp* torch_compile torch_compile_* deepcompile"),
    **no_effect(KERNELS, "experts_implementation autotune_* dsv4_* context_parallel"),
    **no_effect(KERNELS, "gemma4_hybrid_attn_impl llama4_linearized_experts quantize_moe_experts"),
    **no_effect(KERNELS, "gradient_checkpointing_kwargs selective_checkpointing layer_offloading"),
    **no_effect(KERNELS, "pad_to_* batch_flattening eval_sample_packing sample_packing_* gc_*"),
    **no_effect(KERNELS, "multipack_* *_multipack_* auto_find_batch_size precompute_ref_log_probs"),
    **no_effect(KERNELS, "dpo_padding_free fp32_norm* lora_fp32_gradients vllm ple_cpu_offload"),
    **no_effect(KERNELS, "resize_token_embeddings_to_32x embeddings_skip_upcast nf4_backend"),
    **no_effect(KERNELS, "heads_k_stride ring_attn_func expert_parallel_* moe_* torch_dtype"),
    **no_effect(LOADING, "model_type tokenizer_type tokenizer_use_* tokenizer_legacy strict"),
    **no_effect(LOADING, "base_model_config base_model_ignore_patterns cls_model_config is_*"),
    **no_effect(LOADING, "low_cpu_mem_usage experimental_skip_move_to_device lora_on_cpu"),
    **no_effect(LOADING, "qlora_sharded_model_loading lora_fan_in_fan_out hf_use_auth_token"),
    **no_effect(LOADING, "dataset_prepared_path skip_prepare_dataset dataset_keep_in_memory"),
    **no_effect(LOADING, "dataloader_num_workers dataloader_* remove_unused_columns"),
    **no_effect(LOADING, "push_dataset_to_hub total_*_tokens"),
    **no_effect(LOADING, "eot_tokens fix_untrained_tokens mean_resizing_embeddings"),
    **no_effect(LOADING, "model_quantization_config* torchdistx_path"),
    **no_effect(ORDER, "shuffle_* group_by_length"),
    **no_effect(PROCESSES, "ddp ddp_find_unused_parameters ddp_* dp_*_size fsdp_* local_rank"),
    **no_effect(PROCESSES, "max_memory gpu_memory_limit accelerator_config use_ray ray_*"),
    **no_effect(PROCESSES, "resources_per_worker device device_map world_size"),
    **no_effect(LOGGING, "wandb_* trackio_* *comet* *swanlab* *otel* hf_mlflow_* gradio_* hub_*"),
    **no_effect(LOGGING, "save_* auto_resume_from_checkpoints dynamic_checkpoint loss_watchdog_*"),
    **no_effect(LOGGING, "eval_table_size eval_max_new_tokens *causal_lm_* *bench_* debug"),
    **no_effect(LOGGING, "*profiler_* include_* generate_samples *generation_* logging_nan_*"),
    **no_effect("Not read by Axolotl either", "eta_min adam_eps max_packed_sequence_len"),
    **no_effect(_UNUSED, "gptq_* relora_* eaft_* lisa_* loraplus_lr_embedding"),
    **refused("dstrain has only LoRA, rsLoRA and DoRA", "relora loraplus_lr_ratio lisa_n_layers"),
    **refused("dstrain has only LoRA, rsLoRA and DoRA", "peft peft_* lora_*_pattern mixlora_*"),
    **refused("dstrain trains on no GPTQ base, and not in FP8", "gptq fp8 fp8_*"),
    **refused(
        "dstrain has no quantisation-aware training", "qat llmcompressor use_onebitllms nvfp4_*"
    ),
    **refused("give `--freeze` with the patterns of what is not trained", "unfrozen_parameters"),
    **refused("all parameters have one learning rate", "embedding_lr embedding_lr_scale lr_groups"),
    **refused("dstrain has no such schedule", "lr_quadratic_warmup lr_div_factor jagged_*"),
    **refused("dstrain has no such schedule", "cosine_constant_lr_ratio"),
    **refused("dstrain has no optimizer that takes it", "adam_beta3 adam_epsilon2 dion_*"),
    **refused("dstrain has no optimizer that takes it", "optim_target_modules qgalore_*"),
    **refused("dstrain's loss has no such term", "use_dft use_eaft rpo_alpha dpo_norm_loss"),
    **refused("dstrain's loss has no such term", "dpo_use_weighting dpo_ld_alpha"),
    **refused("dstrain has no such task", "process_reward_model ebft diffusion* trainer_cls"),
    **refused("a reward model has one output", num_labels=1),
    **refused("filter the rows beforehand", "dataset_exact_deduplication min_sample_len"),
    **refused("dstrain trains on every example of an epoch", "dataloader_drop_last"),
    **refused("give `--image_max_pixels`, which keeps an image's shape", "image_size"),
    **refused("edit the model's config.json, or give `--rope_scaling`", "model_config use_pose"),
    **refused("edit the model's config.json, or give `--rope_scaling`", "overrides_of_model_*"),
    **refused("edit the model's config.json, or give `--rope_scaling`", "rope_scaling"),
    **refused("dstrain has no such change to attention", "s2_attention scaling_softmax*"),
    **refused("rename the tokens in the tokenizer's files", "added_tokens_overrides"),
}
DEFAULTS = {
    "micro_batch_size": 1,
    "gradient_accumulation_steps": 1,
    "sequence_len": 512,
    "lr_scheduler": "cosine",
    "warmup_ratio": 0.03,
    "save_total_limit": 4,
}
_TASKS = {"dpo": "dpo", "ipo": "dpo", "kto": "kto", "orpo": "orpo", "simpo": "simpo"}
_TOKENS: Table = ruled("bos_token eos_token pad_token unk_token additional_special_tokens", "")
_QUANTISATION: Table = {
    **same("bnb_4bit_quant_type"),
    **renamed(bnb_4bit_use_double_quant="use_bnb_nested_quant"),
    **no_effect(KERNELS, "bnb_4bit_quant_storage bnb_4bit_compute_dtype llm_int8_has_fp16_weight"),
}
_GRPO: Table = trl.KEYS | no_effect(KERNELS, "*async_* prefetch_* *_workers use_data_producer")
_HARMLESS_PLUGINS = {
    f"axolotl.integrations.{name}"
    for name in ("liger", "cut_cross_entropy", "kernels", "swanlab", "expert_parallel")
}
_LINEAR = ("q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj")


def _task(file: Translation) -> str:
    without_rl = "reward" if file.is_on("reward_model") else "causal_lm"
    return file.choice("rl", _TASKS | {"grpo": "grpo"}, without_rl)


def _model(file: Translation) -> None:
    tokens = file.section("special_tokens", file.get("special_tokens"), _TOKENS)
    more = tokens.pop("additional_special_tokens", [])
    added = [*file.words("tokens")]
    added += file.words("special_tokens", more)
    file.set(special_tokens=tokens or None, added_tokens=added or None)
    file.set(push_to_hub=True if file.get("hub_model_id") else None)
    file.set(hub_private_repo=True if file.get("hub_model_id") else None)
    for plugin in file.words("plugins"):
        if plugin.rpartition(".")[0] in _HARMLESS_PLUGINS:
            file.ignore("plugins")
        else:
            file.refuse("plugins", f"{plugin} is code for Axolotl, which dstrain cannot run")


def _adapter(file: Translation) -> None:
    has_adapter = file.choice("adapter", {"lora": True, "qlora": True}, False)
    file.set(use_peft=has_adapter or None)
    arguments = file.section("bnb_config_kwargs", file.get("bnb_config_kwargs"), _QUANTISATION)
    file.rename(arguments, _QUANTISATION)
    if file.is_on("lora_target_linear"):
        named = file.words("lora_target_modules")
        others = [name for name in named if name not in _LINEAR]
        file.options.pop("lora_target_modules", None)
        file.set(lora_target_modules=[*_LINEAR, *others] if others else None)
    elif not file.options.keys() & {"lora_target_modules", "lora_target_parameters"}:
        file.set(lora_target_modules="peft-default")
    if has_adapter and file.get("lora_model_dir"):
        common.from_adapter(file, file.get("lora_model_dir"))
    if file.get("processor_type"):
        is_frozen = has_adapter or file.is_on("freeze_mm_modules")
        file.set(freeze_vision_tower=is_frozen, freeze_projector=is_frozen)


def _batch(file: Translation) -> None:
    if size := file.typed("batch_size", int, 0):
        steps = max(1, size // max(1, file.typed("micro_batch_size", int, 1)))
        file.set(gradient_accumulation_steps=file.written.get("gradient_accumulation_steps", steps))
    is_packed = file.is_on("sample_packing") or file.get("pretraining_dataset")
    if is_packed and file.task == "causal_lm":
        common.packed_batch(file)


def _schedule(file: Translation) -> None:
    if "warmup_steps" in file.written:
        file.drop("warmup_ratio")
    if ratio := file.typed("cosine_min_lr_ratio", float, 0.0):
        file.set(lr_scheduler_type="cosine_with_min_lr", lr_scheduler_kwargs={"min_lr_rate": ratio})


def _hardware(file: Translation) -> None:
    def is_true(key: str) -> bool:
        return parse_scalar(file.get(key)) is True

    if is_true("bf16") or is_true("bfloat16") or file.get("bf16") == "full":
        file.set(precision="bf16")
    elif is_true("fp16") or is_true("float16"):
        file.set(precision="fp16")
    elif is_true("float32") or parse_scalar(file.get("bf16")) is False:
        file.set(precision="fp32")
    file.set(tf32=is_true("tf32") or None)
    for key in ("gradient_checkpointing", "activation_offloading"):  # Each has several modes.
        if parse_scalar(file.get(key)):
            file.set(**{key: True, "gradient_checkpointing": True})


def _intervals(file: Translation) -> None:
    epochs = file.typed("num_epochs", float, 1.0)
    for action in ("eval", "save"):
        when = str(file.get(f"{action}_strategy") or file.get(f"{action}uation_strategy")).lower()
        times = file.typed(f"{action}s_per_epoch", float, 0.0)
        if when in ("no", "false"):
            file.drop(f"{action}_steps")
            file.set(save_strategy="no" if action == "save" else None)
        elif f"{action}_steps" in file.options:
            continue
        elif times > 1 and times * epochs > 1:
            file.set(**{f"{action}_steps": 1 / (times * epochs)})
        elif times or when == "epoch":
            file.set(**{f"{action}_strategy": "epoch"})


def _trackers(file: Translation) -> None:
    named = {"wandb": "wandb_project", "mlflow": "mlflow_experiment_name"}
    named["trackio"] = "trackio_project_name"
    used = [
        one for one in common.TRACKERS if file.is_on(f"use_{one}") or file.get(named.get(one, ""))
    ]
    file.set(report_to=used or None)


def _post_training(file: Translation) -> None:
    if file.get("rl") == "ipo":
        file.set(loss_type="ipo")
    if file.task == "simpo":
        file.options.setdefault("cpo_alpha", 1.0)
    section: dict[str, Any] = file.section("trl", file.get("trl"), _GRPO)
    file.rename(section, _GRPO)
    if file.task == "grpo":
        trl.set_rewards(file, section)


_RULES = (
    *(_model, _adapter, axolotl_data.data, _batch, _schedule, _hardware, common.sharding),
    *(common.optimizer, _intervals, _trackers, _post_training),
)
AXOLOTL = Dialect("Axolotl", KEYS, DEFAULTS, _task, _RULES, ())
