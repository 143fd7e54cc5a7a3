"""Loading a model's weights and preparing it for training."""

import re
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from dstrain.core.logs.messages import notice
from dstrain.core.tensors import Placement
from dstrain.models.converters import Conversion, convert
from dstrain.models.fresh import draw_weights
from dstrain.models.model_spec import ModelSpec
from dstrain.models.quantised.settling import dequantised_format
from dstrain.models.quantised.streaming import StreamingLoader


class ModelLoader:
    def __init__(self, spec: ModelSpec, placement: Placement, dequantises: bool = False) -> None:
        """With `dequantises`, a quantised model gets plain weights that have the same values."""
        self._spec, self._placement, self._dequantises = spec, placement, dequantises
        self._meta_model = spec.meta_model()  # During loading, ZeRO-3 would shard it.

    def __call__(self, dtype: torch.dtype) -> tuple[Any, Conversion]:
        spec, source, gather = self._spec, self._spec.source, self._placement.gather
        conversion = Conversion(spec, gather)
        if source.from_scratch:
            trust = {"trust_remote_code": source.trust_remote_code}
            model = spec.auto_class.from_config(spec.config(), dtype=dtype, **trust)
            conversion.new = _parameter_names(model)
        else:
            model = (self._stream if source.is_streamed else self._read)(dtype, conversion)
            self._tell_of_missing(conversion.new)
        draw_weights(model, self._meta_model, conversion.new, spec.options.seed, gather)
        return convert(model, conversion), conversion

    def _replaced_head(self) -> tuple[str | None, set[str]]:
        """Return the layer that the files have for other classes, if any, and its parameters."""
        if not self._spec.replaces_base_head:
            return None, set()
        head = [n for n, m in self._meta_model.named_modules() if isinstance(m, nn.Linear)][-1]
        return head, {n for n in _parameter_names(self._meta_model) if n.rpartition(".")[0] == head}

    def _stream(self, dtype: torch.dtype, conversion: Conversion) -> Any:
        source = self._spec.source
        if source.stored_as and (kind := dequantised_format(source.stored_as)):
            notice(
                f"{source.base} is published in {kind}, which cannot be trained, so its weights "
                "are dequantised as they load"
            )
        loader = StreamingLoader(self._spec, self._placement, dtype, self._dequantises)
        loaded = loader.load(without=self._replaced_head()[1])
        conversion.new = _parameter_names(self._meta_model) - loaded.read.keys()
        conversion.base = {"weights": loaded.read, "transposed": loaded.transposed}
        return loaded.model

    def _read(self, dtype: torch.dtype, conversion: Conversion) -> Any:
        spec, source = self._spec, self._spec.source
        common = {"dtype": dtype, "trust_remote_code": source.trust_remote_code}
        head, replaced = self._replaced_head()
        if head:
            # ZeRO-3's loader needs the first of these, and the plain loader the second.
            common["key_mapping"] = {rf"^{re.escape(head)}\.": "replaced."}
            common["ignore_mismatched_sizes"] = True
        model, report = spec.auto_class.from_pretrained(
            source.base,
            config=spec.config(),
            revision=source.commit,
            output_loading_info=True,
            use_kernels=False,  # Hub kernels are not probed, and replace ours at every `train()`.
            **common,
        )
        names = dict(model.named_parameters(remove_duplicate=False))
        read = {weight for name, weight in names.items() if name not in report["missing_keys"]}
        missing = {name for name, parameter in names.items() if parameter not in read}
        conversion.new = self._read_dropped(model, missing - replaced) | replaced
        return model

    def _tell_of_missing(self, missing: set[str]) -> None:
        spec, source, adapter = self._spec, self._spec.source, self._spec.source.adapter
        if lacking := {name for name in missing if not (adapter and adapter.holds(name))}:
            why = "has other classes, so it lacks" if spec.replaces_head else "lacks"
            notice(
                f"{source.name} {why} {len(lacking)} weight(s), such as {min(lacking)}; "
                "they start random"
            )

    @torch.no_grad()
    def _read_dropped(self, model: Any, missing: set[str]) -> set[str]:
        """Read the missing weights that the files do hold, and return the rest.

        transformers' renaming of legacy keys garbles a few that are already correct. Its plain
        loader then falls back to the original key, but its ZeRO-3 loader drops the tensor.
        """
        paths = self._spec.source.fetch_weights() if missing else []
        for path in (one for one in paths if one.suffix == ".safetensors"):
            with safe_open(path, "pt") as file:
                found = missing.intersection(file.keys())
                for name in sorted(found):
                    with self._placement.gather(parameter := model.get_parameter(name)):
                        parameter.copy_(file.get_tensor(name))
            missing = missing - found
        return missing


def _parameter_names(model: nn.Module) -> set[str]:
    return {name for name, _ in model.named_parameters(remove_duplicate=False)}
