"""A footprint gives the memory estimate a model's weights, activations and token counts."""

import math
from dataclasses import dataclass, replace
from typing import Protocol, Self

from dstrain.config.planning.batch import Batch
from dstrain.config.planning.facts import DataShape, ModelShape

# A transformer layer keeps about this many vectors of the hidden size for each token.
_VECTORS_PER_LAYER = 24
_VECTORS_IN_MLP = 14
_VECTORS_OUTSIDE_LAYERS = 4


@dataclass(frozen=True)
class Quantised:
    """These are the sizes of the quantised ones among a model's weights."""

    total: int = 0
    total_bytes: int = 0
    smallest_bytes: int = 0
    largest: int = 0
    most_bytes_in_a_module: int = 0  # ZeRO-3 gathers both weights of fused experts together.

    @property
    def bytes_per_weight(self) -> float:
        return self.total_bytes / self.total


@dataclass(frozen=True)
class Weights:
    """These are the sizes of a model's weights, in elements unless a name says bytes."""

    total: int
    trained: int
    largest: int  # the largest unquantised tensor, often the embedding
    largest_trained: int
    file_bytes: int = 0  # memory-mapped at once during loading
    stored_frozen: int = 0  # frozen weights that a checkpoint must hold, as the hub lacks them
    layers: int = 0  # those that support activation checkpointing
    active_share: float = 1.0  # the share that a token uses, which is less in a mixture of experts
    quantised: Quantised = Quantised()

    def bytes_at(self, width: float) -> float:
        """Return the bytes of all weights, if one that is not quantised takes `width`."""
        return width * (self.total - self.quantised.total) + self.quantised.total_bytes


@dataclass(frozen=True)
class Activations:
    """These are bytes per token of a micro-batch, unless a field says otherwise."""

    layers: float  # saved by all layers for the backward pass
    layer_inputs: float  # saved instead, if all layers use activation checkpointing
    one_layer: float
    mlp: float  # the MLP's part of one_layer, which a tiled MLP divides
    outside: float  # saved before and after the layers
    working: float  # temporary, on top of what is saved
    logits: float = 0  # for each target
    logit_rows: int | None = None  # the most targets whose logits exist at once
    weight_copies: int = 0  # bytes in all: autocast's copies of the layers' weights
    head_copies: int = 0  # bytes in all: the head's copy and its gradient, made with the loss
    untraced_because: str | None = None

    def logit_bytes(self, targets: int) -> float:
        return self.logits * min(targets, self.logit_rows or targets)

    @classmethod
    def by_rule_of_thumb(cls, model: ModelShape, element_bytes: int, why: str | None) -> Self:
        vector = model.hidden_size * element_bytes
        return cls(
            layers=model.num_layers * _VECTORS_PER_LAYER * vector,
            layer_inputs=model.num_layers * vector,
            one_layer=_VECTORS_PER_LAYER * vector,
            mlp=_VECTORS_IN_MLP * vector,
            outside=_VECTORS_OUTSIDE_LAYERS * vector,
            working=_VECTORS_PER_LAYER * vector / 2,
            untraced_because=why,
        )


@dataclass(frozen=True)
class Load:
    """A load is a rank's work in its heaviest step."""

    tokens: int  # in its fullest micro-batch, with any padding
    targets: int  # in that micro-batch
    micro_batches: int
    step_tokens: int  # in all of its micro-batches
    # The tokens and targets of a short run's first step, left out of `tokens` and `targets`.
    first_step: tuple[int, int] = (0, 0)
    is_bound: bool = False  # an upper bound, since the examples' lengths are not known

    @property
    def share_of_targets(self) -> float:
        tokens, targets = max((self.tokens, self.targets), self.first_step)
        return targets / tokens

    def split(self, ranks: int) -> Self:
        """Return the load of one of the ranks that share each micro-batch's tokens."""
        tokens, first = (math.ceil(count / ranks) for count in (self.tokens, self.first_step[0]))
        first_step = first, min(first, self.first_step[1])
        return replace(
            self, tokens=tokens, targets=min(tokens, self.targets), first_step=first_step
        )

    @classmethod
    def at_most(cls, batch: Batch, longest: int) -> Self:
        """Return the load if every example were as long as the longest."""
        per_rank = math.ceil(batch.sequences / batch.data_size)
        tokens = min(batch.micro_size, per_rank) * longest
        return cls(tokens, tokens, math.ceil(per_rank / batch.micro_size), per_rank * longest)


class Footprint(Protocol):
    @property
    def weights(self) -> Weights: ...

    def activations(
        self, precision: str, casts_weights: bool, casts_frozen: bool
    ) -> Activations: ...

    def load(self, batch: Batch, total_steps: int) -> Load: ...


@dataclass(frozen=True)
class RoughFootprint:
    """This is the footprint of a model that is known only by its shape."""

    weights: Weights
    model: ModelShape
    data: DataShape
    why: str | None

    def activations(self, precision: str, casts_weights: bool, casts_frozen: bool) -> Activations:
        return Activations.by_rule_of_thumb(self.model, 4 if precision == "fp32" else 2, self.why)

    def load(self, batch: Batch, total_steps: int) -> Load:
        return Load.at_most(batch, self.data.longest)
