"""Check that the run's updates are those that torch's optimizer makes of the same gradients."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from dstrain.config.optimizer_kinds import OPTIMIZERS
from dstrain.config.options import RunConfig
from dstrain.workflows.check.findings import Finding, within

Sample = dict[str, Tensor]
_SAMPLE_SIZE = 1024  # A sample of each tensor will do, since these optimizers are elementwise.
_TOLERANCE = 0.02
_TOLERANCE_IN_8_BITS = 0.1  # The second update is made from moments that were rounded.
_TORCHS = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}
_TORCHS |= dict.fromkeys(("adamw", "adamw_8bit"), torch.optim.AdamW)


def sample(tensor: Tensor) -> Tensor:
    stride = tensor.numel() // _SAMPLE_SIZE | 1  # An odd stride does not follow one column.
    return tensor.flatten()[::stride][: 2 * _SAMPLE_SIZE].clone()


def update_error(before: Sample, actual: Sample, expected: Sample) -> float:
    """Return the error relative to the expected update, less what fp32 cannot resolve."""
    start, ours, theirs = (
        torch.cat([one[name] for name in before]).double() for one in (before, actual, expected)
    )
    unresolved = 2 * torch.finfo(torch.float32).eps * start.abs()
    error = ((ours - theirs).abs() - unresolved).clamp(min=0).norm()
    return float(error / (theirs - start).norm().clamp(min=1e-30))


class PlainOptimizer:
    """Repeat the run's updates with torch's optimizer, on a sample of the weights."""

    def __init__(self, options: RunConfig, start: Sample, undecayed: set[str]) -> None:
        self._options, self._errors = options, list[float]()
        self._weights = {name: values.clone() for name, values in start.items()}
        groups = [
            {"params": [weight], "weight_decay": options.weight_decay * (name not in undecayed)}
            for name, weight in self._weights.items()
        ]
        settings: dict[str, Any] = dict(options.optim_args)
        if options.optim != "sgd":
            betas = (options.adam_beta1, options.adam_beta2)
            settings.update(betas=betas, eps=options.adam_epsilon)
        kind = _TORCHS.get(options.optim)
        self._tolerance = _TOLERANCE_IN_8_BITS if OPTIMIZERS[options.optim].is_8bit else _TOLERANCE
        self._optimizer = kind(groups, **settings) if kind else None

    def follow(
        self, gradient: Sample, norm: float, schedule: Mapping[str, Any], after: Sample
    ) -> None:
        if self._optimizer is None or not gradient:
            return
        options = self._options
        before = {name: weight.clone() for name, weight in self._weights.items()}
        factor = min(1.0, options.max_grad_norm / (norm + 1e-6)) if options.max_grad_norm else 1.0
        limit = options.max_grad_value or torch.inf
        for name, weight in self._weights.items():
            weight.grad = (gradient[name] * factor).clamp(-limit, limit)
        for group in self._optimizer.param_groups:
            group.update({key: value for key, value in schedule.items() if key in group})
        self._optimizer.step()
        self._errors.append(update_error(before, after, self._weights))
        for name, weight in self._weights.items():
            weight.copy_(after[name])

    def judge(self, are_ranks_alike: bool) -> Finding:
        title = OPTIMIZERS[self._options.optim].title.removesuffix("_8bit")
        if not are_ranks_alike:
            return Finding("update", "FAIL", "the ranks' weights differ after an update")
        if not self._errors:
            why = "the gradient cannot be read" if self._optimizer else f"{title} has no reference"
            return Finding("update", "n/a", why)
        worst = float(torch.tensor(self._errors).max())
        if worst <= self._tolerance:
            same = f"{len(self._errors)} clipped updates are those of torch's {title}"
            return Finding("update", "pass", f"{same}, {within(worst)}")
        fault = f"an update is {worst:.0%} off what torch's {title} makes of the same gradient"
        return Finding("update", "FAIL", f"{fault}. Try --torch_optimizer.")
