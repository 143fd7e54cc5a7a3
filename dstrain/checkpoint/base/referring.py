"""A checkpoint of an adapter only refers to a quantised base, which a merge then reads again."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from dstrain.checkpoint.base.files import Prequantised, weights_in
from dstrain.checkpoint.base.packing import Packing
from dstrain.checkpoint.hub_weights import fetch_from_hub
from dstrain.checkpoint.naming import as_loaded
from dstrain.checkpoint.stored import LazyTensor
from dstrain.config.quantisation import BITSANDBYTES, Quantisation
from dstrain.core.errors import UserError
from dstrain.core.files import first_unsafe_path, sampled_checksum
from dstrain.core.logs.messages import say

_SAMPLES = 256


def checksums(files: Sequence[Path]) -> dict[str, str]:
    return {file.name: sampled_checksum(file, _SAMPLES) for file in files}


def base_weights(
    base: Mapping[str, Any], model: Any, is_original: bool, folder: Path | None
) -> dict[str, LazyTensor]:
    """Return the weights that an adapter is merged into, unread.

    Args:
        base: The checkpoint's description of its base.
        model: The model on the meta device, or None if it has custom code.
        is_original: Whether to take the weights as they were before they were quantised.
        folder: Where the base is, if not where the checkpoint says.
    """
    name, (files, stored_as) = str(folder or base["model"]), _files(base, folder)
    is_same = sorted(checksums(files).values()) == sorted(base["files"].values())
    if not (is_same or (folder and is_original)):
        raise UserError(
            f"{name} does not hold the weights that the adapter was trained on\n"
            "Name a folder that does with --base_model."
        )
    is_prequantised = (stored_as or {}).get("quant_method") == BITSANDBYTES
    if is_original and is_prequantised:
        raise UserError(
            f"{name} holds only quantised weights\nLeave --merge_into out, or download the model "
            "that it was made from and name its folder with --base_model."
        )
    stored = weights_in(files, stored_as)
    stored = as_loaded(model, stored) if model else stored
    if lacking := set(base["weights"].values()) - stored.keys():
        raise UserError(f"{name} lacks {min(lacking)}\nName the adapter's base with --base_model.")
    weights = {name: stored[origin] for name, origin in base["weights"].items()}
    if is_original or not base["quantisation"]:
        say(f"The adapter is merged into the weights of {name}, as its files have them.")
        return weights
    scheme = Quantisation(**base["quantisation"])
    say(f"The adapter is merged into the weights that it was trained on: {name}, through {scheme}.")
    for key in weights.keys() & base["transposed"].keys():
        again = None if is_prequantised else scheme
        weights[key] = _Dequantised(weights[key], again, base["transposed"][key])
    return weights


def _files(base: Mapping[str, Any], folder: Path | None) -> tuple[list[Path], Any]:
    """Return the base's weight files, and their quantization_config."""
    if folder is None and base["commit"]:
        return [fetch_from_hub(base, name) for name in base["files"]], base["stored_as"]
    files = [Path(folder or base["model"], name) for name in base["files"]]
    if not first_unsafe_path(base["files"]) and all(map(Path.is_file, files)) and not folder:
        return files, base["stored_as"]
    if folder is None:
        raise UserError(
            f"the adapter's base model is no longer in {base['model']}\n"
            "Name its folder with --base_model, or export without --merge."
        )
    files = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    if not (files and (folder / "config.json").is_file()):
        raise UserError(f"{folder} is not a folder with a model\nCheck --base_model.")
    config = json.loads((folder / "config.json").read_bytes())
    parts = (config, config.get("text_config") or {})
    return files, next(filter(None, (part.get("quantization_config") for part in parts)), None)


@dataclass(frozen=True)
class _Dequantised(LazyTensor):
    """A weight with the values that it had in training."""

    weight: LazyTensor
    quantisation: Quantisation | None  # It is None if the files hold the weight quantised.
    is_transposed: bool  # The model has it as [in, out], but it is quantised as [out, in].
    dtype: torch.dtype = torch.float32

    @property
    def shape(self) -> tuple[int, ...]:  # type: ignore[override]
        is_swapped = self.is_transposed and isinstance(self.weight, Prequantised)
        return self.weight.shape[::-1] if is_swapped else self.weight.shape

    def read_full(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        values = self.weight.read_full()
        if self.is_transposed and not isinstance(self.weight, Prequantised):
            values = values.T
        if self.quantisation:
            packing = Packing(self.quantisation, tuple(values.shape))
            values = packing.dequantise(packing.quantise(values), self.dtype).view(values.shape)
        return (values.T if self.is_transposed else values).contiguous().to(dtype or self.dtype)
