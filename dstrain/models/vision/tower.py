"""A vision tower and its projector: which weights they are, and what an image token costs them."""

import math
import re
from dataclasses import dataclass
from typing import Any, Self

from torch import nn

from dstrain.core.tensors import weight_shape
from dstrain.models.layers import body_of, transformer_stacks
from dstrain.models.model_spec import ModelSpec

_VECTORS_PER_LAYER = 16  # that a layer saves for each patch, in units of the tower's width
_POOLING = re.compile(r"(vision_model\.)?head\.")


def projector_modules(model: Any) -> list[str]:
    """Return the modules between the vision tower and the text. Qwen keeps them in its tower."""
    tower, text = model.get_encoder(modality="image"), model.get_decoder()
    others = {*tower.modules(), *text.modules(), *model.get_output_embeddings().modules()}
    found: list[str] = []
    for name, module in model.named_modules():
        is_between = module not in others and text not in module.modules() and "audio" not in name
        is_inner = any(name.startswith(f"{outer}.") for outer in found)
        is_whole = not isinstance(module, nn.ModuleList) and any(True for _ in module.parameters())
        if (is_between or "merger" in name) and is_whole and not is_inner:
            found.append(name)
    return found


def trained_for_images(model: Any, spec: ModelSpec) -> set[nn.Parameter]:
    """Return the weights outside the text model that the options train."""
    if not spec.trains_on_images:
        return set()
    modules = map(model.get_submodule, projector_modules(model))
    projector = {weight for module in modules for weight in module.parameters()}
    projector |= set(body_of(model).parameters(recurse=False))  # such as a row separator
    trained = set() if spec.options.freeze_projector else projector
    return trained if spec.options.freeze_vision_tower else trained | _used(model) - projector


def _used(model: Any) -> set[nn.Parameter]:
    """Return the tower's weights that reach the text. The others would never get a gradient."""
    tower = model.get_encoder(modality="image")
    used = {weight for name, weight in tower.named_parameters() if not _POOLING.match(name)}
    if (read := getattr(model.config, "vision_feature_layer", None)) is not None:  # as in LLaVA
        layers = transformer_stacks(tower)[0]
        last = max(index % (len(layers) + 1) for index in (read if type(read) is list else [read]))
        norms = [one for name, one in tower.named_modules() if name.endswith("post_layernorm")]
        used -= {weight for module in (*layers[last:], *norms) for weight in module.parameters()}
    return used


@dataclass(frozen=True)
class TowerCost:
    """These are for each of an image's tokens, of which a tower has several patches."""

    flops: float = 0.0
    layer_input: float = 0.0  # numbers
    layers: int = 0
    is_trained: bool = False

    @classmethod
    def of(cls, model: Any, spec: ModelSpec) -> Self:
        if not (spec.reads_images and spec.source.processor):
            return cls()
        processor, config = spec.source.processor.without_tiles, model.config.vision_config
        (image,) = processor.sample(0).images
        pixels = processor.pixel_inputs([image])["pixel_values"]
        is_patched = pixels.ndim < 4  # Some processors cut the patches themselves.
        patches = pixels.numel() / (pixels.shape[-1] if is_patched else 3 * config.patch_size**2)
        layers = max(transformer_stacks(model.get_encoder(modality="image")), key=len, default=[])
        weights = [weight for layer in layers for weight in layer.parameters()]
        is_trained, share = any(one.requires_grad for one in weights), patches / len(image.tokens)
        products = sum(math.prod(weight_shape(one)) for one in weights)
        products += 2 * patches * config.hidden_size * len(layers)
        flops = 2 * products * (3 if is_trained else 1)
        return cls(share * flops, share * config.hidden_size, len(layers), is_trained)

    @property
    def one_layer(self) -> float:
        return _VECTORS_PER_LAYER * self.layer_input
