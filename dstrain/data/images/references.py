"""An image as an example holds it, and where images lie among an example's tokens."""

import functools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from dstrain.core.errors import UserError
from dstrain.data.images.decoding import decoded


@dataclass(frozen=True)
class ImageRef:
    source: str | bytes  # an absolute path, or the file's bytes if the row itself held them
    digest: str
    size: tuple[int, int]  # its width and height
    tokens: NDArray[np.int32] = field(compare=False)  # the model's, from first to last image token

    def __str__(self) -> str:
        name = f"{self.source}, " if isinstance(self.source, str) else ""
        return f"[image: {name}{self.size[0]}x{self.size[1]}, {len(self.tokens):,} tokens]"

    @functools.cached_property
    def ids(self) -> NDArray[np.int32]:
        """Return the negative numbers that stand for its tokens in an example."""
        words = np.frombuffer(bytes.fromhex(self.digest), "<u4") >> 1
        return np.resize(~words.astype(np.int32), len(self.tokens))

    def load(self) -> Any:
        if isinstance(self.source, bytes):
            return decoded(self.source, "an image")
        try:
            content = Path(self.source).read_bytes()
        except OSError as error:
            raise UserError(f"cannot read {self.source}: {error.strerror}\nPut it back.") from None
        if digest_of(content) != self.digest:
            raise UserError(f"{self.source} changed during the run\nPut the old image back.")
        return decoded(content, self.source)


def digest_of(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def located(ids: NDArray[Any], images: Iterable[ImageRef]) -> Iterator[tuple[int, ImageRef]]:
    """Yield the start of each image in a flat array of tokens, and which of `images` it is."""
    places, done = np.flatnonzero(ids < 0), 0
    by_first_id: dict[int, list[ImageRef]] = {}
    for image in images:
        by_first_id.setdefault(image.ids[0], []).append(image)
    while done < len(places):
        rest = ids[(start := int(places[done])) :]
        (image, *_) = (
            one for one in by_first_id[rest[0]] if np.array_equal(one.ids, rest[: len(one.ids)])
        )
        yield start, image
        done += len(image.ids)


def with_own_tokens(ids: NDArray[Any], images: Iterable[ImageRef]) -> NDArray[Any]:
    """Return the tokens as the model has them."""
    flat = ids.flatten()
    for start, image in located(ids.ravel(), images):
        flat[start : start + len(image.tokens)] = image.tokens
    return flat.reshape(ids.shape)


def outside_images(ids: NDArray[Any], place: int, step: int) -> int:
    """Move a cut by `step` for as long as it would split an image."""
    while 0 < place < len(ids) and ids[place - 1] < 0 and ids[place] < 0:
        place += step
    return place


def readable(ids: NDArray[Any], images: Iterable[ImageRef], tokenizer: Any, **how: Any) -> str:
    """Decode tokens for people to read, with a description in place of each image."""
    parts, done = [], 0
    for start, image in located(ids, images):
        parts += [tokenizer.decode(ids[done:start].tolist(), **how), str(image)]
        done = start + len(image.ids)
    return "".join([*parts, tokenizer.decode(ids[done:].tolist(), **how)])


def to_array(images: Sequence[ImageRef]) -> NDArray[np.int32]:
    """Return what the cache stores: a line of JSON, then the bytes that have no file."""
    if not images:
        return np.zeros(0, np.int32)
    files = [one.source for one in images if isinstance(one.source, bytes)]
    sources = [one.source if isinstance(one.source, str) else len(one.source) for one in images]
    facts = [[one.digest, one.size, one.tokens.tolist()] for one in images]
    content = b"".join([json.dumps([sources, facts]).encode(), b"\n", *files])
    return np.frombuffer(content + bytes(-len(content) % 4), np.int32)


def from_array(array: NDArray[np.int32]) -> tuple[ImageRef, ...]:
    line, _, files = array.tobytes().partition(b"\n")
    images = []
    for source, (digest, size, tokens) in zip(*json.loads(line), strict=True):
        if isinstance(length := source, int):
            source, files = files[:length], files[length:]
        images.append(ImageRef(source, digest, (size[0], size[1]), np.array(tokens, np.int32)))
    return tuple(images)
