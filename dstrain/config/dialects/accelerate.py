"""Reads what `accelerate launch` asks for, which it passes to each rank in the environment."""

import os
from typing import Any

from dstrain.config.dialects.sharding import fsdp_options, zero_config
from dstrain.config.ds.reading import read_ds_config
from dstrain.config.options import RunConfig
from dstrain.config.values import parse_scalar
from dstrain.core.errors import UserError

_OPTIONS = {
    "ACCELERATE_GRADIENT_ACCUMULATION_STEPS": "gradient_accumulation_steps",
    "ACCELERATE_GRADIENT_CLIPPING": "max_grad_norm",
    "ACCELERATE_MIXED_PRECISION": "precision",
    "ACCELERATE_DEEPSPEED_CONFIG_FILE": "ds_config",
}
_DEGREES = {"TP": "tensor", "CP": "sequence", "SP": "sequence"}


def _variable(name: str) -> str | None:
    value = os.environ.get(name, "")
    return None if value.lower() in ("", "none", "auto", "no", "false") else value


def launch_options() -> dict[str, Any]:
    """Return the options that the launcher sets. There are none under any other launcher."""
    if _variable("ACCELERATE_USE_MEGATRON_LM"):
        raise UserError(
            "accelerate is set to Megatron-LM, which dstrain does not run\n"
            "Set its distributed_type to DEEPSPEED, and give --tensor_parallel_size."
        )
    options: dict[str, Any] = {
        option: value for name, option in _OPTIONS.items() if (value := _variable(name))
    }
    if options.get("precision") == "fp8":
        raise UserError("accelerate asks for fp8, which dstrain does not train in\nUse bf16.")
    # transformers' TrainingArguments sets ACCELERATE_USE_DEEPSPEED too, but neither of these.
    is_launched = {"ACCELERATE_CONFIG_DS_FIELDS", "ACCELERATE_DEEPSPEED_ZERO_STAGE"} & {*os.environ}
    if _variable("ACCELERATE_USE_DEEPSPEED") and is_launched:
        options.setdefault("ds_config", _zero_config())
    elif _variable("ACCELERATE_USE_FSDP"):
        own = (name for name in os.environ if name.startswith("FSDP_"))
        options |= fsdp_options([], {name.lower(): os.environ[name] for name in own})
    for short, axis in _DEGREES.items():
        if parse_scalar(size := _variable(f"PARALLELISM_CONFIG_{short}_SIZE")) not in (None, 1):
            options[f"{axis}_parallel_size"] = size
    return options


def _zero_config() -> str | dict[str, Any]:
    stage, offloads = _variable("ACCELERATE_DEEPSPEED_ZERO_STAGE") or "2", {}
    if stage not in ("0", "1", "2", "3"):
        raise UserError(f"accelerate's zero_stage is {stage}\nGive 0, 1, 2 or 3.")
    for kind in ("optimizer", "param") if stage == "3" else ("optimizer",):
        prefix = f"ACCELERATE_DEEPSPEED_OFFLOAD_{kind.upper()}"
        if device := _variable(f"{prefix}_DEVICE"):
            path = _variable(f"{prefix}_NVME_PATH") if device == "nvme" else None
            offloads[f"offload_{kind}"] = {"device": device} | ({"nvme_path": path} if path else {})
    return zero_config(int(stage), offloads)


def as_launched(options: RunConfig) -> tuple[RunConfig, list[str]]:
    """Return the options with the launcher's added, and the names of those that were."""
    asked = launch_options()
    launched, conflicts = RunConfig(**asked), []
    for name in filter(options.is_given, asked):
        own, theirs = getattr(options, name), getattr(launched, name)
        if name == "ds_config" and not _variable("ACCELERATE_DEEPSPEED_CONFIG_FILE"):
            own, theirs = _sharding_of(own), _sharding_of(theirs)
        elif name == "ds_config" and read_ds_config(own).tree == read_ds_config(theirs).tree:
            continue
        if own != theirs and (name, own) != ("gradient_checkpointing", "auto"):
            conflicts.append(f"--{name} is {own}, but accelerate's config comes to {theirs}")
    if conflicts:
        heading = "the run's options and `accelerate launch` disagree"
        raise UserError.listing(heading, conflicts, "Give each in only one of the two places.")
    added = {name: value for name, value in asked.items() if not options.is_given(name)}
    # accelerate also says "no" when it is not asked, so that gives way to any other choice.
    has_own_file = options.ds_config or _variable("ACCELERATE_DEEPSPEED_CONFIG_FILE")
    is_off = os.environ.get("ACCELERATE_MIXED_PRECISION") == "no"
    if is_off and not (options.is_given("precision") or has_own_file):
        added["precision"] = "fp32"
    return options.with_options(added), list(added)


def _sharding_of(source: Any) -> str:
    ds = read_ds_config(source)
    if ds.leaves_stage_open:
        return "auto"
    devices = {kind: ds.offload_device(kind) for kind in ("optimizer", "param")}
    offloads = (f"{kind} offload to {device}" for kind, device in devices.items() if device)
    return ", ".join([f"ZeRO-{ds.stage}", *offloads])
