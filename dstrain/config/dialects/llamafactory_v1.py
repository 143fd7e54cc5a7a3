"""The run files of LLaMA-Factory's second trainer, which `USE_V1=1` turns on there."""

from typing import Any

import yaml

from dstrain.config.bounded_yaml import load_yaml
from dstrain.config.dialects import training_arguments as common
from dstrain.config.dialects.sharding import fsdp_options
from dstrain.config.dialects.table import Dialect, Table, no_effect, refused, renamed, ruled, same
from dstrain.config.dialects.templates import use_named_template
from dstrain.config.dialects.training_arguments import KERNELS, LOADING, LOGGING, PROCESSES
from dstrain.config.dialects.translation import Translation
from dstrain.core.files import read_config_text

_SERVING = "Generating and exporting"
KEYS: Table = {
    **same("output_dir trust_remote_code seed resume_from_checkpoint num_train_epochs max_steps"),
    **same("global_batch_size learning_rate lr_scheduler_type weight_decay max_grad_norm"),
    **same("logging_steps save_steps save_total_limit"),
    **renamed(model="model_name_or_path", micro_batch_size="per_device_train_batch_size"),
    **renamed(cutoff_len="max_length", full_determinism="deterministic"),
    **renamed(enable_activation_checkpointing="gradient_checkpointing"),
    **ruled("train_dataset eval_dataset", "a source, or the entries of a YAML file"),
    **ruled("template", "the model's own"),
    **ruled("bf16", "`--precision`"),
    **ruled("batching_strategy", "`--tokens_per_step`, if it is dynamic"),
    **ruled("peft_config", "`--use_peft` and the LoRA options"),
    **ruled("quant_config", "`--load_in_4bit` or `--load_in_8bit`"),
    **ruled("dist_config", "`--ds_config` and `--sequence_parallel_size`"),
    **no_effect(KERNELS, "kernel_config flash_attn"),
    **no_effect(LOADING, "init_config batching_workers"),
    **no_effect(LOGGING, "save_epochs save_ckpt_as_hf"),
    **no_effect(_SERVING, "sample_backend max_new_tokens"),
    **refused("give `--task`, in a file of dstrain's own", model_class="llm"),
    **refused("give `--optim` or `--lr_scheduler_type`", "optim_config lr_scheduler_config"),
}
DEFAULTS = {
    "micro_batch_size": 1,
    "cutoff_len": 2048,
    "learning_rate": 1e-4,
    "lr_scheduler_type": "constant",
    "weight_decay": 0.01,
    "num_train_epochs": 3,
    "enable_activation_checkpointing": "auto",
}
ENTRY: Table = {
    **ruled("path source split", "where the entry's rows are"),
    **ruled("converter", "the entry's `columns`"),
    **ruled("size", "the entry's `max_samples`"),
    **refused("give `--dataset_weights`", "weight"),
    **refused("give `--streaming`, which applies to every entry", "streaming"),
}
_LORA: Table = {
    **same("lora_alpha lora_dropout use_rslora use_dora"),
    **renamed(r="lora_r", modules_to_save="lora_modules_to_save"),
    **ruled("name target_modules adapter_name_or_path", ""),
    **no_effect(_SERVING, "export_* infer_dtype"),
    **refused("give `--freeze` with the patterns of what is not trained", "freeze_*"),
}
_QUANTISATION: Table = {
    **renamed(quantization_type="bnb_4bit_quant_type", double_quantization="use_bnb_nested_quant"),
    **ruled("name quantization_bit", ""),
    **no_effect(KERNELS, "compute_dtype"),
}
_SHARDING: Table = {
    **renamed(cp_size="sequence_parallel_size"),
    **ruled("name config_file reshard_after_forward offload_params", ""),
    **no_effect(PROCESSES, "cp_mode dp_size mp_* timeout pin_memory"),
    **refused("name the model as a Hugging Face folder", "dcp_path"),
}
# Unlike the first trainer, this one joins the instruction and the input with nothing between them.
_ALPACA = {"instruction": '{{ instruction }}{{ row["input"] or "" }}', "output": "output"}
_CONVERTERS = {
    "alpaca": _ALPACA | {"system": "system"},
    "sharegpt": {"messages": "conversations", "tools": "tools"},
}


def _data(file: Translation) -> None:
    for key, option in (("train_dataset", "dataset"), ("eval_dataset", "eval_dataset")):
        given = file.get(key)
        is_listing = isinstance(given, str) and given.endswith(".yaml")
        file.set(**{option: _entries(file, key, given) if is_listing else given})
    use_named_template(file, "template", str(file.get("template", "qwen3_nothink")))
    file.set(train_after_eos=True)
    file.notes.append("the header of an assistant's turn is trained there, and not here")


def _entries(file: Translation, key: str, listing: str) -> list[dict[str, Any]]:
    if not (path := file.find(listing)).is_file():
        file.refuse(key, f"{listing} is not a file; run where it is, or download it first")
        return []
    try:
        written = load_yaml(read_config_text(path), yaml.SafeLoader)
    except yaml.YAMLError as error:
        file.refuse(key, f"{path} is not YAML: {' '.join(str(error).split())}")
        return []
    empty: dict[str, Any] = {}
    entries = file.checked(str(path), written, dict[str, Any], empty).items()
    return [_source(file, name, file.section(name, entry, ENTRY)) for name, entry in entries]


def _source(file: Translation, name: str, entry: dict[str, Any]) -> dict[str, Any]:
    path = file.checked(f"{name}.path", entry.get("path"), str, "")
    source = {"path": path, "split": entry.get("split", "train")}
    if entry.get("source") == "local":
        source = {"path": str(file.find(path))}
    columns = file.meaning(f"{name}.converter", entry.get("converter"), _CONVERTERS, None)
    return source | {"columns": columns, "max_samples": entry.get("size")}


def _batch(file: Translation) -> None:
    kinds = dict.fromkeys(("normal", "padding_free"), False)
    kinds |= dict.fromkeys(("dynamic_batching", "dynamic_padding_free"), True)
    is_dynamic = file.choice("batching_strategy", kinds, False)
    if "global_batch_size" not in file.options:
        file.set(gradient_accumulation_steps=1)
        if is_dynamic:
            common.packed_batch(file)
    elif is_dynamic:
        rows, length = (file.typed(key, int, 1) for key in ("global_batch_size", "cutoff_len"))
        del file.options["global_batch_size"], file.options["per_device_train_batch_size"]
        file.set(tokens_per_step=rows * length)


def _adapter(file: Translation) -> None:
    if not (lora := file.section("peft_config", file.get("peft_config"), _LORA)):
        return
    fix = "choose lora, or give --freeze with the patterns of what is not trained"
    file.meaning("peft_config.name", lora.get("name"), {"lora": True}, True, fix)
    file.set(use_peft=True)
    file.rename({"r": 8, "lora_alpha": 16, "lora_dropout": 0.05} | lora, _LORA)
    if lora.get("target_modules", "all") != "all":
        file.set(lora_target_modules=lora["target_modules"])
    if adapter := lora.get("adapter_name_or_path"):
        common.from_adapter(file, adapter)


def _quantisation(file: Translation) -> None:
    given = file.section("quant_config", file.get("quant_config"), _QUANTISATION)
    is_bnb = file.meaning("quant_config.name", given.get("name"), {"bnb": True, "auto": False}, 0)
    bits = given.get("quantization_bit", 4 if is_bnb else None)
    options = {"4": "load_in_4bit", "8": "load_in_8bit"}
    if option := file.meaning("quant_config.quantization_bit", bits, options, ""):
        file.set(**{option: True})
        file.rename(given, _QUANTISATION)


def _sharding(file: Translation) -> None:
    given = file.section("dist_config", file.get("dist_config"), _SHARDING)
    file.rename(given, _SHARDING)
    engines = {name: name for name in ("fsdp2", "deepspeed")}
    match file.meaning("dist_config.name", given.get("name"), engines, None):
        case "fsdp2":
            file.set(**fsdp_options("", given))
        case "deepspeed":
            config = file.checked("dist_config.config_file", given.get("config_file"), str, "")
            file.set(ds_config=str(file.find(config)))


_RULES = (_data, _batch, _adapter, _quantisation, _sharding, common.precision, common.strategies)
LLAMAFACTORY_V1 = Dialect(
    "LLaMA-Factory v1", KEYS, DEFAULTS, lambda _: "causal_lm", _RULES, ("train_dataset",)
)
