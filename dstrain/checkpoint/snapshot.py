"""Converts a checkpoint's state to a dict of full tensors or to bytes, without pickle."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
import torch.distributed as dist
from torch import Tensor

from dstrain.checkpoint.manifest import TENSOR, write_manifest
from dstrain.checkpoint.stored import FROZEN
from dstrain.checkpoint.writer import PartWriter
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.protocols import Entry, Slice
from dstrain.core.stripes import Stripes

VERSION = 1  # of a state in memory, whose tensors are all whole
_TREE = "tree"


def gather_full(part: Slice, ranks: Ranks) -> Tensor:
    """Return the full tensor on the CPU from every rank's slice. Every rank must call this."""
    full = part.values.new_zeros(part.shape, device=ranks.device)
    stripes = part.stripes or Stripes(0, max(1, full.numel()), max(1, full.numel()))
    if not part.is_copy:
        for place, own in stripes.views(full.view(-1), 0, part.values, part.start):
            place.copy_(own)
    dist.all_reduce(full)
    return full.cpu()


def gather_tree(entries: Iterable[Entry], ranks: Ranks) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    for (*parents, key), value in entries:
        node = tree
        for parent in parents:
            node = node.setdefault(parent, {})
        node[key] = gather_full(value, ranks) if isinstance(value, Slice) else _copied(value)
    return tree


def write_checkpoint(state: Mapping[str, Any], folder: Path) -> None:
    if not isinstance(state, Mapping) or state.get("version", VERSION + 1) > VERSION:
        raise UserError("this is not a state that this dstrain made\nTake it from state_dict().")
    writer = PartWriter(folder, rank=0, max_held_bytes=0)
    writer.add(((key,), state.get(key, {})) for key in ("models", "optimizers", "state"))
    for model, frozen in state[FROZEN].get("models", {}).items():
        for name, tensor in frozen["parameters"].items():
            writer.add([(("models", model, "parameters", name), tensor)], FROZEN)
    writer.write_held()
    if writer.failure:
        raise UserError(f"{writer.failure}\nFree some space in {folder.parent}.")
    head = {"step": state["step"], "run": state["run"], "files": writer.files}
    write_manifest(folder, head | writer.tree)


def to_bytes(state: Mapping[str, Any]) -> bytes:
    """Serialise a state as safetensors, with its JSON structure in one extra tensor."""
    tensors: dict[str, Tensor] = {}

    def encode(tensor: Any) -> Any:
        if not isinstance(tensor, Tensor):  # NumPy's values, or a deque
            return tensor.tolist() if hasattr(tensor, "tolist") else list(tensor)
        tensors[key := str(len(tensors))] = tensor.contiguous()
        return {TENSOR: key}

    text = json.dumps(state, default=encode).encode()
    tensors[_TREE] = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    return safetensors.torch.save(tensors)


def from_bytes(content: bytes) -> dict[str, Any]:
    try:
        tensors = safetensors.torch.load(content)
        text = tensors[_TREE].numpy().tobytes()
    except (safetensors.SafetensorError, KeyError):
        raise UserError(
            "these bytes are not a Trainer's state\nTake them from to_bytes()."
        ) from None
    return dict(json.loads(text, object_hook=lambda node: tensors.get(node.get(TENSOR, ""), node)))


def _copied(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.detach().to("cpu", copy=True)
    if isinstance(value, dict):
        return {key: _copied(item) for key, item in value.items()}
    return list(map(_copied, value)) if isinstance(value, list | tuple) else value
