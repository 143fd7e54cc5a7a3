"""Converts weights between their names and layout in memory and in the source model's files.

transformers renames some weights as it loads them, and fuses others, such as a mixture's experts.
A checkpoint has them as they are in memory, but other programs know only the form on disk.
"""

import copy
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import torch
from transformers import core_model_loading as loading
from transformers.conversion_mapping import get_model_conversion_mapping

from dstrain.checkpoint.stored import LazyTensor

_Tensors = dict[str, torch.Tensor]


@dataclass(frozen=True)
class SourceNames:
    """Maps a model's weights in memory to the weights in its source files."""

    conversions: list[Any]  # the transformers weight conversions that the files need
    keys: dict[str, str] = field(default_factory=dict)  # name -> key on disk, if only renamed
    unloaded: list[str] = field(default_factory=list)  # keys that the model does not load

    @classmethod
    def match(cls, model: Any, source_keys: Iterable[str]) -> Self:
        """Follow each key as `from_pretrained` does. `model` may be on the meta device."""
        conversions = get_model_conversion_mapping(model)
        keys, unloaded = {}, []
        for key, name, converted in _follow(model, conversions, source_keys):
            if name is None:
                unloaded.append(key)
            elif not converted:
                keys[name] = key
        return cls([one for one in conversions if one.was_used()], keys, unloaded)

    @classmethod
    def usual(cls, model: Any) -> Self:
        """Return the names that `save_pretrained` gives a model that was made from a config."""
        conversions = get_model_conversion_mapping(model, add_legacy=False)
        return cls([one for one in conversions if not isinstance(one, loading.PrefixChange)])

    def restore(
        self, model: Any, weights: Mapping[str, LazyTensor], shapes: Mapping[str, Sequence[int]]
    ) -> Iterator[tuple[str, LazyTensor]]:
        """Yield the weights in their on-disk form, keeping each conversion's outputs together.

        `shapes` are those in the source's files, where they are known. No tensor is read yet.
        """
        model._weight_conversions = self.conversions
        converters = [one.reverse_transform() for one in _converters(self.conversions[::-1])]
        groups: dict[str, dict[str, LazyTensor]] = defaultdict(dict)
        renamed = {}
        for name, weight in weights.items():
            first, is_converted = loading.rename_source_key(name, [], converters)
            if name in self.keys:
                yield self.keys[name], weight
            elif is_converted:
                groups[first][name] = weight
            else:
                renamed[name] = weight
        meta_tensors = _on_meta(renamed)
        by_identity = {id(meta_tensors[name]): weight for name, weight in renamed.items()}
        for key, meta in loading.revert_weight_conversion(model, meta_tensors).items():
            yield key, by_identity[id(meta)]
        for inputs in groups.values():
            conversion = _Conversion(partial(loading.revert_weight_conversion, model), inputs)
            for output, meta in loading.revert_weight_conversion(model, _on_meta(inputs)).items():
                bare = output.removeprefix(f"{model.base_model_prefix}.")
                key = bare if bare in shapes and output not in shapes else output
                # Qwen3-VL's experts load transposed or not, and transformers forgets which.
                swapped = meta.mT.shape if meta.ndim == 3 else None
                is_swapped = meta.shape != swapped == tuple(shapes.get(key, ()))
                shape = tuple(shapes[key] if is_swapped else meta.shape)
                yield key, _Converted(conversion, output, shape, meta.dtype, is_swapped)


def as_loaded(model: Any, weights: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
    """Return the weights of a model's files as `from_pretrained` gives them to it. None is read."""
    conversions = get_model_conversion_mapping(model)
    loaded, groups = {}, defaultdict[str, dict[str, str]](dict)
    in_order = sorted(weights, key=loading.dot_natural_key)  # Experts are stacked in this order.
    for key, name, pattern in _follow(model, conversions, in_order):
        if name and pattern:
            groups[name][key] = pattern
        elif name:
            loaded[name] = weights[key]
    converters = {one: each for each in _converters(conversions) for one in each.source_patterns}
    for name, patterns in groups.items():
        inputs = {key: weights[key] for key in patterns}
        convert = partial(_convert, model, name, converters[min(patterns.values())], patterns)
        conversion = _Conversion(convert, inputs)
        for output, meta in convert(_on_meta(inputs)).items():
            loaded[output] = _Converted(conversion, output, tuple(meta.shape), meta.dtype, False)
    return loaded


def made_from(weight: LazyTensor) -> LazyTensor:
    """Return the weight, or the first of those that `as_loaded` converts to it."""
    return next(iter(weight.conversion.inputs.values())) if type(weight) is _Converted else weight


def _follow(
    model: Any, conversions: Sequence[Any], keys: Iterable[str]
) -> Iterator[tuple[str, str | None, str | None]]:
    """Yield each key, its name in the model if it has one, and its converter's pattern if any."""
    renamings = [one for one in conversions if isinstance(one, loading.WeightRenaming)]
    prefix, converters, state = (
        model.base_model_prefix,
        _converters(conversions),
        model.state_dict(),
    )
    for key in keys:
        name, pattern = loading.rename_source_key(key, renamings, converters, prefix, state)
        if name not in state and key in state:
            name, pattern = key, None
        yield key, name if name in state else None, pattern


def _convert(
    model: Any, name: str, converter: Any, patterns: Mapping[str, str], tensors: _Tensors
) -> _Tensors:
    converter = copy.deepcopy(converter)
    for key, pattern in patterns.items():
        converter.add_tensor(name, key, pattern, tensors.pop(key))
    outputs = converter.convert(name, model=model, config=model.config)
    return {key: one[0] if isinstance(one, list) else one for key, one in outputs.items()}


@dataclass
class _Conversion:
    """Runs one conversion on the first read, and keeps each output until it is taken."""

    convert: Callable[[_Tensors], _Tensors]
    inputs: Mapping[str, LazyTensor]
    _outputs: dict[str, torch.Tensor] = field(default_factory=dict)

    def take(self, key: str, dtype: torch.dtype) -> torch.Tensor:
        if key not in self._outputs:
            tensors = {name: weight.read_full(dtype) for name, weight in self.inputs.items()}
            self._outputs = self.convert(tensors)
        return self._outputs.pop(key).to(dtype)


@dataclass(frozen=True)
class _Converted(LazyTensor):
    conversion: _Conversion
    key: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    is_transposed: bool

    def read_full(self, dtype: torch.dtype | None = None) -> torch.Tensor:
        tensor = self.conversion.take(self.key, dtype or self.dtype)
        tensor = tensor.mT if self.is_transposed else tensor
        # Copy it, because one expert's view would keep all the experts in memory.
        return tensor.clone(memory_format=torch.contiguous_format)


def _converters(conversions: Iterable[Any]) -> list[Any]:
    return [one for one in conversions if isinstance(one, loading.WeightConverter)]


def _on_meta(weights: Mapping[str, LazyTensor]) -> dict[str, torch.Tensor]:
    return {
        name: torch.empty(weight.shape, dtype=weight.dtype, device="meta")
        for name, weight in weights.items()
    }
