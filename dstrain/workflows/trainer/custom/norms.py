"""Batch normalisation in fp32, and over all ranks if that is asked for.

torch's own fails on bf16 weights beside fp32 statistics, which is how DeepSpeed leaves a layer.
Its SyncBatchNorm needs a GPU, and would count dummy batches.
"""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from dstrain.core.errors import UserError


class BatchNorms:
    def __init__(self, model: nn.Module, is_synced: bool, is_cast: bool) -> None:
        self.is_dummy, self._is_synced = False, is_synced
        plain = [module for module in model.modules() if type(module).forward is _BatchNorm.forward]
        if is_synced and not plain:
            raise UserError("the model has no BatchNorm layer\nLeave --sync_batchnorm out.")
        self._norms = plain if is_synced or is_cast else []
        for norm in self._norms:
            vars(norm)["forward"] = partial(self._normalise, norm)

    def remove(self) -> None:
        for norm in self._norms:
            vars(norm).pop("forward", None)

    def _normalise(self, norm: Any, inputs: Tensor) -> Tensor:
        rate = norm.momentum or 0.0
        if norm.training and norm.track_running_stats:
            norm.num_batches_tracked += 1
            rate = 1 / float(norm.num_batches_tracked) if norm.momentum is None else rate
        if norm.training and self._is_synced:
            return self._over_all_ranks(norm, inputs, rate)
        weight, bias = (None if p is None else p.float() for p in (norm.weight, norm.bias))
        mean, var = norm.running_mean, norm.running_var
        training = norm.training or mean is None
        output = F.batch_norm(inputs.float(), mean, var, weight, bias, training, rate, norm.eps)
        return output.to(inputs.dtype)

    def _over_all_ranks(self, norm: Any, inputs: Tensor, rate: float) -> Tensor:
        values = inputs.float().transpose(1, -1)  # [batch, ..., channels]
        rows = values.flatten(0, -2)[: 0 if self.is_dummy else None]  # [rows, channels]
        totals = _AllReduce.apply(torch.cat([rows.sum(0), rows.new_tensor([len(rows)])]))
        count = totals[-1].detach()
        mean = totals[:-1] / count
        var = _AllReduce.apply((rows - mean).square().sum(0)) / count
        if norm.track_running_stats:
            norm.running_mean.lerp_(mean.detach(), rate)
            norm.running_var.lerp_(var.detach() * count / (count - 1).clamp(min=1), rate)
        values = (values - mean) * (var + norm.eps).rsqrt()
        if norm.affine:
            values = values * norm.weight + norm.bias
        return values.transpose(1, -1).contiguous().to(inputs.dtype)


class _AllReduce(torch.autograd.Function):
    @staticmethod
    def forward(_: Any, values: Tensor) -> Tensor:
        dist.all_reduce(total := values.clone(memory_format=torch.contiguous_format))
        return total

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Tensor:
        return _AllReduce.forward(ctx, upstream)
