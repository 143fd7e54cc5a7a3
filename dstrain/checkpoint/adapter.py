"""Exports a checkpoint's LoRA adapter as peft's file, or merges it one weight at a time."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from dstrain.checkpoint.stored import StoredTensor
from dstrain.core.errors import UserError

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
# Not config.json, which would make transformers look for a full model beside the adapter.
ADAPTED_CONFIG = "model_config.json"
KEY_PREFIX = "base_model.model."  # peft puts it before the name of every weight.
_COPY = ".modules_to_save.default"
_ROWS = ".token_adapter.trainable_tokens_delta.default"
_OF_THE_ADAPTER = re.compile(r"\.(lora_|trainable_tokens_)")
_WRAPPER = re.compile(r"\.(base_layer|original_module|token_adapter)\b")


def plain_name(name: str) -> str:
    """Return a base weight's name without peft's wrappers. Adapter weights keep their names."""
    return name if _OF_THE_ADAPTER.search(name) else _WRAPPER.sub("", name)


@dataclass(frozen=True)
class Merged:
    """Stands in for a stored weight, and adds the adapter to it when it is read."""

    base: "StoredTensor | Merged"

    @property
    def shape(self) -> tuple[int, ...]:
        return self.base.shape

    def read_full(self, dtype: torch.dtype) -> torch.Tensor:
        weight = self.base.read_full(torch.float32)
        self._update(weight)
        return weight.to(dtype)

    def _update(self, weight: torch.Tensor) -> None:
        raise NotImplementedError


@dataclass(frozen=True)
class _LowRank(Merged):
    """Adds `scale * up @ down` to a matrix, or to each expert's matrix in a stack."""

    down: StoredTensor
    up: StoredTensor
    magnitude: StoredTensor | None  # only for DoRA
    scale: float
    transposed: bool  # stored as [in, out]

    def _update(self, weight: torch.Tensor) -> None:
        stack = weight.view(-1, *weight.shape[-2:])
        stack = stack.mT if self.transposed else stack
        experts, outputs, inputs = stack.shape  # A plain matrix counts as one expert.
        # peft stores `down` as [experts * rank, in], but `up` as [out, rank * experts].
        down = self.down.read_full(torch.float32).view(experts, -1, inputs)
        up = self.up.read_full(torch.float32).view(outputs, -1, experts).permute(2, 0, 1)
        for matrix, left, right in zip(stack, up, down, strict=True):
            matrix += self.scale * left @ right  # [out, rank] @ [rank, in]
        if self.magnitude:
            stack *= (self.magnitude.read_full(torch.float32) / stack.norm(dim=2))[..., None]


@dataclass(frozen=True)
class _Bias(Merged):
    """Adds peft's `lora_bias` to a bias."""

    addend: StoredTensor
    scale: float

    def _update(self, weight: torch.Tensor) -> None:
        weight += self.scale * self.addend.read_full(torch.float32)


@dataclass(frozen=True)
class _TokenRows(Merged):
    """Replaces the rows of the trainable tokens in an embedding or a head."""

    token_ids: list[int]
    rows: StoredTensor

    def _update(self, weight: torch.Tensor) -> None:
        weight[self.token_ids] = self.rows.read_full(torch.float32)


def adapter_weights(model: dict[str, Any]) -> dict[str, StoredTensor]:
    tensors = _under_every_name(model) | _plainly_named(model["buffers"])
    return {key: tensors[plain_name(name)] for key, name in model["adapter"]["keys"].items()}


def merged_weights(model: dict[str, Any]) -> tuple[dict[str, Any], bool]:
    """Return the merged weights, and whether merging untied any. Refuse a partial merge."""
    stored = _under_every_name(model)
    unmerged = {name: one for name, one in stored.items() if _OF_THE_ADAPTER.search(name)}
    weights = _with_trained_copies({n: one for n, one in stored.items() if n not in unmerged})
    for layer, rule in model["adapter"]["layers"].items():
        _merge_layer(layer, rule, weights, unmerged)
    for layer, token_ids in model["adapter"].get("tokens", {}).items():
        name = f"{layer}.weight"
        weights[name] = _TokenRows(weights[name], token_ids, unmerged.pop(layer + _ROWS))
    if unmerged:
        raise _refusal(f"the adapter's {min(unmerged)}")
    aliases = {plain_name(alias): plain_name(first) for alias, first in model["aliases"].items()}
    ties = {alias: first for alias, first in aliases.items() if alias in weights}
    if any(weights[alias] != weights[first] for alias, first in ties.items()):
        return weights, True
    return {name: tensor for name, tensor in weights.items() if name not in ties}, False


def merged_buffers(model: dict[str, Any]) -> dict[str, StoredTensor]:
    """Return the buffers under the names that they have without peft's wrappers."""
    return _with_trained_copies(_plainly_named(model["buffers"]))


def _merge_layer(
    layer: str, rule: dict[str, Any] | None, weights: dict[str, Any], unmerged: dict[str, Any]
) -> None:
    """Move the layer's tensors out of `unmerged`, and into the weights that they adapt."""
    if rule is None:
        raise _refusal(f"the kind of adapter that {layer} has")
    down, up = (
        unmerged.pop(f"{layer}.lora_{half}.default.weight", None)
        or unmerged.pop(f"{layer}.lora_embedding_{half}.default")
        for half in "AB"
    )
    magnitude = unmerged.pop(f"{layer}.lora_magnitude_vector.default.weight", None)
    name, scale = rule.get("weight", f"{layer}.weight"), rule["scale"]
    weights[name] = _LowRank(weights[name], down, up, magnitude, scale, rule["transposed"])
    if addend := unmerged.pop(f"{layer}.lora_B.default.bias", None):
        if (name := f"{layer}.bias") not in weights:
            raise UserError(
                f"the adapter adds a bias to {layer}, which has none to merge it into\n"
                "Export without --merge, and serve the adapter with peft."
            )
        weights[name] = _Bias(weights[name], addend, scale)


def _refusal(what: str) -> UserError:
    return UserError(
        f"dstrain cannot merge {what}\nExport without --merge, and call peft's merge_and_unload()."
    )


def _with_trained_copies(tensors: dict[str, StoredTensor]) -> dict[str, Any]:
    """Replace each module in peft's `modules_to_save` with its trained copy."""
    originals = {name: tensor for name, tensor in tensors.items() if _COPY not in name}
    return originals | {n.replace(_COPY, ""): one for n, one in tensors.items() if _COPY in n}


def _under_every_name(model: dict[str, Any]) -> dict[str, StoredTensor]:
    parameters = model["parameters"]
    aliases = {alias: parameters.get(first) for alias, first in model["aliases"].items()}
    return _plainly_named(parameters | {alias: one for alias, one in aliases.items() if one})


def _plainly_named(tensors: dict[str, StoredTensor]) -> dict[str, StoredTensor]:
    return {plain_name(name): tensor for name, tensor in tensors.items()}
