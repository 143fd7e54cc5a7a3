"""Choosing the fastest path that gives the model's own losses, by trying it at start-up."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dstrain.config.options import RunConfig
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import Unsupported, UserError
from dstrain.core.logs import log_file
from dstrain.core.logs.messages import notice
from dstrain.core.protocols import Inference
from dstrain.data.costs import SHORTEST_SHARED_PREFIX
from dstrain.data.examples import Example
from dstrain.models.attention import has_flash_attention, suits_flash_attention
from dstrain.models.kernels import Kernels, compiled, ligers
from dstrain.models.paths import ForwardPath

_LENGTHS = (11, 14, 7)
# Two runs' token losses may differ on average by this share of the losses' standard deviation.
# Rounding stays well below these limits, and a wrong scale or wrong positions exceed them.
_TOLERANCE = {"fp32": 1e-3, "bf16": 1e-1, "fp16": 2e-2}
# The limit for leaks is tighter: with only a neighbour's tokens changed, rounding is the same.
_LEAK_SHARE = 0.1


@dataclass(frozen=True)
class Probe:
    model: Any
    engine: Inference
    ranks: Ranks
    precision: str
    max_length: int

    def choose_path(self, options: RunConfig, has_liger: bool) -> ForwardPath:
        tuned = ForwardPath.tuned(self.model, options)
        plain = ForwardPath(False, False, tuned.own_attention)
        expected = torch.cat([self._losses(plain, [one]) for one in self._examples(seed=0)])
        if not expected.isfinite().all():
            raise UserError(
                f"the model's loss is not finite in {self.precision} before any training\n"
                "Check its weights, or try another --precision."
            )
        fault_of = partial(self._fault, expected=expected)
        kernels = self._kernels(tuned, options.torch_compile, has_liger)
        has_flash = self.precision != "fp32" and has_flash_attention(self.ranks.device, torch.half)
        flash = tuned.packed and has_flash and suits_flash_attention(self.model)
        fastest = replace(tuned, kernels=next(iter(kernels), None), flash=flash)
        if not fault_of(fastest):
            return fastest

        path = _fastest_correct_path(plain, tuned.packed, fault_of)
        wanted: dict[str, Any] = {f"{one.name} kernels": {"kernels": one} for one in kernels[::-1]}
        if path.packed and fastest.skips_rows:
            wanted["skipping positions with no target"] = {"skips_rows": True}
        if path.packed and fastest.flash:
            wanted["flash attention"] = {"flash": True}
        for name, change in wanted.items():
            if fault := fault_of(replace(path, **change)):
                notice(f"this model goes without {name}: {fault}")
            else:
                path = replace(path, **change)
        path.install(self.model)
        return path

    def _kernels(self, tuned: ForwardPath, compiles: bool, has_liger: bool) -> list[Kernels]:
        """Return the sets of kernels that work on every rank, the fastest first."""
        if not tuned.kernels:
            if compiles:
                notice("--torch_compile finds no norm, rotary embedding or gate that it knows")
            return []
        device, make = self.ranks.device, compiled if compiles else ligers
        if not compiles and not (has_liger and device.type == "cuda"):
            return [tuned.kernels]
        name, need = ("torch.compile", "C++ compiler") if compiles else ("Liger", "Triton")
        failure = f"it fails on this machine, perhaps for want of a working {need}"
        if fault := self._on_any_rank(lambda: make().try_out(device), failure):
            notice(f"going without {name}: {fault}")
            return [tuned.kernels]
        return [make(), tuned.kernels]

    def _fault(self, path: ForwardPath, expected: Tensor) -> str | None:
        failure = "its code in transformers cannot run that way"
        if path.packed and not (path.kernels or path.skips_rows or path.flash):
            failure = "its code in transformers cannot run packed examples"
        return self._on_any_rank(partial(self._compare, path, expected), failure)

    def _on_any_rank(self, attempt: Callable[[], str | None], failure: str) -> str | None:
        """Return why the attempt failed. An exception is for the log; the user reads `failure`."""
        try:
            fault = attempt()
        except Unsupported as reason:
            fault = str(reason)
        except Exception:  # A model can fail in any way on inputs that it never expected.
            log_file.write(f"The start-up probe ruled out a faster path:\n{traceback.format_exc()}")
            fault = failure
        return next(filter(None, self.ranks.gather(fault)), None)

    def _compare(self, path: ForwardPath, expected: Tensor) -> str | None:
        allowed = _TOLERANCE[self.precision] * float(expected.std()) + 1e-5
        examples = self._examples(seed=0)
        path.install(self.model)
        losses = self._losses(path, examples)
        beside_another = self._losses(path, [self._examples(seed=1)[0], *examples[1:]])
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
        # Use low ids, since the highest are often special tokens that stand for images or sound.
        highest = min(1000, self.model.config.get_text_config().vocab_size)
        prefix = np.random.RandomState(2).randint(highest, size=SHORTEST_SHARED_PREFIX)
        random = np.random.RandomState(seed)
        draws = [np.append(prefix, random.randint(highest, size=n - len(prefix))) for n in _LENGTHS]
        draws[0][len(prefix)] = 0  # It is then packed first, where the others could see it.
        rows = [tokens[: self.max_length].astype(np.int32) for tokens in draws]
        # Each has a prompt, whose positions a path may skip.
        return [Example.of(tokens, len(tokens) // 3) for tokens in rows]


def _fastest_correct_path(
    plain: ForwardPath, packing: bool, fault_of: Callable[[ForwardPath], str | None]
) -> ForwardPath:
    paths = [replace(plain, packed=True, chunked_head=True)] if packing else []
    reasons: dict[str, None] = {}
    for path in (*paths, replace(plain, chunked_head=True), plain):
        if not (fault := fault_of(path)):
            if reasons:
                notice(f"this model takes a slower path ({path}): {'; '.join(reasons)}")
            return path
        reasons[fault] = None
    raise UserError(
        "this model's tokens see the ones that follow them, so it is not a causal language "
        "model\nName a decoder-only model."
    )
