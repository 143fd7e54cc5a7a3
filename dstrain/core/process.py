"""Changes process-wide settings for the length of a call to dstrain, and then restores them."""

import contextlib
import csv
import logging
import os
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack
from typing import TYPE_CHECKING, Any

import torch
import transformers

from dstrain.core.distributed import hardware, malloc
from dstrain.core.distributed.environment import find_launcher
from dstrain.core.distributed.ranks import Ranks, join_as_asked
from dstrain.core.seeding import preserving_rng_state

if TYPE_CHECKING:
    from dstrain.config.options import RunConfig

_Patch = Callable[[Ranks], AbstractContextManager[None]]
_patches: list[_Patch] = []
_undo: ExitStack | None = None  # It exists while a call is under way.


@contextlib.contextmanager
def library_call(options: "RunConfig") -> Iterator[Ranks]:
    """Join the process group, and tune the process for a run until the block ends.

    Every public function that trains or runs a model does its work inside this.
    """
    find_launcher()
    ranks = join_as_asked(options)
    with preserving_rng_state(), ExitStack() as undo:
        if _undo is None:  # A callback's call into its own Trainer finds the process tuned.
            override(globals(), undo, _undo=undo)
            _tune(options, ranks, undo)
        yield ranks


def patch_during_calls(patch: _Patch, ranks: Ranks) -> None:
    """Enter `patch` now and in every later call, since a Trainer's engine outlives one call."""
    assert _undo is not None
    if patch not in _patches:
        _undo.enter_context(patch(ranks))
        _patches.append(patch)
        ranks.on_shutdown.callback(_patches.remove, patch)


def when_call_ends(undo: Callable[[], None]) -> None:
    assert _undo is not None
    _undo.callback(undo)


def override(values: MutableMapping[str, Any], undo: ExitStack, **changes: Any) -> None:
    """Change entries of a mapping, such as `os.environ`, until `undo` closes."""
    undo.callback(values.update, {name: values[name] for name in changes if name in values})
    for name in changes.keys() - values.keys():
        undo.callback(values.pop, name, None)
    values.update(changes)


def quiet_transformers() -> None:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    # peft imports bitsandbytes, which warns of a missing CPU kernel that dstrain never calls.
    logging.getLogger("bitsandbytes.backends.cpu.ops").setLevel(logging.ERROR)


def _tune(options: "RunConfig", ranks: Ranks, undo: ExitStack) -> None:
    undo.callback(csv.field_size_limit, csv.field_size_limit())
    undo.callback(transformers.logging.set_verbosity, transformers.logging.get_verbosity())
    if transformers.logging.is_progress_bar_enabled():
        undo.callback(transformers.logging.enable_progress_bar)
    undo.callback(torch.set_num_threads, torch.get_num_threads())
    hardware.share_cores(ranks.local.local_size)
    hardware.reset_peak_memory()
    if ranks.device.type == "cpu":
        _tune_cpu(undo)
    elif ranks.device.type == "cuda":
        _tune_gpu(options, undo)
    if options.deterministic:
        workspace = os.environ.get("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        override(os.environ, undo, CUBLAS_WORKSPACE_CONFIG=workspace)
        undo.callback(
            torch.use_deterministic_algorithms,
            torch.are_deterministic_algorithms_enabled(),
            warn_only=torch.is_deterministic_algorithms_warn_only_enabled(),
        )
        torch.use_deterministic_algorithms(True)
    for patch in _patches:
        undo.enter_context(patch(ranks))


def _tune_cpu(undo: ExitStack) -> None:
    undo.callback(malloc.keep_freed_memory, None)
    malloc.keep_freed_memory(True)
    # oneDNN, and torch on top of it, each cache a 16-bit kernel for each of 1,024 shapes, which is
    # 600 MiB. Only the shapes of one micro-batch recur. Both read their limit on first use.
    caches = ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY")
    override(os.environ, undo, **{name: os.environ.get(name, "128") for name in caches})


def _tune_gpu(options: "RunConfig", undo: ExitStack) -> None:
    # On Hopper and later torch prefers cuDNN's attention, which builds a plan for each new shape.
    undo.callback(torch.backends.cuda.enable_cudnn_sdp, torch.backends.cuda.cudnn_sdp_enabled())
    torch.backends.cuda.enable_cudnn_sdp(False)
    if options.tf32:
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        torch.set_float32_matmul_precision("high")
