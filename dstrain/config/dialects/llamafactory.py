"""LLaMA-Factory's run files. Their data sets are looked up in llamafactory_data.py."""

from dstrain.config.dialects import llamafactory_data
from dstrain.config.dialects import training_arguments as common
from dstrain.config.dialects.table import Dialect, Table, no_effect, refused, renamed, ruled, same
from dstrain.config.dialects.templates import use_named_template
from dstrain.config.dialects.training_arguments import KERNELS, LOADING, LOGGING, PROCESSES
from dstrain.config.dialects.translation import Translation

_UNUSED, _SERVING = "Settings of a refused feature", "Generating and exporting"
KEYS: Table = {
    **common.KEYS,
    **same("model_name_or_path model_revision trust_remote_code max_samples streaming"),
    **same("lora_alpha lora_dropout use_rslora use_dora"),
    **same("image_max_pixels freeze_vision_tower"),
    **renamed(lora_rank="lora_r", additional_target="lora_modules_to_save"),
    **renamed(cutoff_len="max_length", val_size="validation_split"),
    **renamed(default_system="system_prompt", train_from_scratch="from_scratch"),
    **renamed(moe_aux_loss_coef="router_aux_loss_coef"),
    **renamed(quantization_type="bnb_4bit_quant_type", double_quantization="use_bnb_nested_quant"),
    **renamed(freeze_multi_modal_projector="freeze_projector"),
    **renamed(early_stopping_steps="early_stopping_patience"),
    **renamed("dpo kto orpo simpo", pref_beta="beta"),
    **renamed("dpo", dpo_label_smoothing="label_smoothing"),
    **renamed("kto", kto_chosen_weight="desirable_weight"),
    **renamed("kto", kto_rejected_weight="undesirable_weight"),
    **same("simpo_gamma", "simpo"),
    **same("ref_model", "dpo kto"),
    **ruled("stage pref_loss", "`--task` and `--loss_type`"),
    **ruled("finetuning_type", "`--use_peft`"),
    **ruled("lora_target", "`--lora_target_modules`"),
    **ruled("adapter_name_or_path", "`--model_name_or_path`"),
    **ruled("quantization_bit quantization_method", "`--load_in_4bit` or `--load_in_8bit`"),
    **ruled("dataset eval_dataset dataset_dir media_dir", "entries, from dataset_info.json"),
    **ruled("tokenized_path", "`--dataset`, if that folder exists"),
    **ruled("mix_strategy interleave_probs", "`--dataset_weights`, for streams"),
    **ruled("template", "`--chat_template_path`, or the model's own"),
    **ruled("enable_thinking", "`--chat_template_kwargs`"),
    **ruled("add_tokens add_special_tokens", "`--added_tokens`"),
    **ruled("train_on_prompt mask_history", "`--train_on`"),
    **ruled("packing neat_packing", "`--tokens_per_step`"),
    **ruled("disable_shuffling", "`--shuffle false`"),
    **ruled("disable_gradient_checkpointing", "`--gradient_checkpointing false`"),
    **ruled("pure_bf16", "`--precision bf16`, which keeps fp32 master weights"),
    **ruled("use_muon", "`--optim muon`"),
    **no_effect(KERNELS, "flash_attn enable_liger_kernel use_unsloth* use_reentrant_gc upcast_*"),
    **no_effect(KERNELS, "use_v1_kernels use_kv_cache use_kt kt_* low_cpu_mem_usage"),
    **no_effect(LOADING, "preprocessing_* overwrite_cache cache_dir buffer_size *_hub_token"),
    **no_effect(LOADING, "use_fast_tokenizer resize_vocab init_special_tokens offload_folder"),
    **no_effect(LOADING, "data_shared_file_system ignore_pad_token_for_loss video_* audio_*"),
    **no_effect(LOADING, "quantization_device_map image_min_pixels"),
    **no_effect(PROCESSES, "ray_* resources_per_worker placement_strategy master_addr master_port"),
    **no_effect(LOGGING, "plot_loss compute_accuracy print_param_status *swanlab* *profile*"),
    **no_effect(LOGGING, "eval_on_each_dataset predict_with_generate eval_num_beams"),
    **no_effect(_SERVING, "infer_* vllm_* sglang_* export_* do_sample temperature top_p top_k"),
    **no_effect(_SERVING, "num_beams max_new_tokens *_penalty skip_special_tokens"),
    **no_effect(_UNUSED, "galore_* apollo_* badam_* pissa_* oft_* ppo_* reward_model* *_alpha"),
    **no_effect(_UNUSED, "freeze_trainable_* freeze_extra_modules loraplus_lr_embedding fp8_*"),
    **refused("dstrain has only LoRA, rsLoRA and DoRA", "loraplus_lr_ratio pissa_init"),
    **refused("merge the adapter first, and name the result", "create_new_adapter adapter_folder"),
    **refused("merge the adapter first, and name the result", "ref_model_adapters"),
    **refused("dstrain has no such optimizer", "use_galore use_apollo use_badam use_adam_mini"),
    **refused("dstrain's loss has no such term", "use_dft_loss use_asft_loss use_eaft_loss"),
    **refused("dstrain's loss has no such term", "pref_ftx pref_bco_weight ld_alpha"),
    **refused("dstrain has no such change to a model", "use_llama_pro mixture_of_depths"),
    **refused("dstrain has no such change to a model", "shift_attn fp8 split_special_tokens"),
    **refused("give `--rope_scaling` with its factor", "rope_scaling"),
    **refused("give `--freeze` with the patterns of what is not trained", "freeze_language_model"),
    **refused("the model's own template and processor decide that", "tool_format crop_to_patches"),
    **refused("the model's own template and processor decide that", "image_do_pan_and_scan"),
    **refused("give `--train_on each_turn`", "preserve_thinking"),
    **refused("give the tokens as `--added_tokens`", "new_special_tokens_config"),
    **refused("the reference is quantised as the model is", "ref_model_quantization_bit"),
    **refused("give `--tensor_parallel_size` and its like", "use_mca use_hyper_parallel"),
    **refused("give `--tensor_parallel_size` and its like", "*_model_parallel_size"),
    **no_effect(
        KERNELS, "*_fusion overlap_* moe_* recompute_* sequence_parallel use_distributed_*"
    ),
}
DEFAULTS = common.DEFAULTS | {
    "learning_rate": 5e-5,
    "cutoff_len": 2048,
    "lora_rank": 8,
    "image_max_pixels": 768 * 768,
    "freeze_multi_modal_projector": True,
}
_STAGES = {"sft": "causal_lm", "pt": "causal_lm", "dpo": "dpo", "kto": "kto", "rm": "reward"}
_LOSSES = {"sigmoid": "dpo", "hinge": "dpo", "ipo": "dpo", "orpo": "orpo", "simpo": "simpo"}


def _task(file: Translation) -> str:
    task = file.choice("stage", _STAGES, "causal_lm")
    return file.choice("pref_loss", _LOSSES, task) if task == "dpo" else task


def _adapter(file: Translation) -> None:
    fix = "choose lora, or full with --freeze for the patterns of what is not trained"
    has_adapter = file.choice("finetuning_type", {"lora": True, "full": False}, True, fix)
    file.set(use_peft=has_adapter or None)
    file.options.setdefault("lora_alpha", 2 * file.typed("lora_rank", int, 1))
    if file.get("lora_target", "all") != "all":
        file.set(lora_target_modules=file.get("lora_target"))
    adapters = file.words("adapter_name_or_path")
    if len(adapters) > 1:
        file.refuse("adapter_name_or_path", "merge all adapters but the last into the model first")
    if adapters:
        common.from_adapter(file, adapters[0])
    if bits := file.choice("quantization_bit", {"4": "load_in_4bit", "8": "load_in_8bit"}, ""):
        file.set(
            **{bits: file.choice("quantization_method", {"bnb": True, "bitsandbytes": True}, True)}
        )


def _examples(file: Translation) -> None:
    if file.get("template") and file.get("stage") != "pt":
        use_named_template(file, "template", str(file.get("template")))
    if file.get("enable_thinking") is not None:
        file.set(chat_template_kwargs={"enable_thinking": file.is_on("enable_thinking")})
    keys = ("add_tokens", "add_special_tokens")
    tokens = [one for key in keys for one in file.words(key)]
    file.set(
        added_tokens=tokens or None, shuffle=False if file.is_on("disable_shuffling") else None
    )
    if file.task == "reward":
        file.set(truncation_mode="keep_start")
    if file.task == "dpo":
        file.set(loss_type=file.get("pref_loss"))
    if file.task != "causal_lm":
        return
    is_pretraining = file.get("stage") == "pt"
    if file.typed("packing", bool, is_pretraining) or file.is_on("neat_packing"):
        common.packed_batch(file)
        if not file.is_on("neat_packing"):
            file.notes.append("packed examples do not attend to each other here, as they do there")
    elif is_pretraining:
        file.set(split_long_text=False)
    if not is_pretraining:
        last = "last_turn" if file.is_on("mask_history") else None
        file.set(train_on="all" if file.is_on("train_on_prompt") else last, train_after_eos=True)


def _optimizer(file: Translation) -> None:
    if file.is_on("use_muon"):
        file.set(optim="muon", optim_args={"adjust_lr_fn": "match_rms_adamw"})
    if file.is_on("pure_bf16"):
        file.set(precision="bf16")
    if file.is_on("disable_gradient_checkpointing"):
        file.set(gradient_checkpointing=False)


_RULES = (*common.RULES, _adapter, llamafactory_data.data, _examples, _optimizer)
LLAMAFACTORY = Dialect("LLaMA-Factory", KEYS, DEFAULTS, _task, _RULES, ())
