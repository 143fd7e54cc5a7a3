"""Finds the ZeRO config that does the job of a stage and its offloads, or of FSDP's settings."""

import json
from collections.abc import Mapping
from typing import Any

from dstrain.config.ds.reading import shipped_configs
from dstrain.config.values import parse_scalar
from dstrain.core.errors import UserError

# FSDP 1 has these strategies, by name or by number. FSDP 2 has reshard_after_forward.
_STAGES = {
    **dict.fromkeys(("full_shard", "hybrid_shard", "1", "4", "true"), 3),
    **dict.fromkeys(("shard_grad_op", "hybrid_shard_zero2", "_hybrid_shard_zero2"), 2),
    **dict.fromkeys(("2", "5", "false"), 2),
    **dict.fromkeys(("no_shard", "3"), 0),
}


def zero_config(stage: int, offloads: Mapping[str, Mapping[str, str]]) -> str | dict[str, Any]:
    """Return a shipped config's name, or else a config. `offloads` has DeepSpeed's sections."""
    for name, path in shipped_configs().items():
        zero = json.loads(path.read_bytes())["zero_optimization"]
        own = {key: value for key, value in zero.items() if key.startswith("offload_")}
        if (zero["stage"], own) == (stage, offloads):
            return name
    config: dict[str, Any] = json.loads(shipped_configs()[f"zero{stage}"].read_bytes())
    return config | {"zero_optimization": config["zero_optimization"] | dict(offloads)}


def fsdp_options(switches: Any, config: Mapping[str, Any]) -> dict[str, Any]:
    """Translate the `fsdp` and `fsdp_config` of transformers, Axolotl or accelerate."""
    words = (" ".join(map(str, switches)) if isinstance(switches, list) else str(switches)).split()
    settings = {key.removeprefix("fsdp_"): value for key, value in config.items()}
    keys = ["sharding_strategy", "reshard_after_forward"]
    keys = keys[::-1] if str(settings.get("version")) == "2" else keys
    stated = [settings[key] for key in keys if parse_scalar(settings.get(key)) is not None]
    named = [word for word in words if word.lower() in _STAGES]
    strategy = str(next(iter(stated + named), "full_shard")).lower()
    if strategy not in _STAGES:
        raise UserError(f"{strategy} is not one of FSDP's sharding strategies\nFix it.")
    stage, offloads = _STAGES[strategy], {}
    asks = (parse_scalar(settings.get(key)) is True for key in ("offload_params", "cpu_offload"))
    if stage and ("offload" in words or any(asks)):  # FSDP then steps its optimizer on the CPU too.
        kinds = ("optimizer", "param") if stage == 3 else ("optimizer",)
        offloads = {f"offload_{kind}": {"device": "cpu"} for kind in kinds}
    options: dict[str, Any] = {"ds_config": zero_config(stage, offloads)}
    if parse_scalar(settings.get("activation_checkpointing")) is True:
        options["gradient_checkpointing"] = True
    return options
