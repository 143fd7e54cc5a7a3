"""Frozen weights that a checkpoint leaves out, because a commit on the hub holds them."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open

from dstrain.checkpoint.stored import StoredSlice, StoredTensor
from dstrain.core.errors import UserError, first_line
from dstrain.core.files import leading_outside


def refer_to_hub(
    model: str, commit: str, files: Sequence[Path], names: Iterable[str], base_prefix: str
) -> dict[str, Any]:
    """Where each named weight is, if it is there as it is, with no conversion."""
    homes: dict[str, str] = {}
    for path in files:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                homes |= dict.fromkeys(file.keys(), path.name)
    keys = {name: name if name in homes else name.removeprefix(f"{base_prefix}.") for name in names}
    found = {name: [homes[key], key] for name, key in keys.items() if key in homes}
    return {"model": model, "commit": commit, "keys": found}


def tensors_on_hub(pinned: dict[str, Any] | None) -> dict[str, StoredTensor]:
    if not pinned:
        return {}
    files = {file: _fetch(pinned, file) for file in {file for file, _ in pinned["keys"].values()}}
    tensors = {}
    for name, (file, key) in pinned["keys"].items():
        with safe_open(files[file], "pt") as opened:
            mapped = opened.get_tensor(key)
        whole = StoredSlice(files[file], key, 0, mapped.numel())
        tensors[name] = StoredTensor(tuple(mapped.shape), mapped.dtype, [whole])
    return tensors


def _fetch(pinned: dict[str, Any], file: str) -> Path:
    from huggingface_hub import hf_hub_download

    if leading_outside([file]):
        raise UserError(
            f"the checkpoint names {file} as a file of the hub\nName another checkpoint."
        )
    try:
        return Path(hf_hub_download(pinned["model"], file, revision=pinned["commit"]))
    except Exception as error:  # the hub's errors have no common base
        raise UserError(
            f"the checkpoint's frozen weights are those of {pinned['model']} at "
            f"{pinned['commit']}, "
            f"which cannot be fetched: {first_line(error)}\nCheck the connection and your access."
        ) from None
