"""Reads and writes the manifest, which lists a checkpoint's contents and their checksums."""

import itertools
import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from dstrain.checkpoint.stored import StoredSlice, StoredTensor
from dstrain.core.errors import UserError
from dstrain.core.files import first_unsafe_path, is_intact, sealed, write_atomically
from dstrain.core.protocols import MODEL
from dstrain.core.run_files import is_file_description, is_identity
from dstrain.core.stripes import Stripes

FORMAT = "dstrain-checkpoint"
VERSION = 2  # It adds striped slices. A checkpoint without any is written as version 1.
MANIFEST = "manifest.json"
ASSETS = "assets"
TENSOR, FLOAT, PAIRS = "$tensor", "$float", "$pairs"
AVERAGE = ".average"  # the suffix of a model's name for the moving average of its weights

_SECTIONS = {"step": int} | dict.fromkeys(("run", "files", "models", "optimizers", "state"), dict)


class Damaged(Exception):
    """Raised with the reason why a checkpoint cannot be used."""


def optimizer_of(model: str) -> str:
    return "optimizer" if model == MODEL else f"{model}.optimizer"


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "version": 2 if _has_stripes(content) else 1, **content}
    write_atomically(folder / MANIFEST, json.dumps(sealed(manifest)))


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError):
        raise Damaged(f"it has no {MANIFEST}") from None
    except OSError as error:
        raise UserError(
            f"cannot read {error.filename}: {error.strerror}\nCheck its permissions."
        ) from None
    except (ValueError, RecursionError):
        raise Damaged(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(f"{MANIFEST} is not dstrain's")
    if isinstance(version := manifest.get("version"), int) and version > VERSION:
        fix = "Upgrade dstrain."
        # It is intact but for that number if one of the known numbers fits its checksum.
        if any(is_intact(manifest | {"version": known}) for known in range(1, VERSION + 1)):
            fix += f" If no later dstrain wrote it, {MANIFEST} is damaged: remove that checkpoint."
        raise UserError(
            f"{folder} has format version {version}, and this dstrain reads up to {VERSION}\n{fix}"
        )
    if not is_intact(manifest):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    del manifest["checksum"]
    # A checksum shows that a manifest is unchanged, but not that dstrain wrote it.
    for key, kind in _SECTIONS.items():
        if not isinstance(manifest.get(key), kind):
            raise Damaged(f"{MANIFEST} has no valid `{key}`")
    parts = (*manifest["models"].values(), *manifest["optimizers"].values())
    if not (
        is_identity(manifest["run"])
        and all(isinstance(part, dict) for part in parts)
        and all(map(is_file_description, manifest["files"].values()))
    ):
        raise Damaged(f"{MANIFEST} is not laid out as dstrain's are")
    if name := first_unsafe_path(manifest["files"]):
        raise Damaged(f"{MANIFEST} names {name}, which leads out of its folder")
    return manifest


def describe_tensor(shape: Sequence[int], dtype: torch.dtype, slices: list[Any]) -> dict[str, Any]:
    """Return a tensor's manifest entry. A slice is [file, key, start, length, stripes?]."""
    return {TENSOR: {"shape": shape, "dtype": str(dtype).removeprefix("torch."), "slices": slices}}


def merge(tree: dict[str, Any], other: dict[str, Any]) -> None:
    """Merge another rank's description into `tree`. Slices are joined; other values are kept."""
    for key, value in other.items():
        if key not in tree:
            tree[key] = value
        elif key == TENSOR:
            tree[key]["slices"] += value["slices"]
        elif isinstance(value, dict):
            merge(tree[key], value)


def decode(node: Any, files: Mapping[str, Path]) -> Any:
    """Return a manifest's tree with each tensor entry replaced by a StoredTensor in `files`."""
    if isinstance(node, list):
        return [decode(item, files) for item in node]
    if not isinstance(node, dict):
        return node
    if FLOAT in node:
        return float(node[FLOAT])
    if PAIRS in node:
        return dict(decode(node[PAIRS], files))
    if TENSOR in node:
        return _stored_tensor(node[TENSOR], files)
    return {key: decode(value, files) for key, value in node.items()}


def _has_stripes(node: Any) -> bool:
    if not isinstance(node, dict):
        return False
    if TENSOR in node:
        return any(len(part) > 4 for part in node[TENSOR]["slices"])
    return any(map(_has_stripes, node.values()))


def _lies_within(stripes: Stripes, count: int, size: int) -> bool:
    is_valid = all(type(n) is int for n in stripes) and 0 < stripes.width <= stripes.stride
    return is_valid and stripes.offset >= 0 and stripes.index(count - 1) < size


def _stored_tensor(description: dict[str, Any], files: Mapping[str, Path]) -> StoredTensor:
    slices = [
        StoredSlice(files[file], key, start, length, *itertools.starmap(Stripes, stripes))
        for file, key, start, length, *stripes in description["slices"]
    ]
    shape, ends = tuple(description["shape"]), Counter[Stripes | None]()
    for part in sorted(slices, key=lambda part: part.start):
        ends[part.stripes] += part.length if part.start == ends[part.stripes] else 0
    for stripes, count in ends.items():
        if stripes and not _lies_within(stripes, count, math.prod(shape)):
            raise Damaged(f"it has the stripes {list(stripes)} in a tensor of the shape {shape}")
    if (covered := ends.total()) != math.prod(shape):
        raise Damaged(f"its slices cover {covered} of the {math.prod(shape)} elements of a tensor")
    dtype = getattr(torch, description["dtype"])
    if not isinstance(dtype, torch.dtype) or any(type(n) is not int or n < 0 for n in shape):
        raise Damaged(f"it has a tensor of the shape {shape} and the dtype {description['dtype']}")
    return StoredTensor(shape, dtype, slices)
