"""The backend starts DeepSpeed, and loads a model so that ZeRO-3 shards it as it is read."""

import contextlib
import copy
import functools
import io
import logging
import os
import tempfile
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import nn
from torch.optim import Optimizer
from transformers.integrations import deepspeed as hf_deepspeed

from dstrain.config.ds.ds_config import DSConfig
from dstrain.config.planning.resolver import quantised_collectives
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError, first_line
from dstrain.core.process import override, patch_during_calls
from dstrain.core.protocols import Inference
from dstrain.core.tensors import DTYPES, Placement
from dstrain.engines.base import BaseEngine
from dstrain.engines.ddp import PlainInference
from dstrain.engines.loss_scale import LossScale

if TYPE_CHECKING:
    from dstrain.engines.zero.optimizer_kernels import Kernel

T = TypeVar("T")


@dataclass(frozen=True)
class _ShardAsLoaded:
    """This stands in for transformers' `HfDeepSpeedConfig`, which needs accelerate."""

    config: dict[str, Any]

    def is_zero3(self) -> bool:
        return True


class DeepSpeedBackend:
    def __init__(self, plan: Plan, ranks: Ranks) -> None:
        assert plan.ds is not None
        self._plan, self._ds, self._ranks = plan, plan.ds, ranks
        with ranks.sync_errors():
            patch_during_calls(_using_deepspeed, ranks)
            _check_machine(plan, self._ds, ranks)

    @functools.cached_property
    def _kernel(self) -> "Kernel":
        from dstrain.engines.zero import optimizer_kernels

        return optimizer_kernels.prepare(self._plan, self._ranks)

    @property
    def optimizer_kernel(self) -> str:
        return self._kernel.description

    def load(self, load_model: Callable[[torch.dtype], T], trains_base: bool = True) -> T:
        is_cast = any(self._ds.get(f"{name}.enabled") for name in ("bf16", "fp16"))
        dtype = DTYPES[self._plan.precision] if is_cast else torch.float32
        if not self._plan.sharding.shards_weights:
            with self._ranks.sync_errors():
                return load_model(dtype)
        # transformers keeps only a weak reference, so this name must outlive the load.
        sharding = _ShardAsLoaded(self._config_for_loading())
        hf_deepspeed.set_hf_deepspeed_config(sharding)
        try:
            return load_model(dtype)
        finally:
            hf_deepspeed.unset_hf_deepspeed_config()

    def set_dtypes(self, model: nn.Module) -> None:
        """Do nothing: DeepSpeed holds every weight in one dtype, and keeps fp32 master copies."""

    def placement(self) -> Placement:
        from dstrain.engines.zero.building import Sharder
        from dstrain.engines.zero.engine import gather

        if not self._plan.sharding.shards_weights:
            return Placement(self._ranks.device)
        return Placement(self._ranks.device, gather, Sharder(self._config_for_loading()))

    def inference(self, model: nn.Module) -> Inference:
        from dstrain.engines.zero.engine import ShardedInference

        if not self._plan.sharding.shards_weights:  # Stages 1 and 2 do not shard weights.
            return PlainInference(model.to(self._ranks.device).eval(), self._plan, self._ranks)
        return ShardedInference(model, self._plan)

    def build(self, build_model: Callable[[], T]) -> T:
        from dstrain.engines.zero.building import build_sharded, move_buffers

        if not self._plan.sharding.shards_weights:
            return build_model()
        model = self.load(lambda _: cast(T, build_sharded(build_model, self._ds.tree)))
        if isinstance(model, nn.Module):  # DeepSpeed does not move a model that is already sharded.
            move_buffers(model, self._ranks.device)
        return model

    def place(self, model: nn.Module) -> nn.Module:
        return model  # DeepSpeed moves it to the device.

    def _config_for_loading(self) -> dict[str, Any]:
        """AutoTP splits a model that has been loaded, which transformers need not know."""
        config = copy.deepcopy(self._ds.tree)
        config.pop("tensor_parallel", None)
        return config

    def make_optimizer(self, model: nn.Module) -> Any:
        """Return the optimizer, or a function that makes it once DeepSpeed has split the model."""
        from dstrain.engines.zero.splits import with_expert_groups

        if self._plan.mesh.expert.size > 1:
            return lambda _: with_expert_groups(self._kernel.make(model))
        if self._plan.mesh.tensor.size > 1:
            return lambda _: self._kernel.make(model)
        return self._kernel.make(model)

    def engine(self, model: nn.Module, optimizer: Optimizer, loss_scale: LossScale) -> BaseEngine:
        from dstrain.engines.zero.engine import ZeroEngine

        return ZeroEngine(model, optimizer, self._plan, self._ranks, loss_scale)


@contextlib.contextmanager
def _using_deepspeed(ranks: Ranks) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        device = os.environ.get("DS_ACCELERATOR", ranks.device.type)
        # DeepSpeed takes LOCAL_RANK for the index of its GPU.
        index = ranks.local.local_rank if ranks.device.index is None else ranks.device.index
        override(os.environ, undo, DS_ACCELERATOR=device, LOCAL_RANK=str(index))
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                from deepspeed.utils import logger
        except Exception as error:
            raise UserError(
                f"DeepSpeed is installed but fails to import: {first_line(error)}\n"
                "Reinstall it, or pass --backend ddp to train without it."
            ) from None
        from dstrain.engines.zero import internals

        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        # These are about names that DeepSpeed calls, so a user can do nothing about them.
        warnings.filterwarnings("ignore", r"`torch.distributed.\w+` is deprecated", FutureWarning)
        undo.callback(_remove_filter, warnings.filters[0])
        internals.join_process_group(undo, ranks.on_shutdown)
        yield


def _remove_filter(entry: Any) -> None:
    warnings.filters = [one for one in warnings.filters if one != entry]


def _check_machine(plan: Plan, ds: DSConfig, ranks: Ranks) -> None:
    from deepspeed.accelerator import get_accelerator

    if plan.precision == "fp16" and not get_accelerator().is_fp16_supported():
        raise UserError(
            "DeepSpeed cannot run fp16 on this device\n"
            'Set fp16.enabled to "auto" and leave --precision out, or pass --backend ddp.'
        )
    for_gpus = quantised_collectives(ds)
    for_gpus += [path for path in ("deterministic_mode", "aio.use_gds") if ds.literal(path)]
    if for_gpus and ranks.device.type != "cuda":
        raise UserError(
            f"{ds.name}: DeepSpeed runs {' and '.join(for_gpus)} only on CUDA\n"
            "Remove that to train on a CPU."
        )
    for what in ("optimizer", "param"):
        if ds.offload_device(what) == "nvme":
            _check_writable(ds, f"zero_optimization.offload_{what}.nvme_path")


def _check_writable(ds: DSConfig, key: str) -> None:
    folder = Path(ds.get(key))
    if not folder.parent.is_dir() and ds.origins.get(key) is None:
        raise UserError(
            f"{ds.name}: {key} is {folder}, but {folder.parent} does not exist\n"
            'Name a folder on a fast disk, or write "auto" for one inside --output_dir.'
        )
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise UserError(
            f"{ds.name}: cannot write to {folder}: {error.strerror}\nFix {key}."
        ) from None
