"""Encode preference pairs for a reward model, which gives a whole conversation one score."""

import math
from collections import Counter
from typing import Any

import numpy as np

from dstrain.data.chat import Conversation
from dstrain.data.encoders.preference import PreferenceEncoder, answer_columns
from dstrain.data.examples import Example, Item, Ranked
from dstrain.data.marks import as_number
from dstrain.data.rows import BadRow, Fields, folded, is_empty
from dstrain.data.shapes import Pair, Recogniser


class RankedEncoder(PreferenceEncoder):
    @property
    def kind(self) -> type[Item]:
        return Example if self.is_predicting else Ranked

    def is_row(self, fields: Any) -> bool:
        return super().is_row(fields) or Recogniser(self.options).is_row(fields)

    def _examples(self, fields: Fields, counts: Counter[str]) -> list[Any]:
        written = folded(fields).get("margin")
        margin = 0.0 if is_empty(written) else as_number(written)
        if margin is None or not math.isfinite(margin):
            raise BadRow(f"margin is {written!r:.40}\nWrite a number, or leave it empty.")
        rest = {key: one for key, one in fields.items() if str(key).strip().lower() != "margin"}
        margin = float(np.float32(margin))  # The cache stores it so, and a stream must agree.
        return [Ranked(one.chosen, one.rejected, margin) for one in super()._examples(rest, counts)]

    def _query(self, fields: Fields, counts: Counter[str]) -> Example:
        """Return the whole of a row with its reply; for a pair, with the chosen one."""
        shape: Any
        if answer_columns(folded(fields), self.options):
            shape = self._answers(fields)[0]
        else:
            shape = Recogniser(self.options).recognise(fields)
        if isinstance(shape, Pair | Conversation):
            full = self._scored(shape, counts)
        else:
            (full,) = self._untruncated(shape, counts)
        if not len(full):
            raise BadRow("the text is empty\nFix the row.")
        self._is_kept(len(full) > self.max_length, counts)
        return full[self._kept]
