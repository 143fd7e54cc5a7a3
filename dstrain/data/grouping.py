"""Grouping sequences of like length, so that a padded batch of them wastes little."""

import math
from collections.abc import Sequence

MOST_PADDING = 0.1  # as a share of a batch's tokens


def group_by_length(
    lengths: Sequence[int], most_rows: float = math.inf, most_tokens: float = math.inf
) -> list[list[int]]:
    """Return groups of indices, longest first, each of which is less than a tenth padding.

    A sequence that is longer than `most_tokens` is a group of its own.
    """
    groups: list[list[int]] = []
    width = real = 0
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        rows = len(groups[-1]) + 1 if groups else 0
        real += lengths[index]
        is_tight = real > (1 - MOST_PADDING) * rows * width
        if groups and is_tight and rows <= most_rows and rows * width <= most_tokens:
            groups[-1].append(index)
        else:
            groups.append([index])
            width = real = lengths[index]
    return groups
