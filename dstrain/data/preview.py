"""Examples with their trained tokens marked, and a histogram of lengths."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from rich.console import Console
from rich.text import Text

from dstrain.core.logs.redaction import printable
from dstrain.data.examples import (
    IGNORED,
    Example,
    Item,
    Labelled,
    Preference,
    Seq2SeqExample,
    unpacked,
)

_BINS, _BAR_WIDTH = 10, 40


def show(examples: Sequence[Item], lengths: ArrayLike, tokenizer: Any) -> None:
    console = Console(soft_wrap=True)
    for number, example in enumerate(unpacked(examples), start=1):
        heading = (
            f"\nExample {number}: {len(example)} tokens, {example.num_targets} trained, in ⟦ ⟧"
        )
        console.print(Text(heading, style="bold"))
        console.print(_shown(example, tokenizer))
    console.print(Text("\nTokens in an example", style="bold"))
    console.print(Text(_histogram(np.asarray(lengths))))


def _shown(example: Item, tokenizer: Any) -> Text:
    def decoded(tokens: Any) -> str:
        return str(tokenizer.decode(list(map(int, tokens)), clean_up_tokenization_spaces=False))

    match example:
        case Preference(chosen, rejected):
            answers = _shown(chosen, tokenizer), _shown(rejected, tokenizer)
            return Text.assemble("Chosen:\n", answers[0], "\nRejected:\n", answers[1])
        case Labelled(input_ids, _, label):
            runs = [(False, decoded(input_ids) + "\n"), (True, label)]
        case Seq2SeqExample(prompt, target):
            runs = [(False, decoded(prompt) + "\n"), (True, decoded(target))]
        case Example(input_ids, labels):
            is_trained = np.append(False, labels[1:] != IGNORED)
            # A label can be a stop token where the history goes on with something else.
            tokens = np.where(is_trained, labels, input_ids)
            groups = itertools.groupby(zip(is_trained, tokens, strict=True), lambda pair: pair[0])
            runs = [(trained, decoded(token for _, token in run)) for trained, run in groups]
    return Text.assemble(*itertools.starmap(_marked, runs))


def _marked(is_trained: bool, text: str) -> Text:
    """Built from Text, and with control characters spelt out, so that data stays data."""
    shown = printable(text)
    return Text(f"⟦{shown}⟧", style="green") if is_trained else Text(shown, style="dim")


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
