"""The memory footprint of a Hugging Face model, traced through the code that will train it."""

import functools
import traceback
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from dstrain.config.planning.batch import Batch
from dstrain.config.planning.footprint import Activations, Load
from dstrain.core.errors import Unsupported
from dstrain.core.logs import log_file
from dstrain.core.tensors import DTYPES
from dstrain.data.corpus import Corpus
from dstrain.models import head
from dstrain.models.flops import active_share
from dstrain.models.memory.loads import heaviest_load
from dstrain.models.memory.meta_model import count_weights, fastest_path, trainable_meta_model
from dstrain.models.memory.tracing import Tracer
from dstrain.models.model_spec import ModelSpec
from dstrain.models.parallel.splitting import splitting_of
from dstrain.models.scheduling import scheduler_for
from dstrain.models.vision.tower import TowerCost

_WORTH_TRACING = 2**23  # Below this many bytes of activations, the rule of thumb will do.
_COPIES_OF_LOGITS = 3  # These are the logits, their log-probabilities and the gradient.


class TracedFootprint:
    """A footprint that computes and caches each estimate when it is first asked for."""

    def __init__(
        self, spec: ModelSpec, corpus: Corpus, device: str, is_plain: bool = False
    ) -> None:
        self._device = device
        self._spec, self._corpus, self._shape = spec, corpus, spec.shape()
        self._meta_model = trainable_meta_model(spec)
        weights, dtype = count_weights(self._meta_model), getattr(spec.source.config, "dtype", None)
        width = dtype.itemsize if isinstance(dtype, torch.dtype) else 4
        file_bytes = 0 if spec.source.from_scratch else width * weights.total
        if spec.source.is_streamed:  # One tensor is mapped and read, and its share then copied.
            file_bytes = (width + 4) * max(weights.largest, weights.quantised.largest)
        # A checkpoint refers to the hub or to a quantised base, instead of storing frozen weights.
        stored_frozen = (
            0 if spec.source.commit or spec.source.quantisation else weights.stored_frozen
        )
        active = active_share(self._meta_model)
        self.weights = replace(
            weights, file_bytes=file_bytes, stored_frozen=stored_frozen, active_share=active
        )
        self._path = fastest_path(spec, self._meta_model, device, is_plain)
        self.splitting = splitting_of(self._meta_model, spec, self._path)
        self._activations: dict[tuple[str, bool, bool], Activations] = {}
        self._loads: dict[tuple[Batch, int], Load] = {}

    def activations(self, precision: str, casts_weights: bool, casts_frozen: bool) -> Activations:
        if (key := (precision, casts_weights, casts_frozen)) not in self._activations:
            found = self._trace_or_guess(DTYPES[precision], casts_weights, casts_frozen)
            self._activations[key] = self._with_tower(self._with_chunks(found), DTYPES[precision])
        return self._activations[key]

    def load(self, batch: Batch, total_steps: int) -> Load:
        if (key := (batch, total_steps)) not in self._loads:
            longest = self._corpus.shape.longest
            scheduler = scheduler_for(self._spec, self._meta_model, self._path, batch, longest)
            load = heaviest_load(self._corpus, scheduler, batch, total_steps)
            if self._path and self._path.chunked_head is False:  # Every token gets logits.
                load = replace(load, targets=load.tokens, first_step=(load.first_step[0],) * 2)
            self._loads[key] = load
        return self._loads[key]

    @functools.cached_property
    def _tracer(self) -> Tracer:
        return Tracer(self._meta_model, self._shape.hidden_size, self._device)

    def _trace_or_guess(
        self, dtype: torch.dtype, casts_weights: bool, casts_frozen: bool
    ) -> Activations:
        guess = Activations.by_rule_of_thumb(self._shape, dtype.itemsize, None)
        if self._spec.task.generates:
            vocabulary = self._meta_model.config.get_text_config().vocab_size
            guess = replace(guess, logits=_COPIES_OF_LOGITS * 4 * vocabulary)
        if (guess.layers + guess.logits) * self._corpus.shape.longest < _WORTH_TRACING:
            return guess
        is_mixed = dtype != torch.float32 and not casts_weights
        weight_dtype, autocast = (torch.float32, dtype) if is_mixed else (dtype, None)
        limit = self._corpus.encoder.max_length

        def tokens(length: int) -> Any:
            return np.ones(self._tracer.unambiguous(min(length, limit), limit), np.int32)

        try:
            sample = self._spec.task.trace_sample(self._corpus, self._path, tokens)
            return self._tracer.trace(
                *sample, weight_dtype, dtype if casts_frozen else weight_dtype, autocast
            )
        except Unsupported as reason:
            return replace(guess, untraced_because=f"the model cannot be traced: {reason}")
        except Exception:  # A model can fail in any way on fake tensors.
            log_file.write(traceback.format_exc())
            return replace(guess, untraced_because="the model cannot be traced without its weights")

    def _with_tower(self, text: Activations, dtype: torch.dtype) -> Activations:
        """Add the vision tower by rule of thumb, since its code reads the values of its inputs."""
        tower = TowerCost.of(self._meta_model, self._spec)
        scale = dtype.itemsize * (self._corpus.image_share or 1.0)
        layer_input, one_layer = scale * tower.layer_input, scale * tower.one_layer
        if not tower.is_trained:  # It has freed all but its output when the text layers begin.
            working = max(text.working, one_layer - text.layers)
            return replace(text, outside=text.outside + 2 * layer_input, working=working)
        return replace(
            text,
            layers=text.layers + tower.layers * one_layer,
            layer_inputs=text.layer_inputs + tower.layers * layer_input,
            one_layer=max(text.one_layer, one_layer),
        )

    def _with_chunks(self, traced: Activations) -> Activations:
        if not (self._path and self._path.chunked_head):
            return traced
        # The trace has too few targets to show their hidden states or the size of a chunk.
        vocabulary = self._meta_model.config.get_text_config().vocab_size
        outside = traced.outside + 2 * 4 * self._shape.hidden_size
        logit_rows = max(1, head.CHUNK_ELEMENTS[self._device] // vocabulary)
        return replace(traced, outside=outside, logit_rows=logit_rows)
