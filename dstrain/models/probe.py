"""Choosing the fastest path that gives the model's own losses, by trying it at start-up."""

import traceback
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dstrain.config.options import RunConfig
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import Unsupported, UserError
from dstrain.core.logs import log_file
from dstrain.core.logs.messages import notice
from dstrain.core.protocols import Inference
from dstrain.core.tensors import DTYPES
from dstrain.data.costs import SHORTEST_SHARED_PREFIX
from dstrain.data.examples import Example
from dstrain.data.images.processor import Processor
from dstrain.models.attention import has_flash_attention, suits_flash_attention
from dstrain.models.fused_lora import is_plain_lora
from dstrain.models.gradient_check import GradientCheck
from dstrain.models.head import LogitRule
from dstrain.models.kernels import Kernels, compiled, ligers
from dstrain.models.packed_sequences import PackedSequences
from dstrain.models.paths import ForwardPath
from dstrain.models.vision.inputs import Vision

_LENGTHS = (11, 14, 7)
# Two runs' token losses may differ on average by this share of the losses' standard deviation.
# Rounding stays well below these limits, and a wrong scale or wrong positions exceed them.
TOLERANCE = {"fp32": 1e-3, "bf16": 1e-1, "fp16": 2e-2}
# The limit for leaks is tighter: with only a neighbour's tokens changed, rounding is the same.
_LEAK_SHARE = 0.1


class KernelLibraries(NamedTuple):
    """Which libraries of GPU kernels are installed."""

    liger: bool
    triton: bool


@dataclass(frozen=True)
class Probe:
    model: Any
    engine: Inference
    ranks: Ranks
    precision: str
    max_length: int
    vision: Vision | None = None
    _kernels_run: set[str] = field(default_factory=set)  # by attention, on any packed path

    def choose_path(self, options: RunConfig, libraries: KernelLibraries) -> ForwardPath:
        tuned = ForwardPath.tuned(self.model, options, self.ranks.device.type)
        tuned = replace(tuned, vision=self.vision)
        plain = ForwardPath(False, False, tuned.own_attention, vision=self.vision)
        if self.vision:
            self._check_takes_images(plain)
        expected = torch.cat([self._losses(plain, [one]) for one in self._examples(seed=0)])
        if not expected.isfinite().all():
            raise UserError(
                f"the model's loss is not finite in {self.precision} before any training\n"
                "Check its weights, or try another --precision."
            )
        fault_of = partial(self._fault, expected=expected)
        kernels = self._kernels(tuned, options.torch_compile, libraries)
        flash = tuned.packed and self._can_use_flash()
        fastest = replace(tuned, kernels=next(iter(kernels), None), flash=flash)
        if not fault_of(fastest):
            return fastest

        path = _fastest_correct_path(plain, tuned.packed, fault_of)
        wanted: dict[str, Any] = {f"{one.name} kernels": {"kernels": one} for one in kernels[::-1]}
        if tuned.recomputes:
            wanted["selective recomputation"] = {"recomputes": True}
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

    def split_sequence(self, path: ForwardPath | None) -> ForwardPath:
        """Install and return the path with its row split over the mesh's sequence axis."""
        axis, fault = self.ranks.mesh.sequence, "its examples cannot be packed"
        if path and path.packed:
            whole, split = (
                self.engine.infer(partial(self._results, path)),
                replace(path, sequence=axis),
            )

            def compare() -> str | None:
                split.install(self.model)
                error = (self.engine.infer(partial(self._results, split)) - whole).abs().mean()
                is_same = error <= TOLERANCE[self.precision] * whole.std() + 1e-5
                return None if is_same else "its tokens meet outside attention"

            if not (fault := self._on_any_rank(compare, "its code needs the whole row") or ""):
                return split
        raise UserError(
            f"this model cannot run with --sequence_parallel_size {axis.size}: {fault}\n"
            "Pass --sequence_parallel_size 1."
        )

    def attention_in_training(self, path: ForwardPath) -> str | None:
        """Name the attention that the installed path runs, which dropout can change."""
        if not path.packed:
            return f"transformers' {path.own_attention}"
        if not path.flash:
            return "block" if self._kernels_run else None

        def run(model: Any) -> list[str]:
            layers = [one for one in model.modules() if "Attention" in type(one).__name__]
            for layer in layers:
                layer.training = True
            _, documents = self._measure(path, self._examples(seed=0), model)
            for layer in layers:
                layer.training = False
            return sorted(documents.kernels, reverse=True) if documents else []

        return " and ".join(self.engine.infer(run)) or None

    def _check_takes_images(self, plain: ForwardPath) -> None:
        def run() -> None:
            self._losses(plain, self._examples(seed=0)[:1])

        if fault := self._on_any_rank(run, "its forward pass fails on its processor's output"):
            raise UserError(
                f"a {self.model.config.model_type} model cannot be given images: {fault}\n"
                "Name a model of another family, or pass --ignore_columns images."
            )

    def check_tower_keeps_step(self, path: ForwardPath) -> None:
        """Refuse a model whose calls depend on its images, since ZeRO-3 gathers at each call."""
        calls: list[Any] = []
        text, examples = set(self.model.get_decoder().modules()), self._examples(seed=0)
        with ExitStack() as hooks:
            for module in set(self.model.modules()) - text:
                if any(True for _ in module.parameters(recurse=False)):
                    record = module.register_forward_pre_hook(lambda one, _: calls.append(one))
                    hooks.enter_context(record)
            self._losses(path, examples[:1])
            for_one, calls[:] = list(calls), []
            self._losses(path, examples[:2])
        if calls != for_one:
            raise UserError(
                f"a {self.model.config.model_type} model calls a layer once for each image, so "
                "ZeRO-3's ranks would wait for each other\nUse ZeRO-2, with QLoRA if need be."
            )

    def _can_use_flash(self) -> bool:
        has_flash = has_flash_attention(self.ranks.device, DTYPES[self.precision])
        has_varlen = torch.__version__ >= "2.11"  # It compares as a version, not as text.
        return has_flash and has_varlen and suits_flash_attention(self.model)

    def _kernels(
        self, tuned: ForwardPath, compiles: bool | None, libraries: KernelLibraries
    ) -> list[Kernels]:
        """Return the sets of kernels that work on every rank, the fastest first."""
        if not tuned.kernels:
            if compiles:
                notice("--torch_compile finds no norm, rotary embedding or gate that it knows")
            return []
        device, is_gpu = self.ranks.device, self.ranks.device.type == "cuda"
        if compiles is None:
            trains = any(weight.requires_grad for weight in self.model.parameters())
            compiles = trains and is_gpu and libraries.triton and not libraries.liger
        if not compiles and not (libraries.liger and is_gpu):
            return [tuned.kernels]
        name, make = ("torch.compile", compiled) if compiles else ("Liger", ligers)
        need = "Triton" if is_gpu else "C++ compiler"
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
        allowed = TOLERANCE[self.precision] * float(expected.std()) + 1e-5
        examples, device = self._examples(seed=0), self.ranks.device
        gradients = GradientCheck(device, DTYPES[self.precision], TOLERANCE[self.precision])
        watched = replace(path, kernels=path.kernels and gradients.watching(path.kernels))
        watched.install(self.model)
        losses, documents = self.engine.infer(partial(self._measure, watched, examples))
        path.install(self.model)
        beside_another = self._losses(path, [self._examples(seed=1)[0], *examples[1:]])
        later = slice(examples[0].num_targets, None)
        if not (losses[later] - beside_another[later]).abs().mean() <= allowed * _LEAK_SHARE:
            return "packed examples would see each other"
        if not (losses - expected).abs().mean() <= allowed:
            return "the losses would differ from those of its own forward pass"
        if documents:
            self._kernels_run.update(documents.kernels)
            gradients.flash_attention(documents)
        if path.chunked_head:
            gradients.head(LogitRule.of(self.model.config.get_text_config()))
        if path.kernels and any(map(is_plain_lora, self.model.modules())):
            gradients.lora()
        return gradients.fault

    def _results(self, path: ForwardPath, model: Any) -> Tensor:
        """Return what a task would see of a few examples."""
        return self._measure(path, self._examples(seed=0), model)[0]

    def _losses(self, path: ForwardPath, examples: list[Example]) -> Tensor:
        return self.engine.infer(partial(self._measure, path, examples))[0]

    def _measure(
        self, path: ForwardPath, examples: list[Example], model: Any
    ) -> tuple[Tensor, PackedSequences | None]:
        """Return the [targets] values to compare, and the layout of a packed row."""
        path = replace(path, vision=path.vision and path.vision.without_tiles)
        batch = path.collate(examples, self.ranks.device)
        return path.losses(model, batch).cross_entropy, batch.inputs.get("documents")

    def _examples(self, seed: int) -> list[Example]:
        # Use low ids, since the highest are often special tokens that stand for images or sound.
        highest = min(1000, self.model.config.get_text_config().vocab_size)
        prefix = np.random.RandomState(2).randint(highest, size=SHORTEST_SHARED_PREFIX)
        random = np.random.RandomState(seed)
        draws = [np.append(prefix, random.randint(highest, size=n - len(prefix))) for n in _LENGTHS]
        draws[0][len(prefix)] = 0  # It is then packed first, where the others could see it.
        rows = [tokens[: self.max_length].astype(np.int32) for tokens in draws]
        if self.vision:
            return _with_images(rows, self.vision.without_tiles.processor)
        # Each has a prompt, whose positions a path may skip.
        return [Example.of(tokens, len(tokens) // 3) for tokens in rows]


def _with_images(rows: list[Any], processor: Processor) -> list[Example]:
    """Put an image into each row. The last two share theirs, and all that comes before it."""
    at, examples = SHORTEST_SHARED_PREFIX + 1, []
    rows = [np.where(row == processor.token_id, row ^ 1, row) for row in rows]
    for number, row in enumerate(rows):
        image = processor.sample(min(number, 1))
        ids = np.concatenate([rows[min(number, 1)][:at], image.input_ids, row[at:]])
        examples.append(Example.of(ids, at + len(image)).with_images(image.images))
    return examples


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
