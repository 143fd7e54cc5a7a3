"""Batch normalisation over all ranks' micro-batches. torch's needs a GPU, and counts fillers."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dstrain.errors import UserError


class SyncedNorms:
    def __init__(self, model: nn.Module) -> None:
        self.is_filler = False
        self._norms = [module for module in model.modules() if isinstance(module, _BatchNorm)]
        if not self._norms:
            raise UserError("the model has no BatchNorm layer\nLeave --sync_batchnorm out.")
        for norm in self._norms:
            vars(norm)["forward"] = partial(self._normalise, norm)

    def remove(self) -> None:
        for norm in self._norms:
            vars(norm).pop("forward", None)

    def _normalise(self, norm: Any, inputs: Tensor) -> Tensor:
        if not norm.training:
            return _BatchNorm.forward(norm, inputs)
        values = inputs.float().transpose(1, -1)  # channels last
        rows = values.flatten(0, -2)[: 0 if self.is_filler else None]
        totals = _SumOverRanks.apply(torch.cat([rows.sum(0), rows.new_tensor([len(rows)])]))
        count = totals[-1].detach()
        mean = totals[:-1] / count
        variance = _SumOverRanks.apply((rows - mean).square().sum(0)) / count
        if norm.track_running_stats:
            norm.num_batches_tracked += 1
            rate = 1 / norm.num_batches_tracked if norm.momentum is None else norm.momentum
            norm.running_mean.lerp_(mean.detach(), rate)
            norm.running_var.lerp_(variance.detach() * count / (count - 1).clamp(min=1), rate)
        values = (values - mean) * (variance + norm.eps).rsqrt()
        if norm.affine:
            values = values * norm.weight + norm.bias
        return values.transpose(1, -1).contiguous().to(inputs.dtype)


class _SumOverRanks(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _SumOverRanks.forward(ctx, upstream)
