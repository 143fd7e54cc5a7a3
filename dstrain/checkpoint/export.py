"""A checkpoint as a Hugging Face folder, made one shard at a time and without DeepSpeed."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from dstrain.checkpoint.manifest import Damaged
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.shelf import locate
from dstrain.checkpoint.stored import StoredTensor
from dstrain.errors import UserError
from dstrain.files import flush_to_disk, share_like_other_files

DEFAULT_SHARD_BYTES = 2 * 10**9
_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
_Shard = dict[str, tuple[StoredTensor, torch.dtype]]


def export(
    checkpoint: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
) -> None:
    """Write the model in a checkpoint as a folder that `from_pretrained` loads.

    `checkpoint` may also be a run's output folder, or its `latest` or `best` pointer. `dtype` is
    fp32, bf16 or fp16; by default it is the precision that the run trained in.
    """
    folder = Path(output_dir)
    if dtype not in (None, *_DTYPE_NAMES, *_DTYPE_NAMES.values()):
        raise UserError(f"--dtype {dtype} is not known\nChoose from {', '.join(_DTYPE_NAMES)}.")
    if (folder / "config.json").exists() or any(folder.glob("*.safetensors")):
        raise UserError(f"{folder} already holds a model\nExport to another folder.")
    write_model(open_verified(Path(checkpoint)), folder, dtype, max_shard_bytes)


def open_verified(path: Path) -> Checkpoint:
    folder = locate(path)
    try:
        checkpoint = Checkpoint(folder)
        checkpoint.verify()
    except Damaged as damage:
        raise UserError(f"{folder} is not a whole checkpoint: {damage}\nName another.") from None
    return checkpoint


def write_model(
    checkpoint: Checkpoint,
    folder: Path,
    dtype: str | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
) -> None:
    """Replace the model in `folder`. Until the new one is whole, there is no config.json."""
    precision = dtype or checkpoint.run["precision"]
    dtype_name = _DTYPE_NAMES.get(precision, precision)
    draft = folder / ".export.partial"
    try:
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(parents=True)
        _write_weights(checkpoint.whole_model(), draft, getattr(torch, dtype_name), max_shard_bytes)
        for name, content in checkpoint.assets():
            (draft / name).parent.mkdir(exist_ok=True)
            (draft / name).write_bytes(content)
        config = json.loads((draft / "config.json").read_text())
        (draft / "config.json").write_text(
            json.dumps(_with_dtype(config, dtype_name), indent=2) + "\n"
        )
        _move_in(draft, folder)
    except (OSError, SafetensorError) as error:
        raise UserError(
            f"cannot write the model to {folder}: {getattr(error, 'strerror', error)}\n"
            f"{checkpoint.folder} is whole. Free some space or mend the permissions, and run again."
        ) from None
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def _write_weights(model: dict[str, Any], folder: Path, dtype: torch.dtype, max_bytes: int) -> None:
    tensors: _Shard = {name: (stored, dtype) for name, stored in model["parameters"].items()}
    tensors |= {name: (stored, stored.dtype) for name, stored in model["buffers"].items()}
    shards = list(_in_shards(tensors, max_bytes))
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors"
            if len(shards) > 1
            else "model.safetensors"
        )
        weights = {name: stored.read_whole(wanted) for name, (stored, wanted) in shard.items()}
        save_file(weights, folder / file, metadata={"format": "pt"})
        del weights  # before the next shard is read
        share_like_other_files(folder / file)
        homes |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        total = sum(stored.numel * wanted.itemsize for stored, wanted in tensors.values())
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _in_shards(tensors: _Shard, max_bytes: int) -> Iterator[_Shard]:
    shard: _Shard = {}
    size = 0
    for name, (stored, dtype) in sorted(tensors.items()):
        if shard and size + stored.numel * dtype.itemsize > max_bytes:
            yield shard
            shard, size = {}, 0
        shard[name] = (stored, dtype)
        size += stored.numel * dtype.itemsize
    yield shard


def _with_dtype(config: dict[str, Any], dtype: str) -> dict[str, Any]:
    parts = {
        key: part for key, part in config.items() if isinstance(part, dict) and "model_type" in part
    }
    return (
        config | {key: _with_dtype(part, dtype) for key, part in parts.items()} | {"dtype": dtype}
    )


def _move_in(draft: Path, folder: Path) -> None:
    (folder / "config.json").unlink(missing_ok=True)
    for old in folder.iterdir():
        if _WEIGHTS.fullmatch(old.name):
            old.unlink()
    for file in sorted(
        filter(Path.is_file, draft.rglob("*")), key=lambda file: file.name == "config.json"
    ):
        target = folder / file.relative_to(draft)
        target.parent.mkdir(exist_ok=True)
        flush_to_disk(file)
        file.replace(target)
