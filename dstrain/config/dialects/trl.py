"""TRL's run files, with the keys that the Alignment Handbook and Open R1 add to them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from dstrain.config.dialects import training_arguments as common
from dstrain.config.dialects.table import Dialect, Table, no_effect, refused, renamed, ruled, same
from dstrain.config.dialects.training_arguments import KERNELS, LOADING, LOGGING, ORDER
from dstrain.config.dialects.translation import Translation
from dstrain.config.values import Commas, parse_scalar

_PAIRS, _SAMPLING = "dpo kto orpo simpo", "Sampling engines"
_SFT = "causal_lm distillation"
_DATA_KEYS = ("dataset_name", "datasets", "dataset_mixture", "dataset_mixer", "dataset_splits")

KEYS: Table = {
    **common.KEYS,
    **same("model_name_or_path model_revision tokenizer_name_or_path trust_remote_code"),
    **same("use_peft lora_r lora_alpha lora_dropout lora_target_modules lora_target_parameters"),
    **same("lora_modules_to_save use_rslora use_dora router_aux_loss_coef disable_dropout"),
    **same("load_in_4bit load_in_8bit bnb_4bit_quant_type use_bnb_nested_quant"),
    **same("dataset_config dataset_train_split dataset_test_split dataset_num_proc streaming"),
    **same("max_length truncation_mode chat_template_path chat_template_kwargs system_prompt"),
    **same("activation_offloading wandb_project wandb_entity"),
    **renamed(dataset_name="dataset", dataset_streaming="streaming", max_seq_length="max_length"),
    **renamed(chat_template="chat_template_path", dataset_prompt_column="prompt_column"),
    **renamed(test_split_size="validation_split", ref_model_name_or_path="ref_model"),
    **same("beta", f"{_PAIRS} grpo distillation"),
    **same("max_prompt_length", f"{_PAIRS} grpo"),
    **same("loss_type", "dpo grpo"),
    **same("loss_weights", "dpo"),
    **same("label_smoothing", "dpo simpo"),
    **same("desirable_weight undesirable_weight", "kto"),
    **same("simpo_gamma cpo_alpha", "simpo"),
    **same("center_rewards_coefficient", "reward"),
    **same("teacher_model_name_or_path", "distillation"),
    **same("num_generations max_completion_length num_iterations reward_weights", "grpo"),
    **same("epsilon epsilon_high importance_sampling_level mask_truncated_completions", "grpo"),
    **same("temperature top_p top_k", "grpo"),
    **ruled("datasets dataset_mixture dataset_mixer dataset_splits", "entries of `--dataset`"),
    **ruled("dataset_text_field", "`--text_column`"),
    **ruled("eos_token pad_token", "`--special_tokens`"),
    **ruled("assistant_only_loss completion_only_loss", "`--train_on`"),
    **ruled("packing packing_strategy", "`--tokens_per_step`"),
    **ruled("shuffle_dataset", "`--shuffle`, in GRPO"),
    **ruled("reward_funcs reward_model_name_or_path", "`--reward_funcs`"),
    **ruled("scale_rewards", "`--scale_rewards`"),
    **ruled("model_init_kwargs", "`--model_revision` and `--trust_remote_code`"),
    **ruled("lmbda", "nothing if it is 0, since distillation is off-policy"),
    **no_effect(KERNELS, "attn_implementation dtype torch_dtype bnb_4bit_quant_storage"),
    **no_effect(KERNELS, "padding_free pad_to_multiple_of eval_packing precompute_ref_*"),
    **no_effect(KERNELS, "cast_lm_head_to_fp32 ignore_bias_buffers use_flash_attention_2"),
    **no_effect(LOADING, "env lora_task_type preprocessing_num_workers dataset_kwargs"),
    **no_effect(_SAMPLING, "use_vllm vllm_* ds3_gather_for_generation cache_implementation"),
    **no_effect(_SAMPLING, "use_transformers_* transformers_continuous_batching_config"),
    **no_effect(LOGGING, "num_completions_to_print num_generations_eval generate_during_eval"),
    **no_effect(LOGGING, "wandb_* callbacks benchmarks overwrite_hub_revision push_to_hub_*"),
    **no_effect("Settings of a refused feature", "ref_model_mixup_alpha ref_model_sync_steps"),
    **no_effect("Settings of a refused feature", "f_alpha_* discopop_tau sapo_* vespo_*"),
    **no_effect("Settings of a refused feature", "entropy_coef_* entropy_target max_new_tokens"),
    **refused("the reference stays as it starts", "sync_ref_model"),
    **refused("dstrain's loss has no such term", "ld_alpha rpo_alpha use_weighting alpha delta"),
    **refused("dstrain's loss has no such term", "entropy_coef use_adaptive_entropy"),
    **refused("dstrain's loss has no such term", "off_policy_mask_threshold reference_free"),
    **refused("dstrain has only the default", f_divergence_type="reverse_kl"),
    **refused("dstrain has only the default", top_entropy_quantile=1, use_bias_correction_kl=True),
    **refused("dstrain has only the default", multi_objective_aggregation="sum_then_normalize"),
    **refused("each step samples its own completions", "generation_batch_size"),
    **refused("each step samples its own completions", "steps_per_generation"),
    **refused("sampling takes `temperature`, `top_p` and `top_k`", "min_p generation_kwargs"),
    **refused("sampling takes `temperature`, `top_p` and `top_k`", repetition_penalty=1),
    **refused("dstrain's rollouts call no tools", "max_tool_calling_iterations"),
    **refused("the teacher does not sample here", "seq_kd"),
}
DEFAULTS = common.DEFAULTS | {
    "max_length": 1024,
    "lora_dropout": 0.05,
    "lora_target_modules": "peft-default",
    "use_bnb_nested_quant": False,
}
_ENTRY: Table = {
    **ruled("path id name config data_dir data_files split columns weight", "an entry"),
    **refused("give `--dataset_weights`, which keeps the length of an epoch", "fraction"),
}
_MIXTURE: Table = ruled("datasets test_split_size", "") | no_effect(ORDER, "seed")
_MODEL_ARGUMENTS: Table = {
    **renamed(revision="model_revision", trust_remote_code="trust_remote_code"),
    **no_effect(KERNELS, "dtype torch_dtype attn_implementation use_cache device_map"),
}
_TELLTALE_KEYS = {
    "grpo": ("reward_funcs", "reward_model_name_or_path", "num_generations"),
    "distillation": ("teacher_model_name_or_path",),
    "kto": ("desirable_weight", "undesirable_weight"),
    "simpo": ("simpo_gamma", "cpo_alpha"),
    "reward": ("center_rewards_coefficient",),
    "dpo": ("beta", "label_smoothing", "precompute_ref_log_probs", "max_prompt_length"),
}
_LOSSES = {"causal_lm": ("nll", "chunked_nll"), "kto": ("kto",), "simpo": ("simpo",)}
_Rewards = Annotated[list[Any], Commas]
_TRLS_REWARDS = ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward")
_OPEN_R1S_REWARDS = (
    *("accuracy", "format", "tag_count", "reasoning_steps", "cosine", "repetition_penalty"),
    *("length", "code", "binary_code", "ioi_code", "code_format", "soft_overlong_punishment"),
)


def _task(file: Translation) -> str:
    """TRL takes the task from its command, so a file shows it only by the keys that it has."""
    loss = file.get("loss_type")
    by_loss = [task for task, own in _LOSSES.items() if loss in own]
    by_keys = [task for task, keys in _TELLTALE_KEYS.items() if file.written.keys() & keys]
    if file.get("lora_task_type") == "SEQ_CLS":
        return "reward"
    if found := by_loss + by_keys + ["dpo"] * bool(loss and loss != "dft"):
        return found[0]
    file.notes.append("no key names a task; if it is not for `trl sft`, give --task")
    return "causal_lm"


def _model(file: Translation) -> None:
    arguments = file.section("model_init_kwargs", file.get("model_init_kwargs"), _MODEL_ARGUMENTS)
    file.rename(arguments, _MODEL_ARGUMENTS)
    tokens = {role: file.get(role) for role in ("eos_token", "pad_token") if file.get(role)}
    file.set(special_tokens=tokens or None)


def _data(file: Translation) -> None:
    mixture = file.section("dataset_mixture", file.get("dataset_mixture"), _MIXTURE)
    entries: list[Any] = file.checked(
        "datasets", mixture.get("datasets") or file.get("datasets", []), list[Any], []
    )
    file.set(dataset=[_entry(file, one) for one in entries] or None)
    file.set(validation_split=mixture.get("test_split_size"))
    if mixer := file.typed("dataset_mixer", dict[str, float], {}):
        splits = file.words("dataset_splits", file.get("dataset_splits", "train"))
        for kind, option in (("train", "dataset"), ("test", "eval_dataset")):
            sources = [
                {"path": path, "split": _share_of(file, split, share if kind == "train" else 1)}
                for path, share in mixer.items()
                for split in splits
                if kind in split
            ]
            file.set(**{option: sources or None})
    source = file.overrides.get("dataset") or file.options.get("dataset")
    evaluates = file.options.keys() & {"eval_steps", "eval_strategy"}
    if evaluates and isinstance(source, str) and not Path(source).is_file():
        file.set(eval_dataset=source)
    if file.options.keys() & {"prompt_column", "system_prompt"}:
        file.set(wrap_in_chat_template=True)


def _entry(file: Translation, written: Any) -> dict[str, Any]:
    entry = file.section("datasets", written, _ENTRY)
    columns = file.words("datasets.columns", entry.get("columns", ()))
    share = file.checked("datasets.weight", entry.get("weight", 1), float, 1.0)
    return {
        "path": entry.get("path") or entry.get("id"),
        "config": entry.get("name") or entry.get("config"),
        "split": _share_of(file, entry.get("split", "train"), share),
        "data_dir": entry.get("data_dir"),
        "data_files": entry.get("data_files"),
        "columns": {name: name for name in columns},
    }


def _share_of(file: Translation, split: str, share: float) -> str:
    if share == 1:
        return split
    if not (0 < share < 1 and round(100 * share, 6).is_integer()):
        file.refuse("datasets", f"a share of {share} is not a whole percentage up to 100")
    return f"{split}[:{round(100 * share)}%]"


def _loss(file: Translation) -> None:
    loss, own = file.get("loss_type"), _LOSSES.get(file.task)
    if loss and own and loss not in own:
        file.refuse("loss_type", f"dstrain has no {loss} for {file.task}")
    if file.task == "simpo":
        file.options.setdefault("cpo_alpha", 1.0)
    if file.task == "distillation" and parse_scalar(file.get("lmbda", 0.5)) != 0:
        file.refuse("lmbda", "distillation is off-policy here; set it to 0")


def _supervised(file: Translation) -> None:
    if file.task not in _SFT.split():
        return
    train_on = "completion"
    if file.is_on("assistant_only_loss"):
        train_on = "assistant"
    elif file.get("completion_only_loss") is not None and not file.is_on("completion_only_loss"):
        train_on = "all"
    file.set(train_on=train_on, train_after_eos=True, split_long_text=False)
    if file.get("dataset_text_field", "text") != "text":
        file.set(text_column=file.get("dataset_text_field"))
    if file.is_on("packing"):
        common.packed_batch(file)
        file.set(split_long_text=file.get("packing_strategy", "bfd") not in ("bfd", "ffd"))


def _grpo(file: Translation) -> None:
    if file.task != "grpo":
        return
    file.drop("max_length")  # dstrain's is the length of a prompt.
    file.set(
        max_length=file.options.pop("max_prompt_length", None), shuffle=file.get("shuffle_dataset")
    )
    set_rewards(file, file.written)


def set_rewards(file: Translation, keys: Mapping[str, Any]) -> None:
    """Translate those of GRPO's keys that are not simply renamed."""
    file.options.setdefault("disable_dropout", False)
    scaling = str(keys.get("scale_rewards", "group")).lower()
    file.set(scale_rewards={"true": "group", "false": "none"}.get(scaling, scaling))
    named: list[Any] = file.checked("reward_funcs", keys.get("reward_funcs", ()), _Rewards, [])
    if theirs := [name for name in named if name in _OPEN_R1S_REWARDS]:
        file.refuse(
            "reward_funcs",
            f"{', '.join(theirs)} name code of Open R1, which is not part of TRL; give each as "
            "module:function or file.py:function, such as open_r1.rewards:accuracy_reward",
        )
    rewards = [*filter(None, [keys.get("reward_model_name_or_path")]), *map(_reward_named, named)]
    file.set(reward_funcs=rewards or None)


def _reward_named(name: Any) -> Any:
    """Turn an import path with dots into dstrain's module:function."""
    if name in _TRLS_REWARDS:
        return f"trl.rewards:{name}"
    if not isinstance(name, str) or "." not in name or {"/", ":"} & set(name):
        return name
    module, _, function = name.rpartition(".")
    file = Path(*module.split(".")).with_suffix(".py")
    return f"{file if file.is_file() else module}:{function}"


TRL = Dialect(
    "TRL",
    KEYS,
    DEFAULTS,
    _task,
    (*common.RULES, _model, _data, _loss, _supervised, _grpo),
    _DATA_KEYS,
)
