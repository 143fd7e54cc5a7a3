"""The start-up probe for a sequence classifier, which is either packed or left as it is."""

from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dstrain.core.logs.messages import notice
from dstrain.core.tensors import to_device
from dstrain.data.examples import Example, Labelled
from dstrain.models.packed_classifier import PackedInputs
from dstrain.models.packed_sequences import PackedSequences
from dstrain.models.paths import ForwardPath
from dstrain.models.probe import TOLERANCE, KernelLibraries, Probe


class ClassifierProbe(Probe):
    """It compares the body's last states, which show a fault more clearly than a few logits do."""

    def try_packing(self, tuned: ForwardPath, libraries: KernelLibraries) -> ForwardPath | None:
        """Install and return the fastest packed path that is exact, if there is one."""
        kernels = next(iter(self._kernels(tuned, False, libraries)), None)
        fastest = replace(tuned, kernels=kernels, flash=self._can_use_flash())
        plain = ForwardPath(False, None, tuned.own_attention)
        failure = "its code in transformers cannot run packed examples"
        faults: list[str] = []
        for path in dict.fromkeys((fastest, replace(tuned, kernels=None))):
            if not (fault := self._on_any_rank(partial(self._attempt, path, plain), failure)):
                if faults:
                    notice(f"this model takes a slower path ({path}): {faults[0]}")
                return path
            faults.append(fault)
        notice(f"this model takes a slower path (padded): {faults[-1]}")
        plain.install(self.model)
        return None

    def _attempt(self, path: ForwardPath, plain: ForwardPath) -> str | None:
        plain.install(self.model)
        examples = self._examples(seed=0)
        alone = (self.engine.infer(partial(self._outputs, plain, [one])) for one in examples)
        states, logits = map(torch.cat, zip(*(own[:2] for own in alone), strict=True))
        fault = self._compare(path, states)
        _, packed, _ = self.engine.infer(partial(self._outputs, path, examples))
        allowed = TOLERANCE[self.precision] * logits.abs().mean() + 1e-5
        is_pooled_alike = packed.shape == logits.shape and (packed - logits).abs().mean() <= allowed
        return fault or (None if is_pooled_alike else "it pools its tokens in a way of its own")

    def _results(self, path: ForwardPath, model: Any) -> Tensor:
        rows = [Labelled(one.input_ids, np.zeros(0, np.int32)) for one in self._examples(seed=0)]
        return PackedInputs.of(rows, model, path, self.ranks.device).logits(model).float()

    def _measure(
        self, path: ForwardPath, examples: list[Example], model: Any
    ) -> tuple[Tensor, PackedSequences | None]:
        states, _, documents = self._outputs(path, examples, model)
        return states, documents

    def _outputs(
        self, path: ForwardPath, examples: list[Example], model: Any
    ) -> tuple[Tensor, Tensor, PackedSequences | None]:
        """Return the [targets, hidden] states, the logits, and the layout if there is one."""
        seen, device, documents = [], self.ranks.device, None
        with model.base_model.register_forward_hook(lambda _, __, out: seen.append(out[0][0])):
            if path.packed:
                rows = [Labelled(one.input_ids, np.zeros(0, np.int32)) for one in examples]
                inputs = PackedInputs.of(rows, model, path, device)
                logits, places = inputs.logits(model), inputs.places
                documents = inputs.for_body["documents"]
            else:
                (ids,) = (to_device(one.input_ids[None], device, torch.int64) for one in examples)
                logits = model(input_ids=ids, attention_mask=torch.ones_like(ids)).logits
                places = [np.arange(ids.shape[1])]
        targets = [place[-one.num_targets :] for place, one in zip(places, examples, strict=True)]
        states = seen[0][to_device(np.concatenate(targets), device)]
        return states.float(), logits.float(), documents
