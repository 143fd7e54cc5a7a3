"""Refers to frozen weights by their revision on the hub, so that a checkpoint can omit them."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from safetensors import safe_open

from dstrain.checkpoint.stored import StoredSlice, StoredTensor
from dstrain.core.errors import UserError, first_line
from dstrain.core.files import first_unsafe_path


def refer_to_hub(
    model: str, commit: str, files: Sequence[Path], names: Iterable[str], base_prefix: str
) -> dict[str, Any]:
    """Return the hub file and key of each named weight that loads without conversion."""
    key_file: dict[str, str] = {}
    for path in files:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt") as file:
                key_file |= dict.fromkeys(file.keys(), path.name)
    prefix = f"{base_prefix}."
    keys = {name: name if name in key_file else name.removeprefix(prefix) for name in names}
    found = {name: [key_file[key], key] for name, key in keys.items() if key in key_file}
    return {"model": model, "commit": commit, "keys": found}


def tensors_on_hub(on_hub: dict[str, Any] | None) -> dict[str, StoredTensor]:
    if not on_hub:
        return {}
    files = {
        file: fetch_from_hub(on_hub, file) for file in {file for file, _ in on_hub["keys"].values()}
    }
    tensors = {}
    for name, (file, key) in on_hub["keys"].items():
        with safe_open(files[file], "pt") as opened:
            mapped = opened.get_tensor(key)
        full = StoredSlice(files[file], key, 0, mapped.numel())
        tensors[name] = StoredTensor(tuple(mapped.shape), mapped.dtype, [full])
    return tensors


def fetch_from_hub(on_hub: Mapping[str, Any], file: str) -> Path:
    from huggingface_hub import hf_hub_download

    if first_unsafe_path([file]):
        raise UserError(
            f"the checkpoint names {file} as a file of the hub\nName another checkpoint."
        )
    try:
        return Path(hf_hub_download(on_hub["model"], file, revision=on_hub["commit"]))
    except Exception as error:  # The hub's errors have no common base class.
        raise UserError(
            f"the checkpoint's frozen weights are those of {on_hub['model']} at "
            f"{on_hub['commit']}, which cannot be fetched: {first_line(error)}\n"
            "Check the connection and your access."
        ) from None
