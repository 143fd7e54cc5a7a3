"""Exports a checkpoint as a Hugging Face folder, one shard at a time and without DeepSpeed."""

import filecmp
import fnmatch
import json
import os
import re
import secrets
from collections.abc import Callable
from dataclasses import dataclass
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
from dstrain.checkpoint.reader import Checkpoint, open_checkpoint
from dstrain.checkpoint.store import locate
from dstrain.checkpoint.stored import LazyTensor
from dstrain.config.quantisation import QUANTISATION_CONFIG
from dstrain.core.errors import UserError
from dstrain.core.files import flush_to_disk, remove, share_like_other_files

DEFAULT_SHARD_BYTES = 2 * 10**9
_DTYPE_NAMES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}
_BASES = ("dequantised", "dequantized", "original")
_WEIGHTS = re.compile(r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?")
TOKENIZER_FILES = (
    *("tokenizer*.json", "*.model", "*.model.v*", "*.tiktoken", "*.spm", "*.codes", "*vocab*.json"),
    *("*vocab*.txt", "merges.txt", "tekken.json", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.jinja", "tokenization_*.py"),
)
# Libraries find these by their names, and read them if they are there.
_READ_WITH_THE_MODEL = (
    *(*TOKENIZER_FILES, "generation_config.json", "*processor_config.json", "chat_template.json"),
    *("additional_chat_templates/*", ADAPTER_WEIGHTS, ADAPTED_CONFIG, QUANTISATION_CONFIG),
)
_Shard = dict[str, LazyTensor]
# An export writes these last, in this order, so a folder with the last one is complete.
_MARKERS = ("model.safetensors", "model.safetensors.index.json", "config.json", ADAPTER_CONFIG)


def export(
    checkpoint: str | os.PathLike[str],
    output_dir: str | os.PathLike[str],
    *,
    dtype: str | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    merge: bool = False,
    merge_into: str | None = None,
    base_model: str | os.PathLike[str] | None = None,
) -> None:
    """Write the model in a checkpoint as a folder that `from_pretrained` loads.

    It runs in one process, and needs neither DeepSpeed nor a GPU.

    Args:
        checkpoint: A checkpoint, a run's output folder, or its `latest` or `best` pointer. It may
            be a Hugging Face Trainer's, with or without DeepSpeed's files.
        output_dir: The folder to write. It must not hold a model already.
        dtype: "fp32", "bf16" or "fp16". The default is the precision that the run trained in.
        max_shard_bytes: The size above which the weights are split into several files.
        merge: For a LoRA run, write the merged model instead of the adapter. It is never quantised.
        merge_into: For a QLoRA run, "dequantised" (the default) merges into the weights that the
            adapter was trained on, and "original" into those from before they were quantised.
        base_model: For QLoRA or a Trainer's adapter, the base model's folder, if it has moved.

    Raises:
        UserError: If the input is wrong or damaged. The message names the cause and the fix.

    Example:
        >>> dstrain.export("runs/my-run/best", "my-model", dtype="bf16")
    """
    folder = Path(output_dir)
    if dtype not in (None, *_DTYPE_NAMES, *_DTYPE_NAMES.values()):
        raise UserError(f"--dtype {dtype} is not known\nChoose from {', '.join(_DTYPE_NAMES)}.")
    if holds_model(folder) or any(folder.glob("*.safetensors")):
        raise UserError(f"{folder} already holds a model\nExport to another folder.")
    opened = open_verified(Path(checkpoint))
    if merge and not opened.has_adapter:
        raise UserError(f"{opened.folder} has no adapter to merge\nLeave --merge out.")
    base = _chosen_base(opened, merge, merge_into, base_model)
    if merge:
        opened.merge_into(base.folder)
    for name, content in opened.assets():
        file = folder / name
        if name.endswith(".py") and file.is_file() and file.read_bytes() != content:
            raise UserError(
                f"the model's own {name} would replace {file}\nExport to another folder."
            )
    write_model(opened, folder, dtype, max_shard_bytes, base if merge else None)


@dataclass(frozen=True)
class MergeBase:
    """Says what to merge an adapter into, where a checkpoint only refers to its base."""

    is_original: bool = False
    folder: Path | None = None


def _chosen_base(checkpoint: Checkpoint, merge: bool, kind: str | None, folder: Any) -> MergeBase:
    if kind not in (None, *_BASES):
        raise UserError(f"--merge_into {kind} is not known\nChoose dequantised or original.")
    base = checkpoint.model().get("base", {}) if checkpoint.has_adapter else {}
    for flag, is_given, applies in (
        ("--merge_into", kind, base.get("quantisation")),
        ("--base_model", folder, base or checkpoint.is_imported),
    ):
        if is_given and not merge:
            raise UserError(f"{flag} is for --merge\nAdd that, or leave it out.")
        if is_given and not applies:
            raise UserError(
                f"{flag} is for an adapter that was trained on a quantised base, and that of "
                f"{checkpoint.folder} was not\nLeave it out."
            )
    return MergeBase(kind == "original", Path(folder).expanduser() if folder else None)


def holds_model(folder: Path) -> bool:
    return any((folder / marker).exists() for marker in _MARKERS)


def is_part_of_a_model(name: str) -> bool:
    """Return whether a file of this name, left from another model, could be loaded by mistake."""
    patterns = (p for p in (*_MARKERS, *_READ_WITH_THE_MODEL) if p.count("/") == name.count("/"))
    return any(fnmatch.fnmatchcase(name, p) for p in patterns) or bool(_WEIGHTS.fullmatch(name))


def may_replace(name: str) -> bool:
    """Return whether an export may overwrite a file of this name. A LICENSE, say, is kept."""
    return is_part_of_a_model(name) or name == CARD or name.endswith(".py")


def open_verified(path: Path) -> Checkpoint:
    folder = locate(path)
    try:
        checkpoint = open_checkpoint(folder)
        checkpoint.verify()
    except Damaged as damage:
        raise UserError(f"{folder} is not a whole checkpoint: {damage}\nName another.") from None
    return checkpoint


def write_model(
    checkpoint: Checkpoint,
    folder: Path,
    dtype: str | None = None,
    max_shard_bytes: int = DEFAULT_SHARD_BYTES,
    merge: MergeBase | None = None,
    check_folder: Callable[[], None] = lambda: None,
) -> list[str]:
    """Replace the model in `folder`, and return the names of its files, except the model card."""
    precision = dtype or checkpoint.run["precision"]
    dtype_name = _DTYPE_NAMES.get(precision, precision)
    # The name is unique, in case another run takes over the folder meanwhile.
    draft = folder / f".export-{secrets.token_hex(4)}.partial"
    try:
        for earlier in folder.glob(".export*.partial"):
            remove(earlier)
        draft.mkdir(parents=True)
        for name, content in checkpoint.assets():
            (draft / name).parent.mkdir(parents=True, exist_ok=True)
            (draft / name).write_bytes(content)
        if is_adapter := checkpoint.has_adapter and not merge:
            for file in draft.glob("config.json"):
                file.rename(draft / ADAPTED_CONFIG)
            weights = adapter_weights(checkpoint.averaged_model())
            _save(cast_weights(weights, getattr(torch, dtype_name)), draft / ADAPTER_WEIGHTS)
        else:
            _write_full_model(checkpoint, draft, dtype_name, max_shard_bytes, merge or MergeBase())
        names = [file.relative_to(draft).as_posix() for file in draft.rglob("*") if file.is_file()]
        if not (checkpoint.is_imported or is_written_by_hand(folder / CARD)):
            configs = filter(Path.exists, (draft / "config.json", draft / ADAPTED_CONFIG))
            config = next((json.loads(file.read_bytes()) for file in configs), None)
            card = model_card(checkpoint.run, checkpoint.step, is_adapter, config)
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


def _write_full_model(
    checkpoint: Checkpoint, folder: Path, dtype_name: str, max_bytes: int, merge: MergeBase
) -> None:
    for name in (ADAPTER_CONFIG, QUANTISATION_CONFIG):
        (folder / name).unlink(missing_ok=True)
    model, dtype = checkpoint.all_models(), getattr(torch, dtype_name)
    if "base" in model:
        from dstrain.checkpoint.base.referring import base_weights  # transformers is slow to import
        from dstrain.checkpoint.weights import meta_model

        base = base_weights(
            model["base"], meta_model(model, folder), merge.is_original, merge.folder
        )
        model["parameters"] = base | model["parameters"]
    weights, is_untied = model["parameters"], False
    if "adapter" in model:
        weights, is_untied = merged_weights(model)
        model["buffers"] = merged_buffers(model)
    check_statistics(model["buffers"])
    tensors: _Shard = dict(sorted((cast_weights(weights, dtype) | model["buffers"]).items()))
    if (folder / "config.json").exists():
        _update_config(folder / "config.json", dtype_name, is_untied)
    else:  # A plain module's load_state_dict needs tied weights under every name.
        tensors |= {alias: tensors[first] for alias, first in model["aliases"].items()}
    if checkpoint.has_source_model:  # A Trainer's module keeps its own names.
        from dstrain.checkpoint.weights import as_published  # transformers is slow to import

        tensors = as_published(tensors, model, folder)
    _write_shards(tensors, folder, max_bytes)


def _update_config(file: Path, dtype_name: str, is_untied: bool) -> None:
    config = json.loads(file.read_bytes())
    changes: dict[str, Any] = {"dtype": dtype_name}
    # T5 gives this key another meaning, and detects an untied head by itself.
    if is_untied and not config.get("is_encoder_decoder"):
        changes["tie_word_embeddings"] = False
    file.write_text(json.dumps(_with_changes(config, changes), indent=2) + "\n")


def _save(shard: _Shard, file: Path) -> None:
    save_file({name: lazy.read_full() for name, lazy in shard.items()}, file, {"format": "pt"})
    share_like_other_files(file)


def _write_shards(tensors: _Shard, folder: Path, max_bytes: int) -> None:
    shards: list[_Shard] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if shards[-1] and size + tensor.nbytes > max_bytes:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        _save(tensors, folder / "model.safetensors")
        return
    weight_map: dict[str, str] = {}
    for number, shard in enumerate(shards, start=1):
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _save(shard, folder / file)
        weight_map |= dict.fromkeys(shard, file)
    total = sum(tensor.nbytes for tensor in tensors.values())
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2) + "\n")


def _with_changes(config: dict[str, Any], changes: dict[str, Any]) -> dict[str, Any]:
    """Return the config with the changes applied, also to a composite model's sub-configs."""
    nested = [key for key, sub in config.items() if isinstance(sub, dict) and "model_type" in sub]
    return config | {key: _with_changes(config[key], changes) for key in nested} | changes


def _move_in(draft: Path, folder: Path) -> set[str]:
    """Move the draft's files into `folder`. Return those skipped because the user's own differ."""
    skipped, order = set(), {marker: index for index, marker in enumerate(_MARKERS)}
    for marker in _MARKERS:
        (folder / marker).unlink(missing_ok=True)
    for old in folder.iterdir():
        if _WEIGHTS.fullmatch(old.name):
            old.unlink()
    for file in sorted(filter(Path.is_file, draft.rglob("*")), key=lambda f: order.get(f.name, -1)):
        name = file.relative_to(draft).as_posix()
        target = folder / name
        if target.exists() and not may_replace(name):
            if not filecmp.cmp(file, target, shallow=False):
                skipped.add(name)
            continue
        if target.parent != folder and not target.parent.resolve().is_relative_to(folder.resolve()):
            raise UserError(
                f"{target.parent} leads out of {folder}\nRemove that link, and run again."
            )
        target.parent.mkdir(parents=True, exist_ok=True)
        flush_to_disk(file)
        file.replace(target)
    return skipped
