"""Completes the tensors of an exported Hugging Face model, and names them as its source does."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from dstrain.checkpoint.hub_weights import tensors_on_hub
from dstrain.checkpoint.naming import SourceNames
from dstrain.checkpoint.stored import LazyTensor
from dstrain.core.errors import UserError


def as_published(
    tensors: Mapping[str, LazyTensor], stored: Mapping[str, Any], folder: Path
) -> dict[str, LazyTensor]:
    """Return `tensors` under the source's names, with the source's weights that were not loaded.

    `stored` is the checkpoint's model, and `folder` holds the export's config. A checkpoint that
    does not describe its source gets the names that `save_pretrained` writes.
    """
    source, aliases = stored.get("source", {}), stored["aliases"]
    shapes = source.get("shapes", {})
    unloaded = source.get("unloaded", {}) | tensors_on_hub(source.get("pinned"))
    ties = {alias: tensors[first] for alias, first in aliases.items() if first in tensors}
    merged = {k: one for k, one in {**ties, **tensors}.items() if k not in stored["buffers"]}
    if (model := meta_model(stored, folder)) is None:
        if "adapter" in stored and "parameters" in source:
            _check_merge(merged, dict.fromkeys(source["parameters"]))
        return dict(tensors) | unloaded
    if "adapter" in stored:
        parameters = model.named_parameters(remove_duplicate=False)
        _check_merge(merged, {name: tuple(parameter.shape) for name, parameter in parameters})
    names = SourceNames.match(model, shapes) if shapes else SourceNames.usual(model)
    if not source.get("is_pickled"):
        tensors = {name: ties[name] for name in ties if name in names.keys} | dict(tensors)
    old_rows = source.get("vocab_size")
    rows = getattr(model.config.get_text_config(), "vocab_size", 0)
    for key, weight in unloaded.items():
        if rows != old_rows and weight.shape[:1] == (old_rows,):
            unloaded[key] = _Grown(weight, (rows, *weight.shape[1:]), weight.dtype)
    return dict(names.restore(model, tensors, shapes)) | unloaded


def meta_model(stored: Mapping[str, Any], folder: Path) -> Any:
    """Return the model that the config in `folder` describes, or None if it has remote code."""
    # An export never runs remote code, and transformers does not convert such models' weights.
    if stored.get("source", {}).get("is_remote_code", any(folder.glob("*.py"))):
        return None
    verbosity = transformers.logging.get_verbosity()
    transformers.logging.set_verbosity_error()  # Its warnings only concern running the model.
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        with torch.device("meta"), torch.random.fork_rng(devices=[]):
            return getattr(transformers, config.architectures[0])(config)
    finally:
        transformers.logging.set_verbosity(verbosity)


def _check_merge(
    merged: Mapping[str, LazyTensor], needed: Mapping[str, tuple[int, ...] | None]
) -> None:
    """Refuse a bad merge, as `from_pretrained` would randomise missing weights and drop extras."""
    problems = [f"{name} is missing" for name in needed if name not in merged]
    problems += [f"{name} has no place" for name in merged if name not in needed]
    problems += [
        f"{name} has the shape {merged[name].shape}, not {shape}"
        for name, shape in needed.items()
        if name in merged and shape not in (None, merged[name].shape)
    ]
    if problems:
        others = f", and {len(problems) - 1} more weight(s) are wrong" if len(problems) > 1 else ""
        raise UserError(
            f"dstrain cannot merge this adapter completely: {problems[0]}{others}\n"
            "Export without --merge, and call peft's merge_and_unload()."
        )


@dataclass(frozen=True)
class _Grown(LazyTensor):
    """Extends an unloaded embedding or head with a mean row for each added token."""

    weight: LazyTensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    def read_full(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        old = self.weight.read_full(dtype)  # [old vocab, ...]
        return torch.cat([old, old.mean(0).expand(self.shape[0] - len(old), *self.shape[1:])])
