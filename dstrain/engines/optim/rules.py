"""These are the optimizers that torch lacks."""

import math
from collections.abc import Collection, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def _with_gradients(optimizer: Optimizer) -> Iterator[tuple[Tensor, Tensor, dict[str, Any]]]:
    for group in optimizer.param_groups:
        yield from ((p, p.grad, group) for p in group["params"] if p.grad is not None)


class Lion(Optimizer):
    """This is Lion, from Chen et al. 2023, "Symbolic Discovery of Optimization Algorithms"."""

    def __init__(self, params: Any, lr: float, betas: tuple[float, float]) -> None:
        super().__init__(params, {"lr": lr, "betas": betas, "weight_decay": 0.0})

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight, grad, group in _with_gradients(self):
            state = self.state[weight]
            if not state:
                state.update(step=torch.tensor(0.0), exp_avg=torch.zeros_like(weight))
            state["step"] += 1  # unused here, but DeepSpeed's kernel expects it after a resume
            beta1, beta2 = group["betas"]
            direction = grad.lerp(state["exp_avg"], beta1).sign_()
            weight.mul_(1 - group["lr"] * group["weight_decay"]).sub_(direction, alpha=group["lr"])
            state["exp_avg"].lerp_(grad, 1 - beta2)


class Lamb(Optimizer):
    """This is LAMB, from You et al. 2020, "Large Batch Optimization for Deep Learning".

    `min_coeff` and `max_coeff` bound the trust ratio, as in DeepSpeed.
    """

    def __init__(
        self,
        params: Any,
        lr: float,
        betas: tuple[float, float],
        eps: float,
        min_coeff: float = 0.0,
        max_coeff: float = math.inf,
    ) -> None:
        bounds = (float(min_coeff), float(max_coeff))
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": 0.0, "bounds": bounds}
        super().__init__(params, defaults)

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for weight, grad, group in _with_gradients(self):
            state = self.state[weight]
            if not state:
                moments = {name: torch.zeros_like(weight) for name in ("exp_avg", "exp_avg_sq")}
                state.update(step=torch.tensor(0.0), **moments)
            count = float(state["step"].add_(1))
            beta1, beta2 = group["betas"]
            mean = state["exp_avg"].lerp_(grad, 1 - beta1) / (1 - beta1**count)
            square = state["exp_avg_sq"].lerp_(grad.square(), 1 - beta2) / (1 - beta2**count)
            update = mean.div_(square.sqrt_().add_(group["eps"]))
            update.add_(weight, alpha=group["weight_decay"])
            size, update_size = weight.norm(), update.norm()
            trust = (size / update_size).clamp(*group["bounds"])
            weight.sub_(update * trust.where((size > 0) & (update_size > 0), 1), alpha=group["lr"])


class MuonWithAdamW(Optimizer):
    """This runs torch's Muon on hidden matrices and AdamW on the rest, at one learning rate."""

    def __init__(
        self,
        params: list[dict[str, Any]],
        matrices: Collection[Tensor],
        lr: float,
        betas: tuple[float, float],
        eps: float,
        adjust_lr_fn: str = "match_rms_adamw",
        **muon: Any,
    ) -> None:
        def part(is_matrix: bool) -> list[dict[str, Any]]:
            return [
                group | {"params": [p for p in group["params"] if (p in matrices) == is_matrix]}
                for group in params
            ]

        self._parts: list[Optimizer] = [
            torch.optim.Muon(part(True), lr, adjust_lr_fn=adjust_lr_fn, **muon),
            torch.optim.AdamW(part(False), lr, betas, eps),
        ]
        # Share the groups and the state, so that a change to this optimizer reaches both parts.
        super().__init__([group for one in self._parts for group in one.param_groups], {})
        for one in self._parts:
            one.state = self.state

    def step(self) -> None:  # type: ignore[override]
        for one in self._parts:
            one.step()
