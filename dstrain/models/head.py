"""The output head and the cross-entropy in one, a chunk of tokens at a time.

Full logits never exist. For a summed loss, each chunk's gradient is taken while its logits are at
hand, so nothing is computed twice; the backward pass only scales what the forward pass left.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from dstrain.core.errors import Unsupported

# Logits in a chunk: 100 MB of fp32 on a CPU; a GPU needs more to stay busy.
CHUNK_ELEMENTS = {"cpu": 3 * 2**23, "cuda": 2**27}
# In fp32 a CPU multiplies a fifth faster by this many words at a time, which stay in its cache.
_CACHED_WORDS = 512


@dataclass(frozen=True)
class LogitRule:
    """What a model does to its logits after the head."""

    scale: float = 1.0
    soft_cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        """A guess from the names that families use; the probe finds out whether it is right."""
        names = ("logit_scale", "lm_head_multiplier", "output_multiplier")
        scale = next(filter(None, (getattr(config, name, None) for name in names)), 1.0)
        divisor = getattr(config, "logits_scaling", None) or 1.0
        cap = getattr(config, "final_logit_softcapping", None)
        return cls(scale / divisor, cap or getattr(config, "logits_soft_cap", None))


class TrainedRows(NamedTuple):
    """Rows that a LoRA adapter trains, which replace those of the head's frozen weight."""

    token_ids: Tensor
    weight: Tensor


def install_chunked_cross_entropy(head: nn.Module, rule: LogitRule) -> None:
    """Make `head(hidden, targets)` return the losses, and how many targets had the highest logit.

    `head(hidden)` still returns logits. The loss must run inside one call of the head: ZeRO-3
    gathers the weight for each call, and ranks that made different numbers of calls would hang.
    """
    # peft wraps a head that is trained in full, and passes each call on to its copy.
    (layer,) = head.modules_to_save.values() if hasattr(head, "modules_to_save") else [head]  # type: ignore[operator]
    if hasattr(head, "token_adapter"):  # it passes each call on, and adds its `rows`
        layer = head.original_module
    if type(layer) is not nn.Linear:
        raise Unsupported("its output head is not a plain linear layer")
    layer.forward = partial(_logits_or_losses, layer, rule)  # type: ignore[method-assign]


def _logits_or_losses(
    head: nn.Linear,
    rule: LogitRule,
    hidden: Tensor,
    targets: Tensor | None = None,
    summed: bool = True,
    rows: TrainedRows | None = None,
) -> Any:
    if targets is None:
        return nn.Linear.forward(head, hidden)
    device = hidden.device.type
    dtype = (
        torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else head.weight.dtype
    )
    row_ids, row_weight = rows or (None, None)
    inputs = (hidden.to(dtype), head.weight, head.bias, row_weight, row_ids)
    with torch.autocast(device, enabled=False):
        if torch.is_grad_enabled():
            return (_SummedLoss if summed else _TokenLosses).apply(*inputs, targets, rule)
        losses, hits, _ = _sweep(inputs, targets, rule, wanted=(False,) * len(inputs))
        return losses.sum() if summed else losses, hits


class _SummedLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *inputs, targets, rule = arguments
        losses, hits, ctx.gradients = _sweep(inputs, targets, rule, ctx.needs_input_grad[:-2])
        return losses.sum(), hits

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _hits: Tensor) -> tuple[Tensor | None, ...]:
        # Handed over rather than kept, so that autograd can use the weight's gradient in place.
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.mul_(upstream) for grad in gradients), None, None


class _TokenLosses(torch.autograd.Function):
    """The tokens' weights come only with the backward pass, so a trained head runs again then."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
        *inputs, ctx.targets, ctx.rule = arguments
        ctx.is_frozen = not any(ctx.needs_input_grad[1:])
        wanted = (ctx.is_frozen, False, False, False, False)
        losses, hits, (hidden_grad, *_) = _sweep(inputs, ctx.targets, ctx.rule, wanted)
        ctx.save_for_backward(*([hidden_grad] if ctx.is_frozen else inputs))
        return losses, hits

    @staticmethod
    def backward(ctx: Any, upstream: Tensor, _hits: Tensor) -> tuple[Tensor | None, ...]:
        if ctx.is_frozen:
            return ctx.saved_tensors[0] * upstream[:, None], *[None] * 6
        wanted = ctx.needs_input_grad[:-2]
        *_, gradients = _sweep(ctx.saved_tensors, ctx.targets, ctx.rule, wanted, upstream)
        return *gradients, None, None


def _sweep(
    inputs: Sequence[Any],
    targets: Tensor,
    rule: LogitRule,
    wanted: Sequence[bool],
    token_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Each token's loss, the number of right predictions, and the inputs' wanted gradients."""
    hidden, weight, bias, row_weight, row_ids = inputs
    gradients = hidden_grad, weight_grad, bias_grad, row_grad, _ = [
        torch.zeros_like(one, dtype=torch.float32) if is_wanted else None
        for one, is_wanted in zip(inputs, wanted, strict=True)
    ]
    weight = weight.to(hidden.dtype)
    losses = hidden.new_empty(len(targets), dtype=torch.float32)
    hits = targets.new_zeros(())
    chunks = math.ceil(len(targets) * len(weight) / CHUNK_ELEMENTS[hidden.device.type])
    rows = math.ceil(len(targets) / chunks) if chunks else 1
    words = _CACHED_WORDS if hidden.is_cpu and hidden.dtype == torch.float32 else len(weight)
    slabs = [slice(start, start + words) for start in range(0, len(weight), words)]
    for start in range(0, len(targets), rows):
        chunk = slice(start, start + rows)
        states = hidden[chunk]
        logits = states.new_empty(len(states), len(weight))
        for slab in slabs:
            torch.mm(states, weight[slab].T, out=logits[:, slab])
        if row_ids is not None:
            logits[:, row_ids] = states @ row_weight.to(hidden.dtype).T
        if bias is not None:
            logits += bias
        hits += _count_hits(logits, targets[chunk])
        losses[chunk], grad = _cross_entropy(logits.float(), targets[chunk], rule, any(wanted))
        if grad is None:
            continue
        if token_weights is not None:
            grad *= token_weights[chunk, None]
        if bias_grad is not None:
            bias_grad += grad.sum(dim=0)
        grad = grad.to(hidden.dtype)
        if row_ids is not None:
            if hidden_grad is not None:
                _add_product(hidden_grad[chunk], grad[:, row_ids], row_weight.to(hidden.dtype))
            if row_grad is not None:
                _add_product(row_grad, grad[:, row_ids].T, states)
            grad.index_fill_(1, row_ids, 0)  # the frozen rows that they replace have no part
        for slab in slabs:
            if hidden_grad is not None:
                _add_product(hidden_grad[chunk], grad[:, slab], weight[slab])
            if weight_grad is not None:
                _add_product(weight_grad[slab], grad[:, slab].T, states)
        del logits, grad  # before the next chunk's are made
    return losses, hits, gradients


def _count_hits(logits: Tensor, targets: Tensor) -> Tensor:
    """Count the targets that beat every other logit. `amax` is much faster than `argmax`."""
    places = targets[:, None]
    own = logits.gather(1, places)
    others = logits.scatter_(1, places, -math.inf).amax(1, keepdim=True)
    logits.scatter_(1, places, own)
    return (own > others).sum()


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif left.dtype == torch.float16:  # the sum over a chunk's tokens may be out of its range
        total += (
            torch.mm(left, right, torch.float32) if left.is_cuda else left.float() @ right.float()
        )
    else:
        total += left @ right


def _cross_entropy(
    logits: Tensor, targets: Tensor, rule: LogitRule, with_gradient: bool
) -> tuple[Tensor, Tensor | None]:
    """Each row's loss and its gradient by the logits, which are overwritten."""
    if rule.scale != 1:
        logits *= rule.scale
    if rule.soft_cap:
        slope = 1 - logits.div_(rule.soft_cap).tanh_().square()
        logits *= rule.soft_cap
    rows = torch.arange(len(targets), device=targets.device)
    log_probabilities = torch.log_softmax(logits, dim=1, out=logits)
    losses = -log_probabilities[rows, targets]
    if not with_gradient:
        return losses, None
    gradient = log_probabilities.exp_()
    gradient[rows, targets] -= 1
    if rule.soft_cap:
        gradient *= slope
    if rule.scale != 1:
        gradient *= rule.scale
    return losses, gradient
