"""A checkpoint's LoRA adapter, as peft's file or merged into the model, a weight at a time."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from dstrain.checkpoint.stored import StoredTensor
from dstrain.errors import UserError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Not config.json, which would make transformers look for a whole model beside the adapter.
ADAPTED_CONFIG = "model_config.json"
_COPY = ".modules_to_save.default"


def plain_name(name: str) -> str:
    """A weight of the model has the name that it has without peft's wrappers."""
    return name if ".lora_" in name else re.sub(r"\.(base_layer|original_module)\b", "", name)


@dataclass(frozen=True)
class Merged:
    """Stands in for a stored weight, and adds the adapter to it when it is read."""

    base: StoredTensor
    down: StoredTensor
    up: StoredTensor
    magnitude: StoredTensor | None  # DoRA's
    scale: float
    transposed: bool  # stored as [in, out]

    @property
    def numel(self) -> int:
        return self.base.numel

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read_whole(self, dtype: torch.dtype) -> torch.Tensor:
        weight = self.base.read_whole(torch.float32)
        rows = weight.T if self.transposed else weight
        rows += self.scale * self.up.read_whole(torch.float32) @ self.down.read_whole(torch.float32)
        if self.magnitude:
            rows *= (self.magnitude.read_whole(torch.float32) / rows.norm(dim=1))[:, None]
        return weight.to(dtype)


def adapter_weights(model: dict[str, Any]) -> dict[str, StoredTensor]:
    weights = _under_every_name(model)
    return {key: weights[name] for key, name in model["adapter"]["keys"].items()}


def merged_weights(model: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """The weights, and whether the adapter has made tied ones differ."""
    stored = _under_every_name(model)
    weights: dict[str, Any] = {
        name: tensor for name, tensor in stored.items() if not re.search(rf"\.lora_|{_COPY}", name)
    }
    weights |= {name.replace(_COPY, ""): tensor for name, tensor in stored.items() if _COPY in name}
    for layer, rule in model["adapter"]["layers"].items():
        if rule is None:
            raise UserError(
                f"dstrain cannot merge the kind of adapter that {layer} has\n"
                "Export without --merge, and call peft's merge_and_unload()."
            )
        down, up = (
            stored.get(f"{layer}.lora_{half}.default.weight")
            or stored[f"{layer}.lora_embedding_{half}.default"]
            for half in "AB"
        )
        magnitude = stored.get(f"{layer}.lora_magnitude_vector.default.weight")
        weights[f"{layer}.weight"] = Merged(weights[f"{layer}.weight"], down, up, magnitude, **rule)
    ties = {alias: first for alias, first in model["aliases"].items() if alias in weights}
    if any(weights[alias] is not weights[first] for alias, first in ties.items()):
        return weights, True
    return {name: tensor for name, tensor in weights.items() if name not in ties}, False


def _under_every_name(model: dict[str, Any]) -> dict[str, StoredTensor]:
    parameters = model["parameters"]
    aliases = {alias: parameters.get(first) for alias, first in model["aliases"].items()}
    return dict(parameters | {alias: tensor for alias, tensor in aliases.items() if tensor})
