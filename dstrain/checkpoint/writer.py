"""Writes one rank's part of a checkpoint: its tensor files, and a description of them."""

import math
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import save_file

from dstrain.checkpoint.manifest import FLOAT, PAIRS, describe_tensor, merge
from dstrain.checkpoint.stored import TRAINED
from dstrain.core.errors import UserError
from dstrain.core.files import describe_file, flush_to_disk, share_like_other_files
from dstrain.core.protocols import Entry, Slice

_FILE_BYTES = 2**29


class PartWriter:
    """Copies state to host memory to write later. Beyond `max_held_bytes` it writes at once.

    A failed write is kept in `failure`, not raised, because reading state may involve other ranks.
    """

    def __init__(
        self,
        folder: Path,
        rank: int,
        max_held_bytes: int,
        may_write: Callable[[], bool] = lambda: True,
    ) -> None:
        self._may_write = may_write
        self.tree: dict[str, Any] = {}
        self.files: dict[str, dict[str, Any]] = {}
        self.failure: str | None = None
        self._folder, self._rank, self._max_held_bytes = folder, rank, max_held_bytes
        self._held: dict[str, dict[str, torch.Tensor]] = {}
        self._held_bytes = self._file_bytes = self._files_begun = 0
        self._file = ""

    def add(self, entries: Iterable[Entry], file_prefix: str = TRAINED) -> None:
        for path, value in entries:
            # Anything that is not sharded is the same on every rank, so rank 0 stores it.
            if isinstance(value, Slice) or self._rank == 0:
                node = self.tree
                for key in path[:-1]:
                    node = node.setdefault(key, {})
                described = self._describe(value, "/".join(path), file_prefix)
                if isinstance(value, Slice):  # A rank may hold several slices of one tensor.
                    merge(node, {path[-1]: described})
                else:
                    node[path[-1]] = described

    def add_file(self, name: str, content: bytes) -> None:
        self._write(name, lambda path: path.write_bytes(content))

    def write_held(self) -> None:
        while self._held:
            name, tensors = self._held.popitem()
            self._write(name, partial(save_file, tensors))
        self._held_bytes = 0

    def _describe(self, value: Any, key: str, prefix: str) -> Any:
        match value:
            case torch.Tensor():
                full = Slice(tuple(value.shape), 0, value.detach().flatten())
                return self._describe(full, key, prefix)
            case Slice(shape, start, values, stripes, is_copy):
                if is_copy or not len(values):
                    return describe_tensor(shape, values.dtype, [])
                key += f"@{stripes.offset}" if stripes else ""
                part = [self._hold(key, values, prefix), key, start, len(values)]
                return describe_tensor(shape, values.dtype, [[*part, stripes] if stripes else part])
            case dict() if not all(isinstance(name, str) for name in value):
                if all(name is None or np.isscalar(name) for name in value):
                    return {PAIRS: self._describe(list(value.items()), key, prefix)}
                raise UserError(
                    f"{key} has a key that a checkpoint cannot hold\nUse text or numbers as keys."
                )
            case dict():
                return {k: self._describe(item, f"{key}/{k}", prefix) for k, item in value.items()}
            case np.ndarray() | np.generic():
                return self._describe(value.tolist(), key, prefix)
            case list() | tuple() | deque():
                return [self._describe(item, f"{key}/{i}", prefix) for i, item in enumerate(value)]
            case float() if not math.isfinite(value):
                return {FLOAT: str(value)}
            case None | bool() | int() | float() | str():
                return value
        raise UserError(
            f"{key} is a {type(value).__name__}, which a checkpoint cannot hold\n"
            "Return only JSON values and tensors from state_dict."
        )

    def _hold(self, key: str, values: torch.Tensor, file_prefix: str) -> str:
        if self._file_bytes + values.nbytes > _FILE_BYTES or not self._file.startswith(file_prefix):
            if self._held_bytes + _FILE_BYTES > self._max_held_bytes:
                self.write_held()
            self._file = f"{file_prefix}-{self._rank:05}-{self._files_begun:03}.safetensors"
            self._files_begun, self._file_bytes = self._files_begun + 1, 0
        self._held.setdefault(self._file, {})[key] = values.to("cpu", copy=True)
        self._held_bytes += values.nbytes
        self._file_bytes += values.nbytes
        return self._file

    def _write(self, name: str, write: Callable[[Path], object]) -> None:
        if not self._may_write():
            self.failure = f"{self._folder.parent} is no longer this run's"
        if self.failure:
            return
        path = self._folder / name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            write(path)
            share_like_other_files(path)
            flush_to_disk(path)
            self.files[name] = describe_file(path)
        except (OSError, SafetensorError) as error:
            cause = getattr(error, "strerror", error)
            self.failure = f"rank {self._rank} cannot write {name}: {cause}"
