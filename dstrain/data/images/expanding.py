"""Put images' tokens where the chat template has written their placeholders."""

import bisect
import itertools
from collections.abc import Sequence

import numpy as np

from dstrain.data.chat import Masked
from dstrain.data.examples import Tokens
from dstrain.data.images.processor import Processor
from dstrain.data.images.references import ImageRef
from dstrain.data.rows import BadRow


def expanded(masked: Masked, images: Sequence[ImageRef], processor: Processor) -> Masked:
    """Replace each placeholder as the processor would, and move the trained spans along.

    This is done on the text, since what surrounds an image may merge with the text beside it.
    """
    placeholder = str(processor.own.image_token)
    *before, last = masked.text.split(placeholder)
    if len(before) != len(images):
        raise BadRow(
            f"the row has {len(images)} image(s), but the chat template writes {placeholder} "
            f"{len(before)} time(s)\nFix the row, or set --chat_template_path."
        )
    texts = [processor.expansion(image.size).text for image in images]
    ends = list(itertools.accumulate(len(part) + len(placeholder) for part in before))
    growth = [0, *itertools.accumulate(len(text) - len(placeholder) for text in texts)]

    def moved(place: int) -> int:
        return place + growth[bisect.bisect(ends, place)]

    return Masked(
        "".join(itertools.chain(*zip(before, texts, strict=True), [last])),
        [(moved(start), moved(end)) for start, end in masked.spans],
        {moved(place): stop for place, stop in masked.stops.items()},
    )


def with_image_ids(tokens: Tokens, images: Sequence[ImageRef], token_id: int) -> Tokens:
    """Replace each image's tokens by the negative numbers that stand for it."""
    ids = tokens.copy()
    for image in images:
        start = int(np.argmax(ids == token_id))
        own = ids[start : start + len(image.tokens)]
        if not np.array_equal(own, image.tokens):
            raise BadRow(
                "the tokenizer and the processor give an image different tokens\n"
                "Use the model's own tokenizer, and keep its image token out of the text."
            )
        own[:] = image.ids
    return ids
