"""The manifest: the one file that says what a checkpoint holds, and that it is whole."""

import json
import math
from pathlib import Path
from typing import Any

import torch

from dstrain.checkpoint.stored import StoredSlice, StoredTensor
from dstrain.errors import UserError
from dstrain.files import fingerprint, write_atomically
from dstrain.protocols import MODEL

FORMAT = "dstrain-checkpoint"
VERSION = 1
MANIFEST = "manifest.json"
ASSETS = "assets"
TENSOR, FLOAT, PAIRS = "$tensor", "$float", "$pairs"
AVERAGE = ".average"  # after a model's name, for the moving average of its weights


class Damaged(Exception):
    """Why a checkpoint cannot be used."""


def optimizer_of(model: str) -> str:
    return "optimizer" if model == MODEL else f"{model}.optimizer"


def write_manifest(folder: Path, content: dict[str, Any]) -> None:
    manifest = {"format": FORMAT, "version": VERSION, **content}
    write_atomically(folder / MANIFEST, json.dumps(manifest | {"checksum": fingerprint(manifest)}))


def read_manifest(folder: Path) -> dict[str, Any]:
    try:
        manifest = json.loads((folder / MANIFEST).read_bytes())
    except FileNotFoundError:
        raise Damaged(f"it has no {MANIFEST}") from None
    except OSError as error:
        raise UserError(
            f"cannot read {error.filename}: {error.strerror}\nCheck its permissions."
        ) from None
    except ValueError:
        raise Damaged(f"{MANIFEST} is not valid JSON") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise Damaged(f"{MANIFEST} is not dstrain's")
    if isinstance(version := manifest.get("version"), int) and version > VERSION:
        raise UserError(
            f"{folder} has format version {version}, and this dstrain reads up to {VERSION}\n"
            "Upgrade dstrain."
        )
    if manifest.pop("checksum", None) != fingerprint(manifest):
        raise Damaged(f"{MANIFEST} does not match its checksum")
    return manifest


def describe_tensor(
    shape: tuple[int, ...], dtype: torch.dtype, slices: list[Any]
) -> dict[str, Any]:
    """Each slice is [file, key, start, length]."""
    return {TENSOR: {"shape": shape, "dtype": str(dtype).removeprefix("torch."), "slices": slices}}


def merge(tree: dict[str, Any], other: dict[str, Any]) -> None:
    """Add another rank's description. Slices add up; of anything else, the first stays."""
    for key, value in other.items():
        if key not in tree:
            tree[key] = value
        elif key == TENSOR:
            tree[key]["slices"] += value["slices"]
        elif isinstance(value, dict):
            merge(tree[key], value)


def decode(node: Any, folder: Path) -> Any:
    """A described tree, with a StoredTensor in the place of each tensor."""
    if isinstance(node, list):
        return [decode(item, folder) for item in node]
    if not isinstance(node, dict):
        return node
    if FLOAT in node:
        return float(node[FLOAT])
    if PAIRS in node:
        return dict(decode(node[PAIRS], folder))
    if TENSOR in node:
        return _stored_tensor(node[TENSOR], folder)
    return {key: decode(value, folder) for key, value in node.items()}


def _stored_tensor(description: dict[str, Any], folder: Path) -> StoredTensor:
    slices = [StoredSlice(folder / file, *rest) for file, *rest in description["slices"]]
    shape, covered = tuple(description["shape"]), 0
    for part in sorted(slices, key=lambda part: part.start):
        covered += part.length if part.start == covered else 0
    if covered != math.prod(shape):
        raise Damaged(f"its slices cover {covered} of the {math.prod(shape)} elements of a tensor")
    return StoredTensor(shape, getattr(torch, description["dtype"]), slices)
