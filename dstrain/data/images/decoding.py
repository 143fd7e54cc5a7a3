"""Decode an image to what a viewer would show."""

import io
from typing import Any

import numpy as np

from dstrain.core import limits
from dstrain.core.errors import first_line
from dstrain.data.rows import BadRow

# Pillow knows more formats, but some of those start other programs to decode.
_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "PPM", "AVIF")


def decoded(content: bytes, name: str) -> Any:
    """Return the bytes of an image file as an RGB image of Pillow."""
    from PIL import Image, UnidentifiedImageError

    too_large = BadRow(f"{name} has more than {limits.IMAGE_PIXELS:,} pixels\nScale it down.")
    try:
        image = Image.open(io.BytesIO(content), formats=_FORMATS)  # This reads only the header.
        if image.width * image.height > limits.IMAGE_PIXELS:
            raise too_large
        return as_shown(image)
    except Image.DecompressionBombError:
        raise too_large from None
    except UnidentifiedImageError:
        raise BadRow(f"{name} is not an image\nSave it as {', '.join(_FORMATS)}.") from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise BadRow(f"{name} is damaged: {first_line(error)}\nFetch it again.") from None


def as_shown(image: Any) -> Any:
    """Turn an image upright, and put it on white where it is transparent."""
    from PIL import Image, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey instead of scaling it.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")
