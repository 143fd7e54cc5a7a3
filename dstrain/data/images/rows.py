"""Find a row's images, in its columns and its messages, and give each its place in the text."""

import base64
import binascii
import io
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dstrain.data.chat.conversation import IMAGE, Message
from dstrain.data.images.decoding import as_shown
from dstrain.data.images.references import ImageRef
from dstrain.data.rows import BadRow, Fields, folded, from_json, is_empty, kind_of, listed

if TYPE_CHECKING:
    from dstrain.data.images.processor import Processor

COLUMNS = ("images", "image")
Stamps = dict[str, list[int]]  # each file's size and time of modification, or [] if it is absent
_TAG = "<image>"
_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "url", "path", "base64")
# A part that names its own image becomes its number between two noncharacters.
_PLACE = re.compile(f"{_TAG}|{IMAGE}([0-9]+){IMAGE}")


def stamp_of(path: str) -> list[int]:
    try:
        status = Path(path).stat()
    except (OSError, ValueError):
        return []
    return [status.st_size, status.st_mtime_ns]


@dataclass
class RowImages:
    """It takes the place of a row's column of images. None is read until it is placed."""

    processor: "Processor"
    folder: Path  # that relative paths start from
    stamps: Stamps  # It notes each file here, even one that is missing.
    cells: list[Any] = field(default_factory=list)  # the column's, then those within messages
    in_column: int = 0
    _has_parts: bool = False
    _read: dict[int, ImageRef] = field(default_factory=dict)

    def taken_from(self, fields: Fields) -> Fields:
        """Return the row with this in its column of images, and only text in its messages."""
        keys = [key for key in fields if str(key).strip().lower() in COLUMNS]
        filled = [key for key in keys if not is_empty(fields[key])]
        if filled and isinstance(fields[filled[0]], int | float):  # It is only a count or a flag.
            keys = filled = []
        if filled:
            self.cells = [cell for cell in listed(from_json(fields[filled[0]])) if cell is not None]
        self.in_column = len(self.cells)
        rest = {key: self._as_text(one) for key, one in fields.items() if key not in keys}
        if not (keys or self._has_parts):
            return fields
        return rest | {str(filled[0]).strip().lower() if filled else COLUMNS[0]: self}

    def placed(self, messages: list[Message]) -> tuple[list[Message], tuple[ImageRef, ...]]:
        """Return the messages with `IMAGE` wherever an image goes, and the images in order."""
        tags = sum(message["content"].count(_TAG) for message in messages)
        first = next((one for one in messages if one["role"] == "user"), None)
        if first and not tags:  # As in TRL, images without a place open the first question.
            tags, opened = self.in_column, _TAG * self.in_column + first["content"]
            messages = [one | {"content": opened} if one is first else one for one in messages]
        if tags != self.in_column:
            raise BadRow(
                f"the row has {self.in_column} image(s), but its text has {tags} place(s) for one\n"
                f'Give each image one {_TAG} or one part {{"type": "image"}}.'
            )
        numbers, numbered = iter(range(tags)), []
        for message in messages:
            own = _PLACE.findall(message["content"])
            if own and message["role"] == "assistant":
                raise BadRow("a model cannot write an image\nMove it out of the assistant's turn.")
            numbered += [int(number) if number else next(numbers) for number in own]
        placed = [one | {"content": _PLACE.sub(IMAGE, one["content"])} for one in messages]
        return placed, tuple(map(self._image, numbered))

    def _as_text(self, value: Any) -> Any:
        """Turn each image part, at any depth, into a text part that holds its place."""
        if isinstance(value, str) and value[:1] == "[" and "image" in value:  # JSON, as in a CSV
            changed = self._as_text(parsed) if (parsed := from_json(value)) != value else value
            return value if changed == parsed else changed
        if isinstance(value, list):
            return list(map(self._as_text, value))
        if not isinstance(value, dict):
            return value
        own = folded(value)
        if own.get("type") in _PART_TYPES:
            key = next((key for key in _SOURCE_KEYS if not is_empty(own.get(key))), None)
            cell = f"data:;base64,{own[key]}" if key == "base64" else key and own[key]
            return {"type": "text", "text": self._place_of(cell)}
        if "role" in own and isinstance(own.get("content"), str) and own.get("images"):
            places = "".join(map(self._place_of, listed(own.pop("images"))))
            return own | {"content": places + own["content"]}
        return {key: self._as_text(one) for key, one in value.items()}

    def _place_of(self, cell: Any) -> str:
        self._has_parts = True
        if cell is None:
            return _TAG
        if cell not in self.cells:  # Both answers of a pair may repeat the question.
            self.cells.append(cell)
        return f"{IMAGE}{self.cells.index(cell)}{IMAGE}"

    def _image(self, number: int) -> ImageRef:
        if number not in self._read:
            self._read[number] = self._reference(self.cells[number], f"image {number + 1}")
        return self._read[number]

    def _reference(self, cell: Any, name: str) -> ImageRef:
        if isinstance(cell, dict):  # OpenAI writes a url, and `datasets` bytes or a path.
            cell = cell.get("bytes") or cell.get("url") or cell.get("path")
        if hasattr(cell, "getexif"):  # It is an image of Pillow.
            as_shown(cell).save(file := io.BytesIO(), "PPM")
            cell = file.getvalue()
        if isinstance(cell, bytes):
            return self.processor.reference(cell, None, name)
        if not isinstance(cell, str | Path):
            raise BadRow(f"{name} is {kind_of(cell)}\nGive a path, bytes or a data: URL.")
        text = str(cell).strip().removeprefix("file://")
        if text.startswith("data:"):
            try:
                content = base64.b64decode(text.partition(",")[2])
            except (binascii.Error, ValueError):
                raise BadRow(f"{name} is a data: URL, but not in base64\nFix the row.") from None
            return self.processor.reference(content, None, name)
        if re.match(r"\w+://", text):
            raise BadRow(f"{name} is at {text[:200]}\nDownload it first, and give its path.")
        path = str((self.folder / Path(text).expanduser()).absolute())
        self.stamps[path] = stamp_of(path)
        if not (self.stamps[path] and Path(path).is_file()):
            raise BadRow(
                f"the image {path[:300]} does not exist\n"
                f"Fix its path. A relative one starts from {self.folder.absolute()}."
            )
        try:
            return self.processor.reference(Path(path).read_bytes(), path, path)
        except OSError as error:
            raise BadRow(f"cannot read {path}: {error.strerror}\nCheck the file.") from None


def images_of(fields: Fields) -> RowImages | None:
    return next((one for key in COLUMNS if isinstance(one := fields.get(key), RowImages)), None)


def has_images(fields: Fields) -> bool:
    return bool((images := images_of(fields)) and images.cells)
