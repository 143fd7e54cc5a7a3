"""A row as it was read, and an example as it is trained."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

IGNORED = -100


class BadRow(Exception):
    """What is wrong with one row, and the fix. Whoever catches it adds where the row is."""


class Bookmark(NamedTuple):
    """A place in a shard to read on from. A format uses what lets it seek."""

    line: int = 0  # lines or rows behind it
    byte: int = 0


@dataclass(frozen=True)
class Row:
    place: str  # such as "rows.jsonl, line 7"
    fields: dict[str, Any] | BadRow  # the latter if it could not be read
    after: Bookmark


@dataclass(frozen=True)
class Text:
    """A document, or one piece of a long one."""

    text: str
    opens: bool = True
    closes: bool = True


@dataclass(frozen=True)
class Example:
    input_ids: NDArray[np.int32]
    labels: NDArray[np.int32]  # not shifted; IGNORED where the token is not trained

    def __len__(self) -> int:
        return len(self.input_ids)

    def __getitem__(self, part: slice) -> "Example":
        return Example(self.input_ids[part], self.labels[part])

    @property
    def num_targets(self) -> int:
        """Nothing comes before the first token to predict it."""
        return int(np.count_nonzero(self.labels[1:] != IGNORED))
