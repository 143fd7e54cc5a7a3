"""Tell one experiment from another, so that a rerun resumes and a changed one does not."""

import contextlib
import functools
import inspect
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import xxhash
from torch import nn

from dstrain.workflows.trainer.custom.batches import map_tensors
from dstrain.workflows.trainer.custom.splits import Split

_EXAMPLES_HASHED = 4
_DEEPEST = 4
_PLAIN = (bool, int, float, str, type(None))


def data_fingerprint(splits: Sequence[Split]) -> str:
    """Hash the sizes, the tensors of a few examples, and a user's sampler's first batch."""
    digest = xxhash.xxh3_64()

    def add(tensor: torch.Tensor) -> None:
        digest.update(tensor.detach().cpu().double().contiguous().numpy().tobytes())

    for split in splits:
        digest.update(repr((split.name, split.is_indexed and split.length)).encode())
        if split.is_indexed:
            for index in np.linspace(0, len(split.data) - 1, _EXAMPLES_HASHED, dtype=int):
                map_tensors(add, split.fetch([int(index)], seed=0, epoch=0))
        if split.batch_sampler:
            digest.update(repr(list(map(int, next(split.steps(0, 0, 1))))).encode())
    return digest.hexdigest()


def described(part: Any, depth: int = 0) -> Any:
    """Return as JSON the code and the plain settings of a model, a loss or a factory."""
    if isinstance(part, _PLAIN):
        return part
    if depth > _DEEPEST:
        return None
    deeper = functools.partial(described, depth=depth + 1)
    if isinstance(part, Mapping):
        return {str(key): deeper(value) for key, value in part.items()}
    if isinstance(part, list | tuple):
        return list(map(deeper, part))
    if isinstance(part, functools.partial):
        return deeper([part.func, part.args, part.keywords])
    if isinstance(part, torch.Tensor):
        return part.flatten()[:1000].tolist()
    if inspect.isfunction(part) and not _is_a_librarys(part):
        with contextlib.suppress(ValueError):  # A variable may not be set yet.
            seen = inspect.getclosurevars(part)
            values = {**seen.globals, **seen.nonlocals}
            return [_source(part), deeper(part.__defaults__), _plain(values)]
    if inspect.isroutine(part) or isinstance(part, type):
        return _source(part)
    parts = list(part.modules()) if isinstance(part, nn.Module) else [part]
    sources = [_source(kind) for kind in dict.fromkeys(map(type, parts))]
    # A model's weights are left out: unseeded, they would differ each time. A loss has none.
    is_loss = isinstance(part, nn.Module) and not any(True for _ in part.parameters())
    tensors = dict(part.named_buffers()) if is_loss else {}
    return [sources, [_plain(getattr(one, "__dict__", {})) for one in parts], deeper(tensors)]


def _plain(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return the plain values, except those like `rank` and `device` that vary with the layout."""
    layouts = ("training", "rank", "local_rank", "world_size", "device")
    return {
        name: value
        for name, value in values.items()
        if isinstance(value, _PLAIN) and name not in layouts and not name.startswith("_")
    }


def _is_a_librarys(thing: Any) -> bool:
    return (getattr(thing, "__module__", None) or "").startswith(("torch.", "transformers."))


def _source(thing: Any) -> str:
    if not _is_a_librarys(thing):
        with contextlib.suppress(OSError, TypeError):  # It was typed at a prompt, or is built in.
            return inspect.getsource(thing)
    return str(getattr(thing, "__qualname__", ""))
