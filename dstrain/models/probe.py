"""Choosing the fastest path that gives the model's own losses, by trying it at start-up."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dstrain.data.examples import Example
from dstrain.distributed.ranks import Ranks
from dstrain.errors import UserError, first_line
from dstrain.messages import notice
from dstrain.models.paths import SHORTEST_SHARED_PREFIX, ForwardPath
from dstrain.protocols import Inference

_LENGTHS = (11, 14, 7)
# Mean difference allowed between two runs' token losses, as a share of the losses' spread.
# Rounding stays well below these; a wrong scale or wrong positions come to a good part of it.
_TOLERANCE = {"fp32": 1e-3, "bf16": 1e-1, "fp16": 2e-2}
# With only a neighbour's tokens changed, the same kernels run on the same shapes.
_LEAK_SHARE = 0.1


@dataclass(frozen=True)
class Probe:
    model: Any
    engine: Inference
    ranks: Ranks
    precision: str
    max_length: int

    def choose_path(self, packing: bool) -> ForwardPath:
        plain = ForwardPath(False, False, self.model.config._attn_implementation)
        examples = self._examples(seed=0)
        expected = torch.cat([self._losses(plain, [example]) for example in examples])
        if not expected.isfinite().all():
            raise UserError(
                f"the model's loss is not finite in {self.precision} before any training\n"
                "Check its weights, or try another --precision."
            )
        paths = [replace(plain, packed=True, chunked_head=True)] if packing else []
        paths += [replace(plain, chunked_head=True), plain]
        reasons: list[str] = []
        for path in paths:
            faults = list(filter(None, self.ranks.gather(self._fault(path, examples, expected))))
            if not faults:
                if reasons:
                    notice(f"this model takes a slower path ({path}): {'; '.join(reasons)}")
                return path
            reasons += [] if faults[0] in reasons else faults[:1]
        raise UserError(
            "this model's tokens see the ones that follow them, so it is not a causal language "
            "model\nName a decoder-only model."
        )

    def _fault(self, path: ForwardPath, examples: list[Example], expected: Tensor) -> str | None:
        allowed = _TOLERANCE[self.precision] * float(expected.std()) + 1e-5
        try:
            path.install(self.model)
            losses = self._losses(path, examples)
            beside_another = self._losses(path, [self._examples(seed=1)[0], *examples[1:]])
        except Exception as error:  # a model can break in any way on inputs that it never expected
            return first_line(error)
        later = slice(examples[0].num_targets, None)
        if not (losses[later] - beside_another[later]).abs().mean() <= allowed * _LEAK_SHARE:
            return "packed examples would see each other"
        if not (losses - expected).abs().mean() <= allowed:
            return "the losses would differ from those of its own forward pass"
        return None

    def _losses(self, path: ForwardPath, examples: list[Example]) -> Tensor:
        batch = path.collate(examples, self.ranks.device)
        return self.engine.infer(partial(path.losses, batch=batch)).cross_entropy

    def _examples(self, seed: int) -> list[Example]:
        # Low ids, since the highest are often special tokens that stand for images or sound.
        highest = min(1000, self.model.config.get_text_config().vocab_size)
        prefix = np.random.RandomState(2).randint(highest, size=SHORTEST_SHARED_PREFIX)
        random = np.random.RandomState(seed)
        draws = [np.append(prefix, random.randint(highest, size=n - len(prefix))) for n in _LENGTHS]
        draws[0][len(prefix)] = 0  # so that it is packed first, where the others could see it
        rows = [tokens[: self.max_length].astype(np.int32) for tokens in draws]
        return [Example(tokens, tokens) for tokens in rows]
