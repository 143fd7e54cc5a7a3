"""Check that an example's losses do not depend on the others in its micro-batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from dstrain.core.protocols import Inference
from dstrain.workflows.check.agreement import NOISE_FACTOR
from dstrain.workflows.check.findings import Finding, within
from dstrain.workflows.check.reference import Reference

_EXAMPLES = 3
_TOLERANCE, _ROUNDED_TOLERANCE = 1e-4, 2**-7
LEAK = "attention leaks between examples"


@dataclass(frozen=True)
class Neighbours:
    """The run's losses on a few examples, in one micro-batch and in one each."""

    examples: Sequence[Any]
    together: Tensor
    alone: Tensor
    is_packed: bool

    @classmethod
    def measure(cls, task: Any, engine: Inference, step: Sequence[Any], device: Any) -> Self:
        """Measure the losses. Every rank must call this, since ZeRO-3 gathers the weights."""
        if are_pairs := len(step[0].sequences) > 1:  # Two answers share a prompt in a packed row.
            step = [sequence for example in step[:2] for sequence in example.sequences]
        examples, path = sorted(step, key=len)[:_EXAMPLES], getattr(task, "path", None)

        def losses(some: Sequence[Any]) -> Tensor:
            """Return each target's loss for a decoder. The other tasks give only a sum."""
            if path and path.chunked_head is not None:
                compute = partial(path.losses, batch=path.collate(some, device))
                return engine.infer(compute).cross_entropy.double().cpu()
            if are_pairs:  # A reward model's scores stand in for losses.
                scored = engine.infer(partial(task.predict, examples=some))
                return torch.tensor([one["prediction"] for one in scored], dtype=torch.float64)
            (total,) = engine.infer(partial(task.sums, batch=task.collate(some))).losses.values()
            return total.double().cpu().view(1)

        alone = torch.cat([losses([example]) for example in examples])
        return cls(examples, losses(examples), alone, bool(path and path.packed))

    def judge(self, reference: Reference, is_rounded: bool) -> Finding:
        if len(self.examples) < 2:
            return Finding("packing", "n/a", "the data has one example")
        plain = [reference.losses(example).double() for example in self.examples]
        is_by_target = len(self.together) == len(self.alone)
        expected = torch.cat(plain) if is_by_target else torch.stack([one.sum() for one in plain])
        change = float((self.together - self.alone.sum_to_size(self.together.shape)).abs().sum())
        size = max(float(expected.abs().sum()), len(expected))
        allowed = (_ROUNDED_TOLERANCE if is_rounded else _TOLERANCE) * size
        allowed += NOISE_FACTOR * float((self.alone - expected).abs().sum())
        how = "packed" if self.is_packed else "padded"
        flag = "--packing false" if self.is_packed else "--per_device_train_batch_size 1"
        fault = (
            f"{LEAK}: {how} together, their losses are {change / size:.1%} off those that they "
            f"have alone. Pass {flag}."
        )
        measured = f"losses are the same {how} together as alone, {within(change / size)}"
        return Finding.of("packing", measured, None if change <= allowed else fault)
