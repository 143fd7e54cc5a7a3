"""A user's data set, and which of its examples make each step."""

import inspect
import itertools
import multiprocessing
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch.utils import data as torch_data
from torch.utils._pytree import tree_leaves

from dstrain.core.errors import UserError, suggest
from dstrain.core.logs.messages import notice
from dstrain.core.seeding import seed_everything
from dstrain.data.order import permutation

_LOADER_OPTIONS = (
    *("num_workers", "pin_memory", "prefetch_factor", "timeout"),
    *("worker_init_fn", "multiprocessing_context"),
)


@dataclass(frozen=True)
class Split:
    name: str
    data: Any
    collate: Callable[[list[Any]], Any] = torch_data.default_collate
    shuffle: bool = False
    batch_size: int | None = None  # It is set if the data brings its own.
    batch_sampler: Iterable[list[int]] | None = None  # It comes from the user's DataLoader.
    loader_options: Mapping[str, Any] = field(default_factory=dict)
    counted: int | None = None  # The number of examples in an iterable that has no length.

    @classmethod
    def of(cls, name: str, data: Any, options: Mapping[str, Any], is_training: bool) -> "Split":
        if type(data) is tuple and data and all(hasattr(part, "shape") for part in data):
            if len(set(map(len, data))) > 1:
                raise UserError(f"the tensors of {name} differ in length\nMake them agree.")
            data = torch_data.TensorDataset(*map(torch.as_tensor, data))
        if isinstance(data, str) or not (
            hasattr(data, "__getitem__") or isinstance(data, Iterable) or callable(data)
        ):
            raise UserError(
                f"{name} is a {type(data).__name__}, not a data set\n"
                "Give a sequence, a Dataset, an iterable, a DataLoader, or a function for one."
            )
        split = cls(name, data, shuffle=is_training)
        if isinstance(data, torch_data.DataLoader):
            split = _from_loader(name, data, is_training)
        if split.length == 0:
            raise UserError(f"{name} is empty\nGive a data set with at least one example.")
        return split.with_options(options, is_training)

    def with_options(self, options: Mapping[str, Any], is_training: bool) -> "Split":
        extra = "shuffle" if is_training else "batch_size"
        own = {"collate_fn": "collate", extra: extra}  # These options are fields of the Split.
        for key in options.keys() - {*_LOADER_OPTIONS, *own}:
            fix = "Set global_batch_size." if key == "batch_size" else "Fix loader_options."
            known = suggest(key, [*_LOADER_OPTIONS, *own])
            raise UserError(f"{self.name} takes no loader option {key}; {known}\n{fix}")
        passed_on = {key: options[key] for key in options.keys() - own.keys()}
        changes = {own[key]: options[key] for key in options.keys() & own.keys()}
        return replace(self, loader_options={**self.loader_options, **passed_on}, **changes)

    @property
    def is_indexed(self) -> bool:
        is_stream = isinstance(self.data, torch_data.IterableDataset)
        return isinstance(self.data, Sized) and hasattr(self.data, "__getitem__") and not is_stream

    @property
    def length(self) -> int | None:
        return len(self.data) if isinstance(self.data, Sized) else self.counted

    def count_steps(self, size: int) -> int | None:
        if isinstance(self.batch_sampler, Sized):
            return len(self.batch_sampler)
        return None if self.length is None else -(-self.length // size)

    def with_count(self) -> "Split":
        if self.length is not None:
            return self
        if isinstance(self.data, Iterator):
            raise UserError(
                f"{self.name} can be read only once, so it has no epochs\nGive max_steps."
            )
        notice(f"{self.name} has no length, so it is read once to count it; max_steps spares that")
        return replace(self, counted=sum(map(len, self.steps(0, 0, 1024))))

    def with_worker(self, seed: int) -> "Split":
        """Load in a forked process while the GPU computes, if that helps and can work."""
        can_fork = sys.platform == "linux" and not multiprocessing.current_process().daemon
        if self.loader_options or not (self.is_indexed and can_fork) or _is_fixed(self.data):
            return self
        if self.batch_sampler or not _is_on_cpu(self.fetch([0], seed, epoch=0)):
            return self  # A forked process cannot use CUDA.
        options = {"num_workers": 1, "pin_memory": True, "multiprocessing_context": "fork"}
        return replace(self, loader_options=options)

    def steps(self, seed: int, epoch: int, size: int, skip: int = 0) -> Iterator[list[Any]]:
        """Yield each step's keys after `skip` examples: indices, or an iterable's examples."""
        if self.is_indexed and not self.batch_sampler:
            order = permutation(len(self.data), seed if self.shuffle else None, epoch)
            starts = range(skip, len(order), size)
            yield from (order[start : start + size].tolist() for start in starts)
            return
        done = 0
        for keys in self._read(seed, epoch, size):
            if unseen := keys[max(0, skip - done) :]:
                yield unseen
            done += len(keys)
        if not done:
            raise UserError(
                f"{self.name} is empty in epoch {epoch + 1}\n"
                "Give a data set with examples, and one that can be read again, unlike a generator."
            )

    def fetch(self, keys: list[Any], seed: int, epoch: int) -> Any:
        """Load and collate. Each example has its own seed, so no layout changes augmentation."""
        if not self.is_indexed:
            return self.collate(keys)

        def drawn(key: int) -> Any:
            seed_everything(seed, self.name, epoch, int(key))
            return self.data[key]

        examples = list(map(self.data.__getitem__ if _is_fixed(self.data) else drawn, keys))
        if self.collate is not torch_data.default_collate:
            seed_everything(seed, self.name, epoch, keys)
        return self.collate(examples)

    def _read(self, seed: int, epoch: int, size: int) -> Iterator[list[Any]]:
        """Yield steps, reseeding before each, so that all ranks and a resume read the same."""
        seed_everything(seed, self.name, epoch)
        _prepare_for(epoch, seed, self.data, self.batch_sampler)
        if self.batch_sampler:
            steps: Iterator[list[Any]] = map(list, self.batch_sampler)
        else:
            examples = iter(self.data() if inspect.isgeneratorfunction(self.data) else self.data)
            steps = iter(lambda: list(itertools.islice(examples, size)), [])
        for number, keys in enumerate(steps):
            yield keys
            seed_everything(seed, self.name, epoch, "step", number)


def _prepare_for(epoch: int, seed: int, data: Any, batch_sampler: Any) -> None:
    sampler = getattr(batch_sampler, "sampler", None)
    for part in (data, batch_sampler, sampler):
        if set_epoch := getattr(part, "set_epoch", None):
            set_epoch(epoch)
    if isinstance(generator := getattr(sampler, "generator", None), torch.Generator):
        generator.manual_seed(seed + epoch)


def _is_on_cpu(batch: Any) -> bool:
    """Return whether a batch has only CPU tensors and plain values. Other objects may hide more."""
    leaves = tree_leaves(dict(batch) if isinstance(batch, Mapping) else batch)
    return all(getattr(one, "is_cpu", isinstance(one, str | int | float)) for one in leaves)


def _is_fixed(data: Any) -> bool:
    if type(data) is torch_data.Subset:
        return _is_fixed(data.dataset)
    return type(data) in (list, tuple, torch.Tensor, np.ndarray, torch_data.TensorDataset)


def _from_loader(name: str, loader: torch_data.DataLoader[Any], is_training: bool) -> Split:
    """Take a DataLoader apart, so that each of its batches can be divided among the ranks."""
    options = {key: getattr(loader, key) for key in _LOADER_OPTIONS}
    split = Split(name, loader.dataset, loader.collate_fn, False, loader.batch_size, None, options)
    sampler = getattr(loader.batch_sampler, "sampler", None)
    if loader.batch_sampler is None:
        raise UserError(
            f"{name} is a DataLoader of ready-made batches, which cannot be split over ranks\n"
            "Give a data set of single examples, and a collate_fn."
        )
    if isinstance(sampler, torch_data.DistributedSampler):
        size = (loader.batch_size or 1) * (sampler.num_replicas if is_training else 1)
        split = replace(split, shuffle=is_training and sampler.shuffle, batch_size=size)
        lost = (
            "its DistributedSampler gives way to dstrain's order, and the global batch grows with "
            "the ranks, so their number changes what is learnt"
        )
    elif split.is_indexed:
        split = replace(split, batch_sampler=loader.batch_sampler)
        lost = (
            "each of its batches is a step, and its sampler, not dstrain, decides the order and "
            "whether every example comes once; a resume replays the sampler"
        )
    else:
        lost = "each of its batches is a step, and every rank reads all of it, without workers"
    if is_training:
        notice(f"{name} is a ready DataLoader: {lost}")
        return split
    is_plain = type(sampler) in (torch_data.SequentialSampler, torch_data.RandomSampler)
    if split.batch_sampler and not is_plain:
        notice(f"{name} is a ready DataLoader: its sampler decides which examples are scored")
        return split
    return replace(split, batch_sampler=None)  # Score every example once, in order.
