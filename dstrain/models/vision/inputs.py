"""Give a vision-language model the arguments that a micro-batch's images need."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from dstrain.core.errors import UserError
from dstrain.core.tensors import to_device
from dstrain.data.examples import Example
from dstrain.data.images.processor import Processor
from dstrain.data.images.references import located, with_own_tokens
from dstrain.models.layers import body_of
from dstrain.models.model_spec import ModelSpec


@dataclass(frozen=True)
class ImageBatch:
    input_ids: Any  # [rows, width], with the model's own image tokens
    pixels: dict[str, Tensor]  # the processor's arguments for the images
    token_types: dict[str, Any]  # each [rows, width]
    positions: Any  # [3, rows, width], or None if the model has no multimodal rotary positions


@dataclass(frozen=True)
class Vision:
    processor: Processor
    rope_index: Callable[..., Any] | None  # It gives Qwen-VL's positions, and uses no weight.
    is_bidirectional: bool  # An image's tokens all see each other, as in Gemma 3.

    @classmethod
    def of(cls, model: Any, spec: ModelSpec) -> Self | None:
        if not (spec.reads_images and (processor := spec.source.processor)):
            return None
        asked = getattr(model.config.get_text_config(), "use_bidirectional_attention", None)
        is_bidirectional = asked == "vision" or "token_type_ids" in processor.token_types
        return cls(processor, getattr(body_of(model), "get_rope_index", None), is_bidirectional)

    @property
    def without_tiles(self) -> Self:
        return replace(self, processor=self.processor.without_tiles)

    def with_an_image(self, examples: Sequence[Example]) -> tuple[Self, Sequence[Example]]:
        """Add a dummy image that nothing attends to, if the examples have none.

        Every rank then runs the vision tower, gathers its weights and has its gradients.
        """
        if has_images(examples):
            return self, examples
        return (cheap := self.without_tiles), [*examples, cheap.processor.sample(0)]

    def batch(
        self, ids: Any, examples: Sequence[Example], places: Sequence[Any], device: torch.device
    ) -> ImageBatch:
        """`ids` is [rows, width], and `places` has each example's indices into it, flattened."""
        known = {image.digest: image for one in examples for image in one.images}.values()
        images = [image for _, image in located(ids.ravel(), known)]
        pixels, own = self.processor.pixel_inputs(images), with_own_tokens(ids, known)
        is_image, positions = (own == self.processor.token_id).astype(np.int64), None
        if self.rope_index:
            grids = dict(zip(images, pixels["image_grid_thw"], strict=True))
            positions = np.zeros((3, ids.size), np.int64)
            for example, at in zip(examples, places, strict=True):
                seen = [grids[image] for _, image in located(example.input_ids, known)]
                positions[:, at] = self._positions(own.ravel()[at], is_image.ravel()[at], seen)
            positions = positions.reshape(3, *ids.shape)
        on_device = {name: to_device(value.numpy(), device) for name, value in pixels.items()}
        types = dict.fromkeys(self.processor.token_types, is_image)
        return ImageBatch(own, on_device, types, positions)

    def _positions(self, ids: Any, is_image: Any, grids: list[Tensor]) -> Any:
        if not (grids and self.rope_index):
            return np.arange(len(ids))
        positions, _ = self.rope_index(
            input_ids=torch.from_numpy(ids).long()[None],
            mm_token_type_ids=torch.from_numpy(is_image)[None],
            image_grid_thw=torch.stack(grids),
        )
        return positions[:, 0].numpy()


def has_images(examples: Sequence[Example]) -> bool:
    """An example may have lost its images to truncation."""
    return any(one.images and one.input_ids.min() < 0 for one in examples)


def refuse_images(examples: Sequence[Example]) -> None:
    if has_images(examples):
        raise UserError(
            "the stream has an image, but its first rows had none\n"
            "Start a new run with --freeze_projector false, which prepares the model for images."
        )


def blocks_of(is_image: Any) -> Any:
    """Number each run of image tokens from 1. Text gets 0."""
    return np.cumsum(np.diff(is_image, prepend=False) & is_image) * is_image
