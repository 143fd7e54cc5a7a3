"""Names a saved LoRA adapter's weights as a model has them, and says how to merge them."""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from dstrain.checkpoint.adapter import KEY_PREFIX, plain_name
from dstrain.checkpoint.stored import LazyTensor
from dstrain.core.errors import UserError, first_line

_LAYER = re.compile(r"(.+)\.lora_(embedding_)?A\.default(\.weight)?")


def name_in_model(key: str, config: Mapping[str, Any]) -> str:
    """peft's file leaves the adapter's name, "default", out of every key."""
    name = key.removeprefix(KEY_PREFIX)
    if name.endswith(".lora_magnitude_vector"):
        return f"{name}.default.weight"
    if ".lora_" in name:
        return re.sub(r"(\.lora_\w+)", r"\1.default", name)
    for module in config.get("modules_to_save") or ():
        if found := re.match(rf"(.*\.)?{re.escape(module)}(?=\.)", name):
            return f"{found[0]}.modules_to_save.default{name[found.end() :]}"
    return plain_name(name)


def key_in_file(name: str) -> str:
    key = re.sub(r"(\.modules_to_save)?\.default", "", name)
    return KEY_PREFIX + key.replace("lora_magnitude_vector.weight", "lora_magnitude_vector")


def describe_adapter(
    weights: Mapping[str, LazyTensor], config: Mapping[str, Any]
) -> dict[str, Any]:
    """Return what dstrain's own checkpoints record of an adapter."""
    # A fused weight's layout, and a base that the adapter's initialisation changed, need peft.
    is_plain = config.get("init_lora_weights", True) in (True, False, "gaussian", "eva")
    is_plain &= not (config.get("target_parameters") or config.get("alpha_pattern"))
    layers: dict[str, Any] = {}
    for found in filter(None, map(_LAYER.fullmatch, weights)):
        rank = weights[found[0]].shape[0]
        scale = config["lora_alpha"] / (math.sqrt(rank) if config.get("use_rslora") else rank)
        is_transposed = bool(found[2] or config.get("fan_in_fan_out"))
        layers[found[1]] = {"scale": scale, "transposed": is_transposed} if is_plain else None
    return {"keys": {key_in_file(name): name for name in weights}, "layers": layers}


def base_folder(config: Mapping[str, Any]) -> Path:
    """Return the folder of the adapter's base model, after downloading it if need be."""
    from huggingface_hub import snapshot_download

    name = str(config.get("base_model_name_or_path"))
    if Path(name).is_dir():
        return Path(name)
    try:
        wanted = ["*.json", "model*.safetensors"]
        return Path(snapshot_download(name, revision=config.get("revision"), allow_patterns=wanted))
    except Exception as error:  # The hub's errors have no common base class.
        raise UserError(
            f"the adapter's base model, {name}, cannot be found: {first_line(error)}\n"
            "Name its folder with --base_model, or export without --merge."
        ) from None
