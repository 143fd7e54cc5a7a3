"""Chunked cross-entropy: the output head and the loss, fused and run a chunk of tokens at a time.

The [tokens, vocabulary] logits never exist in full. For a summed loss, the forward pass computes
each chunk's gradient while it has the logits, and the backward pass only scales those gradients.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dstrain.core.errors import Unsupported
from dstrain.core.tensors import autocast_dtype

# A chunk has this many logits: 100 MB of fp32 on a CPU, and more on a GPU to keep it busy.
CHUNK_ELEMENTS = {"cpu": 3 * 2**23, "cuda": 2**27}
# In fp32, a CPU is a fifth faster with this many rows of the head at a time, which fit its cache.
_CACHED_WORDS = 512


@dataclass(frozen=True)
class LogitRule:
    """The scaling and soft-capping that a model applies to its logits after the head."""

    scale: float = 1.0
    soft_cap: float | None = None

    @classmethod
    def of(cls, config: Any) -> "LogitRule":
        """Guess the rule from the config keys that families use. The probe checks the guess."""
        names = ("logit_scale", "lm_head_multiplier", "output_multiplier")
        scale = next(filter(None, (getattr(config, name, None) for name in names)), 1.0)
        divisor = getattr(config, "logits_scaling", None) or 1.0
        cap = getattr(config, "final_logit_softcapping", None)
        return cls(scale / divisor, cap or getattr(config, "logits_soft_cap", None))

    def at_temperature(self, temperature: float) -> "LogitRule":
        return LogitRule(self.scale / temperature, self.soft_cap and self.soft_cap / temperature)

    def __call__(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return self.soft_cap * torch.tanh(logits / self.soft_cap) if self.soft_cap else logits

    def slope(self, result: Tensor) -> Tensor | float:
        """Return the derivative of the rule where it gives this result."""
        return self.scale * (1 - (result / self.soft_cap).square() if self.soft_cap else 1)


class SoftTargets(Protocol):
    """Targets that bring their own loss, such as a teacher's distributions."""

    def __getitem__(self, rows: slice) -> Self: ...

    def losses(self, logits: Tensor, rule: LogitRule) -> tuple[Tensor, Tensor]:
        """Return each row's loss, and whether its target had the highest logit.

        The logits are overwritten with their gradient.
        """


class TrainedRows(NamedTuple):
    """Rows that a LoRA adapter trains, which replace those of the head's frozen weight."""

    token_ids: Tensor  # [rows]
    weight: Tensor  # [rows, hidden]


def install_chunked_cross_entropy(head: nn.Module, rule: LogitRule) -> None:
    """Make `head(hidden, targets)` return the losses, and how many targets had the highest logit.

    `head(hidden)` still returns logits. The loss must run inside one call of the head: ZeRO-3
    gathers the weight for each call, and ranks that made different numbers of calls would hang.
    """
    # peft wraps a head that is trained in full, and passes each call on to its copy.
    (layer,) = head.modules_to_save.values() if hasattr(head, "modules_to_save") else [head]  # type: ignore[operator]
    if hasattr(head, "token_adapter"):  # This wrapper passes each call on, and adds `rows`.
        layer = head.original_module
    if type(layer) is not nn.Linear:
        raise Unsupported("its output head is not a plain linear layer")
    layer.forward = partial(_logits_or_losses, layer, rule)  # type: ignore[method-assign]


def _logits_or_losses(
    head: nn.Linear,
    rule: LogitRule,
    hidden: Tensor,  # [targets, hidden], if there are targets
    targets: Tensor | SoftTargets | None = None,  # [targets]
    summed: bool = True,
    rows: TrainedRows | None = None,
) -> Any:
    if targets is None:
        return nn.Linear.forward(head, hidden)
    dtype = autocast_dtype(hidden) or head.weight.dtype
    row_ids, row_weight = rows or (None, None)
    inputs = (hidden.to(dtype), head.weight, head.bias, row_weight, row_ids)
    with torch.autocast(hidden.device.type, enabled=False):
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
        # Drop our reference, so that autograd can take the weight's gradient without a copy.
        gradients, ctx.gradients = ctx.gradients, None
        return *(None if grad is None else grad.mul_(upstream) for grad in gradients), None, None


class _TokenLosses(torch.autograd.Function):
    """Per-token losses. Their weights come only in backward, so a trained head runs again there."""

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
    targets: Tensor | SoftTargets,
    rule: LogitRule,
    wanted: Sequence[bool],
    token_weights: Tensor | None = None,
) -> tuple[Tensor, Tensor, list[Tensor | None]]:
    """Return each target's loss, the number of correct predictions, and the `wanted` gradients."""
    hidden, weight, bias, row_weight, row_ids = inputs  # weight: [vocabulary, hidden]
    gradients = hidden_grad, weight_grad, bias_grad, row_grad, _ = [
        torch.zeros_like(one, dtype=torch.float32) if is_wanted else None
        for one, is_wanted in zip(inputs, wanted, strict=True)
    ]
    weight = weight.to(hidden.dtype)
    losses = hidden.new_empty(len(hidden), dtype=torch.float32)
    hits = hidden.new_zeros((), dtype=torch.int64)
    is_soft = not isinstance(targets, Tensor)
    criterion: Any = _soft_loss if is_soft else _cross_entropy
    elements = CHUNK_ELEMENTS[hidden.device.type] // (1 + is_soft)  # A teacher has logits too.
    chunks = math.ceil(len(hidden) * len(weight) / elements)
    rows = math.ceil(len(hidden) / chunks) if chunks else 1
    words = _CACHED_WORDS if hidden.is_cpu and hidden.dtype == torch.float32 else len(weight)
    slabs = [slice(start, start + words) for start in range(0, len(weight), words)]
    for start in range(0, len(hidden), rows):
        chunk = slice(start, start + rows)
        states = hidden[chunk]  # [chunk, hidden]
        logits = states.new_empty(len(states), len(weight))  # [chunk, vocabulary]
        for slab in slabs:
            torch.mm(states, weight[slab].T, out=logits[:, slab])
        if row_ids is not None:
            logits[:, row_ids] = states @ row_weight.to(hidden.dtype).T
        if bias is not None:
            logits += bias
        if hidden.dtype == torch.float16 or rule != LogitRule():
            logits = logits.float()  # A probability of 1 / vocabulary is too small for fp16.
        losses[chunk], is_hit, grad, scales = criterion(logits, targets[chunk], rule)
        hits += is_hit.sum()
        if any(wanted):
            if token_weights is not None:
                scales *= token_weights[chunk, None]
            # The gradient is `scales * grad`. The products' narrow side takes the scales instead.
            grad, scaled = grad.to(hidden.dtype), (states * scales).to(hidden.dtype)
            if bias_grad is not None:
                _add_product(bias_grad[None], scales.T.to(grad.dtype), grad)
            if row_ids is not None:
                if hidden_grad is not None:
                    _add_product(hidden_grad[chunk], grad[:, row_ids], row_weight.to(grad.dtype))
                if row_grad is not None:
                    _add_product(row_grad, grad[:, row_ids].T, scaled)
                grad.index_fill_(1, row_ids, 0)  # The frozen rows that they replace took no part.
            for slab in slabs:
                if hidden_grad is not None:
                    _add_product(hidden_grad[chunk], grad[:, slab], weight[slab])
                if weight_grad is not None:
                    _add_product(weight_grad[slab], grad[:, slab].T, scaled)
            if hidden_grad is not None:
                hidden_grad[chunk].mul_(scales)
        del logits, grad  # Free them before the next chunk's are allocated.
    return losses, hits, gradients


def _add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Add a product to an fp32 total. A sum over a chunk's tokens may overflow fp16."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif left.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    elif left.dtype == torch.float16:
        total.addmm_(left.float(), right.float())
    else:
        total += left @ right


def _soft_loss(
    logits: Tensor, targets: SoftTargets, rule: LogitRule
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return what `_cross_entropy` does."""
    losses, is_hit = targets.losses(logits, rule)
    return losses, is_hit, logits, losses.new_ones(len(losses), 1)


def _cross_entropy(
    logits: Tensor, targets: Tensor, rule: LogitRule
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the losses, which targets had the highest logit, and the gradient as two factors.

    The factors are [chunk, vocabulary], which overwrites the logits, and [chunk, 1]. Only `amax`
    and one softmax pass over the logits. For that softmax, the target's logit is replaced by the
    highest of the others, so its probability stays between 1 / vocabulary and 1/2. bf16 holds it
    to 8 bits, where it would round a real one of 0.999 to 1 and lose the loss and the gradient.
    """
    if rule.scale != 1:
        logits *= rule.scale
    if rule.soft_cap:
        slope = 1 - logits.div_(rule.soft_cap).tanh_().square()
        logits *= rule.soft_cap
    # On a CPU, `scatter_` would convert all of the logits to fp32 and back.
    flat = logits.view(-1, 1)
    index = torch.arange(0, len(flat), logits.shape[1], device=flat.device) + targets  # [chunk]
    own = flat.index_select(0, index).float()  # [chunk, 1], as are all but `logits` and `gradient`
    flat.index_fill_(0, index, -math.inf)
    flat.index_copy_(0, index, highest := logits.amax(1, keepdim=True))
    gradient = torch.softmax(logits, dim=1, out=logits)
    stand_in = flat.index_select(0, index).float()
    others = 1 - stand_in
    log_odds = (others / stand_in).log() + (highest - own)  # of the others against the target
    flat.index_copy_(0, index, -others.to(gradient.dtype))
    if rule.soft_cap:
        gradient *= slope
    scales = log_odds.sigmoid() / others * rule.scale
    return -F.logsigmoid(-log_odds[:, 0]), own > highest, gradient, scales
