"""A model's own processor, which says what tokens and pixel values an image becomes."""

import copy
import functools
import io
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from dstrain.core.errors import UserError, first_line
from dstrain.core.files import fingerprint
from dstrain.data.examples import Example, Tokens
from dstrain.data.images.decoding import decoded
from dstrain.data.images.references import ImageRef, digest_of
from dstrain.data.rows import BadRow

_TILING = ("do_image_splitting", "do_pan_and_scan", "crop_to_patches")
_SAMPLE_SIZES = ((64, 64), (96, 64))
_SIZES_REMEMBERED = 4096
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


class Expansion(NamedTuple):
    """What the processor puts in place of a placeholder."""

    text: str
    tokens: Tokens  # all of that text's
    inner: slice  # those from the first image token to the last


@dataclass(frozen=True)
class Processor:
    """It loads on first use, so a run on text alone needs neither its files nor Pillow."""

    name: str
    revision: str | None
    trust_remote_code: bool
    config: Any  # the model's
    max_pixels: int | None = None
    tiles: bool = True  # If not, no image is cut into tiles.

    @property
    def token_id(self) -> int:
        return int(self.config.image_token_id)

    @property
    def is_available(self) -> bool:
        return not isinstance(self._loaded, Exception)

    @property
    def own(self) -> Any:
        if isinstance(error := self._loaded, Exception):
            lacks_package = isinstance(error, ImportError)
            fix = "Install dstrain's vision extra." if lacks_package else "Save one beside it."
            raise UserError(f"{self.name} has no processor that loads: {first_line(error)}\n{fix}")
        return self._loaded

    @functools.cached_property
    def without_tiles(self) -> "Processor":
        """Return the processor for images that only have to be cheap."""
        cheap, own = replace(self, tiles=False), copy.copy(self.own)
        own.image_processor = copy.copy(own.image_processor)
        vars(cheap)["_loaded"] = cheap._configured(own)
        return cheap

    def fingerprint(self) -> str | None:
        if not self.is_available:
            return None
        return fingerprint([self.own.to_json_string(), self.own.chat_template, self.token_id])

    @property
    def changed_settings(self) -> dict[str, Any]:
        return self._settings(self.own.image_processor)

    def _settings(self, images: Any) -> dict[str, Any]:
        """Return the changes to the image processor `images` that keep to `max_pixels`."""
        changes: dict[str, Any] = {}
        size, most = dict(getattr(images, "size", None) or {}), self.max_pixels
        if tile := dict(getattr(images, "max_image_size", None) or {}).get("longest_edge"):
            tiles = math.isqrt(most) // tile if most else math.inf  # along the longer side
            if tiles < 2 or not self.tiles:
                changes = {"do_image_splitting": False, "size": {"longest_edge": tile}}
            elif tiles * tile <= size["longest_edge"]:
                changes = {"size": {"longest_edge": tiles * tile}}
        elif most and hasattr(images, "merge_size") and size.get("longest_edge"):
            changes = {"size": {edge: min(most, area) for edge, area in size.items() if area}}
        if not self.tiles:
            changes |= {name: False for name in _TILING if hasattr(images, name)}
        return changes

    def reference(self, content: bytes, path: str | None, name: str) -> ImageRef:
        """Decode an image once, so that a damaged one is found before training."""
        size = decoded(content, name).size
        try:
            _, tokens, inner = self.expansion(size)
        except ValueError as error:
            problem = f"the model's processor refuses {name}: {first_line(error)}"
            raise BadRow(f"{problem}\nResize it.") from None
        return ImageRef(path or content, digest_of(content), size, tokens[inner])

    @functools.cached_property
    def expansion(self) -> Any:
        """Return the function from an image's size to its `Expansion`."""
        return functools.lru_cache(_SIZES_REMEMBERED)(self._expansion)

    def pixel_inputs(self, images: Sequence[ImageRef]) -> dict[str, Any]:
        """Return the model's arguments for these images, without those that go by the token."""
        inputs = self._call([image.load() for image in images], return_tensors="pt")
        by_token = ("input_ids", "attention_mask", *_TOKEN_TYPES)
        return {name: value for name, value in inputs.items() if name not in by_token}

    @functools.cached_property
    def token_types(self) -> list[str]:
        """Return the names of the model's arguments that are 1 at each image token."""
        inputs = self._call([self.without_tiles.sample(0).images[0].load()])
        return [name for name in _TOKEN_TYPES if name in inputs]

    def sample(self, number: int) -> Example:
        """Return a small image of noise, with the tokens around it and no target."""
        from PIL import Image

        width, height = _SAMPLE_SIZES[number]
        noise, file = np.random.RandomState(number).bytes(3 * width * height), io.BytesIO()
        Image.frombytes("RGB", (width, height), noise).save(file, "PPM")
        image = self.reference(file.getvalue(), None, "a small image")
        _, tokens, inner = self.expansion(image.size)
        ids = np.concatenate([tokens[: inner.start], image.ids, tokens[inner.stop :]])
        return replace(Example.of(ids, untrained=len(ids)), images=(image,))

    def _expansion(self, size: tuple[int, int]) -> Expansion:
        from PIL import Image

        inputs = self._call([Image.new("RGB", size, "grey")], return_text_replacement_offsets=True)
        tokens = np.array(inputs["input_ids"][0], np.int32)
        places = np.flatnonzero(tokens == self.token_id)
        if "text_replacement_offsets" not in inputs or not len(places):
            raise UserError(
                f"the processor of {self.name} does not put an image's tokens into the text\n"
                "Name a model whose processor does, such as SmolVLM, Gemma 3 or Qwen3-VL."
            )
        text = inputs["text_replacement_offsets"][0][0]["replacement"]
        return Expansion(text, tokens, slice(int(places[0]), int(places[-1]) + 1))

    def _call(self, images: list[Any], **arguments: Any) -> Any:
        text = str(self.own.image_token) * len(images)
        return self.own(images=[images], text=[text], add_special_tokens=False, **arguments)

    @functools.cached_property
    def _loaded(self) -> Any:
        import transformers

        where = {"revision": self.revision, "trust_remote_code": self.trust_remote_code}
        kind = transformers.AutoProcessor
        try:
            if type(self.config) in transformers.PROCESSOR_MAPPING:
                kind = _without_video(transformers.PROCESSOR_MAPPING[type(self.config)]) or kind
            return self._configured(kind.from_pretrained(self.name, **where))
        except Exception as error:  # transformers' errors have no common base class.
            return error

    def _configured(self, own: Any) -> Any:
        images = own.image_processor
        for name, value in self._settings(images).items():
            is_size = isinstance(value, dict)
            setattr(images, name, type(getattr(images, name))(**value) if is_size else value)
        return own


def _without_video(kind: Any) -> Any:
    """Return the class without its video processor, which needs torchvision, if it has one."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    if parts == kind.get_attributes():
        return None
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: list(parts))})
