"""ForwardPath, which collates examples and runs a causal language model on them."""

import itertools
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from dstrain.config.options import RunConfig
from dstrain.core.distributed.mesh import Axis
from dstrain.core.errors import Unsupported
from dstrain.core.tensors import take_rows, to_device
from dstrain.data.costs import shared_length
from dstrain.data.examples import IGNORED, Example, Labelled
from dstrain.data.images.references import outside_images
from dstrain.models import neftune
from dstrain.models.attention import BLOCK_ATTENTION, FLASH_ATTENTION, check_attention
from dstrain.models.fusing import can_fuse, fuse
from dstrain.models.head import LogitRule, SoftTargets, install_chunked_cross_entropy
from dstrain.models.kernels import FUSED, Kernels
from dstrain.models.layers import WANTED, body_of, last_mlp, set_attention, skip_unwanted_rows
from dstrain.models.mixers import mixers_of, separate_documents
from dstrain.models.packed_sequences import PackedSequences
from dstrain.models.parallel.sequence import OwnRows, own_rows, shard_row
from dstrain.models.recomputation import selective_recomputation
from dstrain.models.rope import scale_by_own_length
from dstrain.models.router_loss import router_losses
from dstrain.models.scores import take_over_temperature
from dstrain.models.sequence_hooks import relay_documents, unreached_attention
from dstrain.models.vision.inputs import Vision, blocks_of, refuse_images

# The model's input arrays, where each example's tokens are in them, and its other arguments.
_Layout = tuple[dict[str, Any], list[Any], dict[str, Any]]
_DUMMY = Example(np.zeros(2, np.int32), np.full(2, IGNORED, np.int32))


@dataclass(frozen=True)
class TokenBatch:
    inputs: dict[str, Any]  # The model's keyword arguments, with input_ids as [rows, width].
    predictors: Tensor  # [targets], the positions in the flattened rows that predict a target
    targets: Tensor  # [targets]
    counts: Tensor  # [examples], each one's number of targets
    places: Sequence[Tensor]  # each [length], an example's positions in the flattened rows
    # Under sequence parallelism, the inputs and the targets are only this rank's.
    own: OwnRows | None = None
    soft_targets: SoftTargets | None = None  # Their loss replaces the cross-entropy.
    noise: neftune.Noise | None = None


class Losses(NamedTuple):
    cross_entropy: Tensor  # [targets], or a scalar if summed
    hits: Tensor  # The number of targets that have the highest logit.
    router_loss: Tensor | None  # [examples], the router auxiliary loss of a mixture of experts


@dataclass(frozen=True)
class ForwardPath:
    """The optimisations that a forward pass uses. With none, it is the model's own."""

    packed: bool
    chunked_head: bool | None  # It is None for a classifier, which has no such head.
    own_attention: str  # The model's attention implementation, used when it is not packed.
    kernels: Kernels | None = None
    skips_rows: bool = False  # The last layer's MLP skips positions that have no target.
    flash: bool = False  # Layers use flash attention where it can express what they compute.
    is_causal: bool = True
    recomputes: bool = False  # It uses selective recomputation.
    sequence: Axis = Axis()  # noqa: RUF009 - the ranks over which the packed row is split
    temperature: float = 1.0  # The losses are those of the logits divided by this.
    vision: Vision | None = None  # With it, every micro-batch runs the vision tower.

    @classmethod
    def tuned(cls, model: Any, options: RunConfig, device: str) -> "ForwardPath":
        """Return the fastest path in plain PyTorch that the options allow, for the probe."""
        return cls(
            packed=options.packing,
            chunked_head=True,
            own_attention=model.config._attn_implementation,
            kernels=FUSED if options.fused_kernels and can_fuse(model) else None,
            skips_rows=options.packing and last_mlp(model) is not None,
            # On a GPU the step is bound by memory traffic, to which recomputing would add.
            recomputes=options.fused_kernels and device == "cpu",
        )

    def __str__(self) -> str:
        parts = [
            "packed" if self.packed else "padded",
            {True: "chunked loss", False: "full logits", None: None}[self.chunked_head],
            self.kernels and f"{self.kernels.name} kernels",
        ]
        return ", ".join(part for part in parts if isinstance(part, str))

    def install(self, model: Any) -> None:
        """Patch the model for this path, or raise `Unsupported` with the reason."""
        if self.packed:
            check_attention(model)
        fuse(model, self.kernels)
        separate_documents(model, self.packed)
        take_over_temperature(model, self.packed)
        relay_documents(model, mixers_of(model) + unreached_attention(model) if self.packed else [])
        skip_unwanted_rows(model, self.skips_rows)
        scale_by_own_length(model, self.sequence)
        ours = FLASH_ATTENTION if self.flash else BLOCK_ATTENTION
        attention = ours if self.packed else self.own_attention
        # A model that has only mixers, such as Mamba, has no attention to replace.
        if hasattr(model.config.get_text_config(), "num_attention_heads") or not mixers_of(model):
            set_attention(model, attention)
            if model.config._attn_implementation != attention:
                raise Unsupported("transformers has no way to tell it where an example ends")
        if self.chunked_head:
            rule = LogitRule.of(model.config.get_text_config()).at_temperature(self.temperature)
            install_chunked_cross_entropy(model.get_output_embeddings(), rule)

    def at_temperature(self, model: Any, temperature: float) -> "ForwardPath":
        (path := replace(self, temperature=temperature)).install(model)
        return path

    def collate(self, examples: Sequence[Example], device: torch.device) -> TokenBatch:
        examples = examples or [_DUMMY]
        arrays, positions, extras = self._laid_out(examples, device)
        arrays |= neftune.noise_arrays(examples, positions, arrays["input_ids"].shape)
        labels = np.concatenate([example.labels[1:] for example in examples])
        predictors = np.concatenate([own[:-1] for own in positions])
        on_device = partial(to_device, device=device, dtype=torch.int64)
        predictors, labels, own = predictors[labels != IGNORED], labels[labels != IGNORED], None
        if self.sequence.size > 1:
            arrays, extras["documents"] = shard_row(arrays, extras["documents"], self.sequence)
            slots, predictors, own = own_rows(predictors, extras["documents"], device)
            labels = labels[slots]
        if self.skips_rows:  # A dummy batch keeps one row, so that every weight gets a gradient.
            arrays[WANTED] = np.unique(predictors) if len(predictors) else np.zeros(1)
        noise = neftune.Noise.taken_from(arrays, device)
        inputs = {name: on_device(array) for name, array in arrays.items()}
        return TokenBatch(
            inputs | extras | {"use_cache": False},
            on_device(predictors),
            on_device(labels),
            on_device(np.array([example.num_targets for example in examples])),
            on_device(np.concatenate(positions)).split(list(map(len, positions))),
            own,
            noise=noise,
        )

    def _laid_out(self, examples: Sequence[Example], device: torch.device) -> _Layout:
        arrange = _packed if self.packed else _padded
        if not self.vision:
            refuse_images(examples)
            return arrange(examples)
        vision, everything = self.vision.with_an_image(examples)
        arrays, places, extras = arrange(everything)
        batch = vision.batch(arrays["input_ids"], everything, places, device)
        arrays["input_ids"] = batch.input_ids
        if not self.packed:  # The model then works out its own positions and masks.
            arrays |= batch.token_types
        elif batch.positions is not None:
            arrays["position_ids"] = batch.positions
        if self.packed and vision.is_bidirectional:
            blocks = blocks_of(batch.input_ids[0] == vision.processor.token_id)
            extras["documents"] = replace(extras["documents"], image_blocks=blocks)
        return arrays, places[: len(examples)], extras | batch.pixels

    def losses(
        self, model: Any, batch: TokenBatch, *, summed: bool = False, router_loss: bool = False
    ) -> Losses:
        inputs = batch.inputs | ({"output_router_logits": True} if router_loss else {})
        recomputing = selective_recomputation() if self.recomputes else nullcontext()
        with recomputing, neftune.added(batch.noise, model):
            output = (body_of(model) if self.chunked_head else model)(**inputs)
        if self.chunked_head:
            hidden = take_rows(output[0].flatten(0, 1), batch.predictors)  # [targets, hidden]
            losses, hits = model.get_output_embeddings()(
                hidden, batch.soft_targets or batch.targets, summed
            )
        elif batch.soft_targets:
            logits = take_rows(output.logits.flatten(0, 1), batch.predictors).float()
            gradient = logits.detach().clone()
            losses, is_hit = batch.soft_targets.losses(gradient, LogitRule())
            losses = losses + ((logits - logits.detach()) * gradient).sum(1)
            losses, hits = losses.sum() if summed else losses, is_hit.sum()
        else:
            logits = take_rows(output.logits.flatten(0, 1), batch.predictors).float()
            logits = logits if self.temperature == 1 else logits / self.temperature
            losses = F.cross_entropy(logits, batch.targets, reduction="sum" if summed else "none")
            hits = (logits.argmax(1) == batch.targets).sum()
        routed = output.router_logits if router_loss else None
        if batch.own:
            losses = batch.own.total(losses) if summed else batch.own.join(losses)
            hits, routed = batch.own.total(hits), routed and list(map(batch.own.gather, routed))
        router = router_losses(model, routed, batch.places) if routed else None
        return Losses(losses, hits, router)


def lay_out(
    examples: Sequence[Example | Labelled], is_causal: bool = True
) -> tuple[list[int], PackedSequences]:
    """Return the examples' order in a packed row and its layout, with shared prefixes once."""
    # An encoder's prefix depends on what follows it, so none is shared.
    if not (is_causal and all(one.shares_prefix for one in examples)):
        documents = PackedSequences(list(map(len, examples)), [0] * len(examples), is_causal)
        return list(range(len(examples))), documents
    # Sorting puts each example next to the one that shares its longest prefix.
    order = sorted(range(len(examples)), key=lambda index: examples[index].input_ids.tobytes())
    rows = [examples[index].input_ids for index in order]
    # Each example keeps at least its last token to itself.
    prefixes = [0, *(shared_length(one, other[:-1]) for one, other in itertools.pairwise(rows))]
    prefixes = [outside_images(*both, -1) for both in zip(rows, prefixes, strict=True)]
    lengths = [len(row) - shared for row, shared in zip(rows, prefixes, strict=True)]
    return order, PackedSequences(lengths, prefixes)


def _packed(examples: Sequence[Example]) -> _Layout:
    order, documents = lay_out(examples)
    prefixes = zip(order, documents.shared_prefixes, strict=True)
    arrays = {  # each [1, tokens]
        "input_ids": np.concatenate([examples[i].input_ids[n:] for i, n in prefixes])[None],
        "position_ids": documents.positions[None],
        # Given a mask, transformers leaves it to our attention to tell the documents apart.
        "attention_mask": np.ones((1, len(documents.positions)), np.int64),
    }
    return arrays, [documents.rows[index] for index in np.argsort(order)], {"documents": documents}


def _padded(examples: Sequence[Example]) -> _Layout:
    """Give each example a row. Right padding needs no mask, as a causal model never sees it."""
    width = max(map(len, examples))
    rows = [np.pad(example.input_ids, (0, width - len(example))) for example in examples]
    positions = [row * width + np.arange(len(example)) for row, example in enumerate(examples)]
    return {"input_ids": np.stack(rows)}, positions, {}
