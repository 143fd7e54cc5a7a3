"""Aliases for options, as transformers and TRL spell them, and messages for invalid options."""

from collections.abc import Iterable, Mapping
from typing import Any

from pydantic import TypeAdapter, ValidationError

from dstrain.config.dialects.hints import describe_flag
from dstrain.config.optimizer_kinds import squash
from dstrain.config.values import parse_scalar
from dstrain.core.errors import UserError

ALIASES = {
    "deepspeed": "ds_config",
    "activation_checkpointing": "gradient_checkpointing",
    "dataset_name": "dataset",
    "dataset_text_field": "text_column",
    "chat_template": "chat_template_path",
    "modules_to_save": "lora_modules_to_save",
    "tokenizer_name": "tokenizer_name_or_path",
    "ref_model_name_or_path": "ref_model",
    "bnb_4bit_use_double_quant": "use_bnb_nested_quant",
}
PRECISION_SWITCHES = ("bf16", "fp16")
MASK_SWITCHES = ("assistant_only_loss", "completion_only_loss")


def folded_name(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def usual_name(name: str) -> str:
    return ALIASES.get(folded_name(name), folded_name(name))


def usual_spelling(given: Mapping[str, Any]) -> dict[str, Any]:
    """Return the options under their canonical names, without values that mean "not given"."""
    options: dict[str, Any] = {}
    for name, value in given.items():
        if usual_name(name) in options:
            raise UserError(f"--{usual_name(name)} is given twice, once as {name}\nKeep one.")
        if value is not None:
            options[usual_name(name)] = value

    _switches_to_precision(options)
    if switches := _take_switches(options, MASK_SWITCHES):
        if "train_on" in options:
            raise UserError(f"--train_on and --{min(switches)} say the same thing\nKeep one.")
        options["train_on"] = "assistant" if any(switches.values()) else "all"
    if str(options.get("precision")).lower() == "auto":
        del options["precision"]
    if parse_scalar(options.get("max_steps")) == -1:
        del options["max_steps"]
    # Resuming from the newest checkpoint is the default.
    if parse_scalar(options.get("resume_from_checkpoint")) is True:
        del options["resume_from_checkpoint"]
    warmup = parse_scalar(options.get("warmup_steps"))
    if isinstance(warmup, float) and 0 < warmup < 1 and "warmup_ratio" not in options:
        options["warmup_ratio"] = options.pop("warmup_steps")
    if squash(str(options.get("optim"))) in ("adamwtorch", "adamwtorchfused"):
        options.setdefault("torch_optimizer", True)
    return options


def _take_switches(options: dict[str, Any], names: Iterable[str]) -> dict[str, bool]:
    switches = {}
    for name in options.keys() & names:
        try:
            switches[name] = TypeAdapter(bool).validate_python(value := options.pop(name))
        except ValidationError:
            raise UserError(f"--{name} is {value!r}\nGive true or false.") from None
    return switches


def _switches_to_precision(options: dict[str, Any]) -> None:
    switches = _take_switches(options, PRECISION_SWITCHES)
    if not switches:
        return
    stated = {str(options.get("precision", "auto")).lower()} - {"auto"}
    wanted = stated | {name for name, is_on in switches.items() if is_on}
    if len(wanted) > 1 or any(switches.get(name) is False for name in wanted):
        raise UserError("--precision, --bf16 and --fp16 contradict each other\nGive only one.")
    # Turning fp16 off says nothing against bf16, as in transformers' scripts that pass both.
    if wanted or "bf16" in switches:
        options["precision"] = wanted.pop() if wanted else "fp32"


def describe_invalid(error: ValidationError, known: Iterable[str]) -> list[str]:
    """Return one line for each option that failed validation."""
    problems: dict[str, str] = {}
    for detail in error.errors():
        name = str(detail["loc"][0])
        if detail["type"] == "extra_forbidden":
            hint = describe_flag(name, [*known, *ALIASES, *PRECISION_SWITCHES, *MASK_SWITCHES])
            problem = f"--{name} is not an option{hint}"
        else:
            problem = f"--{name} {detail['input']!r:.200} {reason_of(detail['msg'])}"
        problems.setdefault(name, problem)
    return list(problems.values())


def reason_of(pydantic_message: str) -> str:
    return pydantic_message.removeprefix("Value error, ").removeprefix("Input ")
