"""A checkpoint as a Hugging Face folder, made one shard at a time and without DeepSpeed."""

import filecmp
import fnmatch
import json
import os
import re
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from dstrain.checkpoint.adapter import (
    ADAPTED_CONFIG,
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    adapter_weights,
    merged_buffers,
    merged_weights,
)
from dstrain.checkpoint.card import CARD, is_written_by_hand, model_card
from dstrain.checkpoint.casting import cast_weights, check_statistics
from dstrain.checkpoint.manifest import Damaged
from dstrain.checkpoint.reader import Checkpoint
from dstrain.checkpoint.store import locate
from dstrain.checkpoint.stored import LazyTensor
from dstrain.core.errors import UserError
from dstrain.core.files import flush_to_disk, remove, share_like_other_files

DEFAULT_SHARD_BYTES = 2 * 10**9
_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
TOKENIZER_FILES = (
    *("tokenizer*.json", "*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.codes", "*vocab*.json"),
    *("*vocab*.txt", "merges.txt", "tekken.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "tokenization_*.py"),
)
# Libraries find these by their names, and read them if they are there.
_READ_WITH_THE_MODEL = (
    *(*TOKENIZER_FILES, "generation_config.json", "*processor_config.json", "chat_template.json"),
    *("additional_chat_templates/*", ADAPTER_WEIGHTS, ADAPTED_CONFIG),
)
_Shard = dict[str, LazyTensor]
# An export writes these last, in this order, so a folder that has its last is whole.
_MARKS = ("model.safetensors", "model.safetensors.index.json", "config.json", ADAPTER_CONFIG)


def export(
    checkpoint: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    merge: bool = False,
) -> None:
    """Write the model in a checkpoint as a folder that `from_pretrained` loads.

    `checkpoint` may also be a run's output folder, or its `latest` or `best` pointer. `dtype` is
    fp32, bf16 or fp16; by default it is the precision that the run trained in. Of a LoRA run it
    writes the adapter, or with `merge` the whole model with the adapter added in.
    """
    folder = Path(output_dir)
    if dtype not in (None, *_DTYPE_NAMES, *_DTYPE_NAMES.values()):
        raise UserError(f"--dtype {dtype} is not known\nChoose from {', '.join(_DTYPE_NAMES)}.")
    if holds_model(folder) or any(folder.glob("*.safetensors")):
        raise UserError(f"{folder} already holds a model\nExport to another folder.")
    opened = open_verified(Path(checkpoint))
    if merge and not opened.has_adapter:
        raise UserError(f"{opened.folder} has no adapter to merge\nLeave --merge out.")
    for name, content in opened.assets():
        if (
            name.endswith(".py")
            and (folder / name).is_file()
            and (folder / name).read_bytes() != content
        ):
            raise UserError(
                f"the model's own {name} would replace {folder / name}\nExport to another folder."
            )
    write_model(opened, folder, dtype, max_shard_bytes, merge)


def holds_model(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _MARKS)


def is_part_of_a_model(name: str) -> bool:
    """Whether a file of this name, left from another model, could be loaded by mistake."""
    patterns = (*_MARKS, *_READ_WITH_THE_MODEL)
    is_named_so = any(
        fnmatch.fnmatchcase(name, one) and name.count("/") == one.count("/") for one in patterns
    )
    return is_named_so or bool(_WEIGHTS.fullmatch(name))


def may_replace(name: str) -> bool:
    """Whether an export's file replaces one of that name. The source's LICENSE, say, does not."""
    return is_part_of_a_model(name) or name == CARD or name.endswith(".py")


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
    merge: bool = False,
    check_folder: Callable[[], None] = lambda: None,
) -> list[str]:
    """Replace the model in `folder`, and return the names of its files, the card aside."""
    precision = dtype or checkpoint.run["precision"]
    dtype_name = _DTYPE_NAMES.get(precision, precision)
    # A name of its own, in case the folder is given to another run meanwhile.
    draft = folder / f".export-{secrets.token_hex(4)}.partial"
    try:
        for earlier in folder.glob(".export*.partial"):
            remove(earlier)
        draft.mkdir(parents=True)
        for name, content in checkpoint.assets():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        if is_adapter := checkpoint.has_adapter and not merge:
            _write_adapter(checkpoint.averaged_model(), draft, dtype_name)
        else:
            _write_whole(checkpoint, draft, dtype_name, max_shard_bytes)
        names = [file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file()]
        if not is_written_by_hand(folder / CARD):
            card = model_card(checkpoint.run, checkpoint.step, is_adapter, _config_in(draft))
            (draft / CARD).write_text(card, encoding="utf-8")
        check_folder()
        return sorted(set(names) - _move_in(draft, folder))
    except (OSError, SafetensorError) as error:
        check_folder()
        raise UserError(
            f"cannot write the model to {folder}: {getattr(error, 'strerror', error)}\n"
            f"{checkpoint.folder} is whole. Free some space or fix the permissions, and run again."
        ) from None
    finally:
        remove(draft)


def _config_in(folder: Path) -> dict[str, Any]:
    files = (folder / name for name in ("config.json", ADAPTED_CONFIG))
    return next((json.loads(file.read_bytes()) for file in files if file.exists()), {})


def _write_adapter(model: dict[str, Any], folder: Path, dtype_name: str) -> None:
    (folder / "config.json").rename(folder / ADAPTED_CONFIG)
    cast = cast_weights(adapter_weights(model), getattr(torch, dtype_name))
    weights = {key: weight.read_full() for key, weight in cast.items()}
    save_file(weights, folder / ADAPTER_WEIGHTS, metadata={"format": "pt"})
    share_like_other_files(folder / ADAPTER_WEIGHTS)


def _write_whole(checkpoint: Checkpoint, folder: Path, dtype_name: str, max_bytes: int) -> None:
    (folder / ADAPTER_CONFIG).unlink(missing_ok=True)
    model, dtype = checkpoint.all_models(), getattr(torch, dtype_name)
    weights, is_untied = model["parameters"], False
    if "adapter" in model:
        weights, is_untied = merged_weights(model)
        model["buffers"] = merged_buffers(model)
    check_statistics(model["buffers"])
    tensors: _Shard = dict(sorted((cast_weights(weights, dtype) | model["buffers"]).items()))
    if (folder / "config.json").exists():
        _update_config(folder / "config.json", dtype_name, is_untied)
    else:  # a plain module, which loads no ties of itself
        tensors |= {alias: tensors[first] for alias, first in model["aliases"].items()}
    if checkpoint.has_source_model:  # a Trainer's module keeps its names
        from dstrain.checkpoint.weights import as_published  # transformers is slow to import

        tensors = as_published(tensors, model, folder)
    _write_shards(tensors, folder, max_bytes)


def _update_config(file: Path, dtype_name: str, is_untied: bool) -> None:
    config = json.loads(file.read_bytes())
    # To T5 the key means something else, and it finds an untied head by itself.
    untying = (
        {"tie_word_embeddings": False} if is_untied and not config.get("is_encoder_decoder") else {}
    )
    file.write_text(json.dumps(_changed(config, {"dtype": dtype_name} | untying), indent=2) + "\n")


def _write_shards(tensors: _Shard, folder: Path, max_bytes: int) -> None:
    shards = list(_in_shards(tensors, max_bytes))
    homes: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = (
            f"model-{number:05}-of-{len(shards):05}.safetensors"
            if len(shards) > 1
            else "model.safetensors"
        )
        weights = {name: tensor.read_full() for name, tensor in shard.items()}
        save_file(weights, folder / file, metadata={"format": "pt"})
        del weights  # before the next shard is read
        share_like_other_files(folder / file)
        homes |= dict.fromkeys(shard, file)
    if len(shards) > 1:
        total = sum(tensor.nbytes for tensor in tensors.values())
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _in_shards(tensors: _Shard, max_bytes: int) -> Iterator[_Shard]:
    shard: _Shard = {}
    size = 0
    for name, tensor in tensors.items():
        if shard and size + tensor.nbytes > max_bytes:
            yield shard
            shard, size = {}, 0
        shard[name] = tensor
        size += tensor.nbytes
    yield shard


def _changed(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """The configs of a composite model's parts are changed too."""
    parts = {
        key: part for key, part in config.items() if isinstance(part, dict) and "model_type" in part
    }
    return config | {key: _changed(part, changes) for key, part in parts.items()} | changes


def _turn(file: Path) -> int:
    return _MARKS.index(file.name) if file.name in _MARKS else -1


def _move_in(draft: Path, folder: Path) -> set[str]:
    """Return the names of the files that stay behind, because the user has their own."""
    left = set()
    for mark in _MARKS:
        (folder / mark).unlink(missing_ok=True)
    for old in folder.iterdir():
        if _WEIGHTS.fullmatch(old.name):
            old.unlink()
    for file in sorted(filter(Path.is_file, draft.rglob("*")), key=_turn):
        name = file.relative_to(draft).as_posix()
        target = folder / name
        if target.exists() and not may_replace(name):
            left |= set() if filecmp.cmp(file, target, shallow=False) else {name}
            continue
        if target.parent != folder and not target.parent.resolve().is_relative_to(folder.resolve()):
            raise UserError(
                f"{target.parent} leads out of {folder}\nRemove that link, and run again."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        flush_to_disk(file)
        file.replace(target)
    return left
