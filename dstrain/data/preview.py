"""Examples with their trained tokens marked, and a histogram of lengths."""

import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from rich.console import Console
from rich.text import Text

from dstrain.data.rows import IGNORED, Example

_BINS, _BAR_WIDTH = 10, 40
_CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def show(examples: Sequence[Example], lengths: ArrayLike, tokenizer: Any) -> None:
    console = Console(soft_wrap=True)
    for number, example in enumerate(examples, start=1):
        heading = (
            f"\nExample {number}: {len(example)} tokens, {example.num_targets} trained, in ⟦ ⟧"
        )
        console.print(Text(heading, style="bold"))
        console.print(_marked(example, tokenizer))
    console.print(Text("\nTokens in an example", style="bold"))
    console.print(Text(_histogram(np.asarray(lengths))))


def _marked(example: Example, tokenizer: Any) -> Text:
    """Built from Text, and with control characters spelt out, so that data stays data."""
    is_trained = example.labels != IGNORED
    is_trained[0] = False
    text = Text()
    for trained, run in itertools.groupby(
        zip(is_trained, example.input_ids, strict=True), lambda pair: pair[0]
    ):
        decoded = tokenizer.decode(
            [int(token) for _, token in run], clean_up_tokenization_spaces=False
        )
        shown = _CONTROL_CHARACTERS.sub(lambda match: repr(match[0])[1:-1], decoded)
        text.append(f"⟦{shown}⟧" if trained else shown, style="green" if trained else "dim")
    return text


def _histogram(lengths: Any) -> str:
    if not len(lengths):
        return "(none)"
    shortest = int(lengths.min())
    width = (int(lengths.max()) - shortest) // _BINS + 1
    counts = np.bincount((lengths - shortest) // width)
    lines = []
    for index, count in enumerate(counts):
        low, bar = shortest + index * width, "█" * int(np.ceil(_BAR_WIDTH * count / counts.max()))
        lines.append(f"{low:>7,} to {low + width - 1:<7,} {bar} {count:,}")
    return "\n".join(lines)
