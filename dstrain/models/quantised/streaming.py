"""Loading a model one tensor at a time: each is read, quantised and sharded before the next.

transformers cannot do this for a model that is quantised in its files or as it loads. It gives
every rank all of such a model, and keeps all of its files mapped into memory meanwhile.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers.modeling_utils import set_quantized_state

from dstrain.checkpoint.base.files import Prequantised, weights_in
from dstrain.checkpoint.base.packing import Packing
from dstrain.checkpoint.naming import as_loaded, made_from
from dstrain.checkpoint.stored import LazyTensor
from dstrain.core.errors import UserError
from dstrain.core.tensors import Placement
from dstrain.models.model_spec import ModelSpec
from dstrain.models.quantised import weight as quantised
from dstrain.models.quantised.choosing import (
    choose_packings,
    frozen_among,
    is_transposed,
    stored_shape,
)


@dataclass
class Streamed:
    """A loaded model, and where its parameters came from."""

    model: Any
    read: dict[str, str] = field(default_factory=dict)  # A tied weight may have another name there.
    transposed: dict[str, bool] = field(default_factory=dict)  # of each weight that was quantised


@dataclass(frozen=True)
class StreamingLoader:
    spec: ModelSpec
    placement: Placement
    dtype: torch.dtype
    dequantises: bool = False  # Hold the values that quantising gives, as plain weights.

    @torch.no_grad()
    def load(self, without: Collection[str]) -> Streamed:
        """Load all but the named parameters. Those, and any that the files lack, are zeros."""
        source, loaded = self.spec.source, Streamed(self._meta_model_with_buffers())
        model, files = loaded.model, weights_in(source.weight_files(), source.stored_as)
        stored = {name: one for name, one in as_loaded(model, files).items() if name not in without}
        packings, in_fp32 = self._packings(model, stored), model._get_dtype_plan(self.dtype)
        for name, buffer in model.named_buffers():
            if name in stored:
                buffer.copy_(stored[name].read_full())
        ties = defaultdict[nn.Parameter, list[str]](list)
        for name, parameter in model.named_parameters(remove_duplicate=False):
            ties[parameter].append(name)
        for meta, names in ties.items():
            if (name := names[0]) in packings:
                self._load_quantised(loaded, name, stored[name], packings[name])
            else:
                keeps_fp32 = any(part in name for part in in_fp32)
                self._load_plain(loaded, names, stored, meta.float() if keeps_fp32 else meta)
        return loaded

    def _meta_model_with_buffers(self) -> Any:
        source = self.spec.source
        with set_quantized_state():  # Otherwise ZeRO-3 would allocate and shard every weight.
            model = self.spec.meta_model(self.dtype)
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, torch.zeros_like(buffer, device=self.placement.device))
        model.initialize_weights()  # It computes the buffers, such as the rotary frequencies.
        if model.can_generate():
            with contextlib.suppress(OSError):  # Not every model has the file.
                read = transformers.GenerationConfig.from_pretrained
                model.generation_config = read(source.base, revision=source.commit or "main")
        return model.eval()

    def _packings(self, model: Any, stored: Mapping[str, LazyTensor]) -> dict[str, Packing]:
        if not self.spec.source.is_prequantised:
            chosen = choose_packings(model, self.spec)
            return {name: packing for name, packing in chosen.items() if name in stored}
        packings = {}
        for name in frozen_among(list(stored), model, self.spec):
            if isinstance(origin := made_from(stored[name]), Prequantised):
                # Fused or split weights are quantised again, which is exact with fp32 scales.
                is_nested = origin.quantisation.is_nested and origin is stored[name]
                scheme = replace(origin.quantisation, is_nested=is_nested)
                packings[name] = Packing(scheme, stored_shape(model, name))
        return packings

    def _load_quantised(
        self, loaded: Streamed, name: str, stored: LazyTensor, packing: Packing
    ) -> None:
        model, device, (path, _, leaf) = loaded.model, self.placement.device, name.rpartition(".")
        loaded.read[name], loaded.transposed[name] = name, is_transposed(model, name)
        like = torch.empty(packing.shape, dtype=self.dtype, device="meta")
        like = like.T if loaded.transposed[name] else like
        if isinstance(stored, Prequantised):
            self._check_shape(name, stored, packing.shape)
            packed = stored.read_packed().to(device)
        else:
            self._check_shape(name, stored, like.shape)
            weight = stored.read_full()
            packed = packing.quantise(weight.T if loaded.transposed[name] else weight, device)
        if self.dequantises:
            values = packing.dequantise(packed, self.dtype).as_strided(like.shape, like.stride())
            model.get_submodule(path).register_parameter(leaf, nn.Parameter(values.contiguous()))
            return
        parameter = nn.Parameter(packed, requires_grad=False)
        quantised.install(model.get_submodule(path), leaf, packing, parameter, like)
        self.placement.shard(parameter)

    def _load_plain(
        self, loaded: Streamed, names: list[str], stored: Mapping[str, LazyTensor], meta: Tensor
    ) -> None:
        """Load a parameter under all of its names. It is untied where the files' values differ."""
        own = {
            name: self._read(loaded.model, name, stored[name], meta)
            for name in names
            if name in stored
        }
        first = next(iter(own), None)
        shared = own[first] if first else torch.zeros_like(meta, device="cpu")
        untied = [name for name in own if name != first and not torch.equal(own[name], shared)]
        tied = [name for name in names if name not in untied]
        for group, values in [(tied, shared), *(([name], own[name]) for name in untied)]:
            parameter = nn.Parameter(values, requires_grad=values.is_floating_point())
            self.placement.shard(parameter)
            for name in group:
                path, _, leaf = name.rpartition(".")
                loaded.model.get_submodule(path).register_parameter(leaf, parameter)
                if first:
                    loaded.read[name] = name if name in untied else first

    def _read(self, model: Any, name: str, stored: LazyTensor, meta: Tensor) -> Tensor:
        values = stored.read_full(meta.dtype)
        if isinstance(stored, Prequantised) and is_transposed(model, name):
            values = values.T.contiguous()
        self._check_shape(name, values, meta.shape)
        return values

    def _check_shape(self, name: str, stored: LazyTensor | Tensor, shape: tuple[int, ...]) -> None:
        if tuple(stored.shape) != tuple(shape):
            raise UserError(
                f"{name} has the shape {tuple(stored.shape)} in the files of "
                f"{self.spec.source.base}, but {tuple(shape)} by its config\n"
                "Check that they belong together, and that config.json says how it is quantised."
            )
