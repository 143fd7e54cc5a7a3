"""Loading a model's weights and preparing it for training."""

import re
from typing import Any

import torch
from safetensors import safe_open
from torch import nn

from dstrain.core.logs.messages import notice
from dstrain.models.converters import Conversion, convert
from dstrain.models.fresh import Gather, draw_weights
from dstrain.models.model_spec import ModelSpec


class ModelLoader:
    def __init__(self, spec: ModelSpec, gather: Gather) -> None:
        self._spec, self._gather = spec, gather
        self._meta_model = spec.meta_model()  # During loading, ZeRO-3 would shard it.

    def __call__(self, dtype: torch.dtype) -> tuple[Any, Conversion]:
        model, missing = self._read(dtype)
        draw_weights(model, self._meta_model, missing, self._spec.options.seed, self._gather)
        conversion = Conversion(self._spec, self._gather, new=missing)
        return convert(model, conversion), conversion

    def _read(self, dtype: torch.dtype) -> tuple[Any, set[str]]:
        """Return the model, and the names of the weights that its files lack."""
        spec, source = self._spec, self._spec.source
        common = {"dtype": dtype, "trust_remote_code": source.trust_remote_code}
        if source.from_scratch:
            model = spec.auto_class.from_config(spec.config(), **common)
            return model, set(dict(model.named_parameters(remove_duplicate=False)))
        head = None
        if spec.replaces_base_head:
            head = [n for n, m in self._meta_model.named_modules() if isinstance(m, nn.Linear)][-1]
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
        replaced = {name for name in names if name.rpartition(".")[0] == head}
        missing = self._read_dropped(model, missing - replaced) | replaced
        adapter = source.adapter
        if lacking := {name for name in missing if not (adapter and adapter.holds(name))}:
            why = "has other classes, so it lacks" if spec.replaces_head else "lacks"
            notice(
                f"{source.name} {why} {len(lacking)} weight(s), such as {min(lacking)}; "
                "they start random"
            )
        return model, missing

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
                    with self._gather(parameter := model.get_parameter(name)):
                        parameter.copy_(file.get_tensor(name))
            missing = missing - found
        return missing
