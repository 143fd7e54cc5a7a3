"""Print examples with their trained tokens marked, and a histogram of their lengths."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from rich.console import Console
from rich.text import Text

from dstrain.core.logs.redaction import printable
from dstrain.data.examples import Item, unpacked
from dstrain.data.images.references import readable

_BINS, _BAR_WIDTH = 10, 40


def show(examples: Sequence[Item], lengths: ArrayLike, tokenizer: Any) -> None:
    console = Console(soft_wrap=True)
    for number, example in enumerate(unpacked(examples), start=1):
        sizes = f"{len(example)} tokens, {example.num_targets} trained"
        console.print(Text(f"\nExample {number}: {sizes}, in ⟦ ⟧", style="bold"))
        console.print(_shown(example, tokenizer))
    console.print(Text("\nTokens in an example", style="bold"))
    console.print(Text(_histogram(np.asarray(lengths))))


def _shown(example: Item, tokenizer: Any) -> Text:
    """Return the example as Text with control characters escaped, so that data is never markup."""
    shown = Text()
    for is_trained, part in example.segments():
        if not isinstance(part, str):
            part = readable(part, example.images, tokenizer, clean_up_tokenization_spaces=False)
        text = f"⟦{printable(str(part))}⟧" if is_trained else printable(str(part))
        shown.append(text, {True: "green", False: "dim", None: ""}[is_trained])
    return shown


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
