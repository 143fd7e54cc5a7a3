"""The plain way: one device, fp32, one example at a time, and the model's own forward pass.

It takes its model from the loader and its examples from the data, and none of the run's code for
dealing, packing, losses or gradients.
"""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.checkpoint.adapter import plain_name
from dstrain.data.examples import IGNORED, Example, Labelled, Preference, Seq2SeqExample
from dstrain.models.loading import ModelLoader
from dstrain.models.model_spec import ModelSpec

Forward = Callable[..., Any]


@dataclass(frozen=True)
class PlainStep:
    shares: Tensor  # each example's part of the step's loss
    gradient: dict[str, Tensor]


class Reference:
    def __init__(self, spec: ModelSpec, device: torch.device, router_loss_weight: float) -> None:
        loaded = ModelLoader(spec, lambda _: contextlib.nullcontext())(torch.float32)
        self.model, self.drawn = loaded.model.to(device).eval(), loaded.new
        self.parameters = {plain_name(name): p for name, p in self.model.named_parameters()}
        self.anchors: dict[int, list[float]] = {}  # DPO's reference, by the id of a pair
        self._options, self._classes = spec.options, spec.classes
        self._device, self._router_loss_weight = device, router_loss_weight

    @torch.no_grad()
    def adopt(self, weights: Mapping[str, Tensor]) -> None:
        for name, parameter in self.parameters.items():
            parameter.copy_(weights[name])

    def log_probabilities(self, pair: Preference) -> list[float]:
        return [-float(self.losses(one).double().sum()) for one in (pair.chosen, pair.rejected)]

    @torch.no_grad()
    def losses(self, example: Any, model: Any = None) -> Tensor:
        """Of each target, in this model or another of its kind."""
        with _in_full_precision():
            return self._losses(model or self.model, example)[0].cpu()

    def step(self, examples: Sequence[Any], rounded: bool = False) -> PlainStep:
        """`rounded` computes it in bf16, to show how much of a difference rounding can make."""
        weights = {
            name: p.detach()
            .to(torch.bfloat16 if rounded else p.dtype)
            .requires_grad_(p.requires_grad)
            for name, p in self.model.named_parameters()
        }

        def forward(**inputs: Any) -> Any:
            return torch.func.functional_call(self.model, weights, (), inputs)

        shares = []
        with _in_full_precision(), torch.enable_grad():
            for example in examples:
                share = self._share(forward, example, examples)
                share.backward()
                shares.append(share.item())
        gradient = {
            plain_name(name): torch.zeros_like(weight) if weight.grad is None else weight.grad
            for name, weight in weights.items()
            if weight.requires_grad
        }
        return PlainStep(torch.tensor(shares, dtype=torch.float64), gradient)

    def _share(self, forward: Forward, example: Any, step: Sequence[Any]) -> Any:
        if isinstance(example, Preference):
            return self._preference_share(forward, example, step)
        losses, balance = self._losses(forward, example)
        return (losses + balance).sum() / sum(one.num_targets for one in step)

    def _preference_share(self, forward: Forward, pair: Preference, step: Sequence[Any]) -> Any:
        options, anchors = self._options, self.anchors[id(pair)]
        chosen, one_balance = self._losses(forward, pair.chosen)
        rejected, other_balance = self._losses(forward, pair.rejected)
        gain, loss = -chosen.double().sum() - anchors[0], -rejected.double().sum() - anchors[1]
        margin = options.beta * (gain - loss)
        belief = margin.new_tensor(1 - options.label_smoothing)
        terms = {
            "sigmoid": F.binary_cross_entropy_with_logits(margin, belief) / len(step),
            "hinge": (1 - margin).clamp(min=0) / len(step),
            "ipo": (gain / len(chosen) - loss / len(rejected) - 0.5 / options.beta) ** 2
            / len(step),
            "sft": chosen.sum() / sum(one.chosen.num_targets for one in step),
        }
        weights = dict(zip(options.loss_type, options.loss_weights, strict=False))
        total = sum(weights.get(kind, 1.0) * terms[kind] for kind in options.loss_type)
        return total + (one_balance + other_balance) / (2 * len(step))

    def _losses(self, forward: Forward, example: Any) -> tuple[Tensor, Tensor | float]:
        """Each target's, and what a mixture of experts adds to each."""
        if isinstance(example, Labelled):
            return self._label_loss(forward, example), 0.0
        if isinstance(example, Seq2SeqExample):
            target = self._row(example.target)
            logits = forward(input_ids=self._row(example.prompt), labels=target).logits
            return F.cross_entropy(logits[0].float(), target[0], reduction="none"), 0.0
        assert isinstance(example, Example)
        routing = {"output_router_logits": True} if self._router_loss_weight else {}
        output = forward(input_ids=self._row(example.input_ids), use_cache=False, **routing)
        labels = self._row(example.labels)[0, 1:]
        logits = output.logits[0, :-1][labels != IGNORED].float()
        losses = F.cross_entropy(logits, labels[labels != IGNORED], reduction="none")
        return losses, self._router_loss_weight * output.aux_loss if routing else 0.0

    def _label_loss(self, forward: Forward, example: Labelled) -> Tensor:
        assert self._classes is not None
        inputs = {"input_ids": self._row(example.input_ids)}
        if example.token_type_ids.any():
            inputs["token_type_ids"] = self._row(example.token_type_ids)
        logits, target = forward(**inputs).logits.float(), self._classes.target(example.label)
        if self._classes.is_regression:
            return torch.square(logits[:, 0] - target)
        return -torch.log_softmax(logits, 1)[:, int(target)]

    def _row(self, tokens: Any) -> Tensor:
        return torch.tensor([tokens.tolist()], device=self._device)


@contextlib.contextmanager
def _in_full_precision() -> Iterator[None]:
    """--tf32 holds for the whole process."""
    asked = torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("highest")
    try:
        yield
    finally:
        torch.set_float32_matmul_precision(asked)
