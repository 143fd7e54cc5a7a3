"""Encode one text or a pair of texts, with a label, for a classifier."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from dstrain.core.errors import UserError
from dstrain.data.classes import Classes, as_label
from dstrain.data.encoders.base import Encoder
from dstrain.data.examples import Labelled
from dstrain.data.marks import TEXT_MARKS, check_marks
from dstrain.data.rows import BadRow, Fields, as_text, folded
from dstrain.data.shapes import no_shape

TEXT_COLUMNS = (
    *(("text", "text_pair"), ("text1", "text2"), ("text_a", "text_b")),
    *(("sentence1", "sentence2"), ("question1", "question2")),
    *(("premise", "hypothesis"), ("question", "sentence")),
    *(("text",), ("sentence",)),
)
_LABEL_COLUMNS = ("label", "labels", "category", "class", "intent", "sentiment", "target", "score")


@dataclass(frozen=True)
class LabelledEncoder(Encoder):
    models_own: Classes | None = None
    counts_stops: bool = False  # BART and T5 need the same number of EOS tokens in every row.

    row_options = ("text_column", "text_pair_column", "label_column")
    predicts_for_lines = True
    kind = Labelled

    def is_row(self, fields: Any) -> bool:
        return bool(self._text_columns(folded(fields)))

    def knowing(self, labels: Collection[str] | None) -> Self:
        if self.classes:
            return self
        if labels is not None:
            classes = Classes.of_labels(labels, self.options.problem_type, self.models_own)
            return replace(self, classes=classes)
        if not self.models_own:
            raise UserError(
                "the labels of a stream are not known beforehand\n"
                "Give --class_names, or --problem_type regression."
            )
        return replace(self, classes=self.models_own)

    def _fingerprint_inputs(self) -> list[Any]:
        names = self.classes and self.classes.names
        return [*super()._fingerprint_inputs(), names, self.counts_stops]

    def _examples(self, fields: Fields, counts: Counter[str]) -> list[Any]:
        example, was_cut = self._text(fields)
        present, named = folded(fields), self.options.label_column
        candidates = [named.strip().lower()] if named else _LABEL_COLUMNS
        keys = folded(dict.fromkeys(fields, ""))  # These include the columns that hold null.
        column = next((name for name in candidates if name in keys), None)
        if column is None:
            raise no_shape(fields, "--label_column")
        check_marks(present, TEXT_MARKS, read=(column,))
        label = as_label(present.get(column, ""), column)
        if self.classes:
            self.classes.target(label)
        is_kept = self._is_kept(was_cut, counts, has_target=len(example) > 0)
        return [replace(example, label=label)] if is_kept else []

    def _query(self, fields: Fields, counts: Counter[str]) -> Labelled:
        example, was_cut = self._text(fields)
        if not len(example):
            raise BadRow("the text is empty\nFix the row.")
        self._is_kept(was_cut, counts)
        return example

    def _text(self, written: Fields) -> tuple[Labelled, bool]:
        fields = folded(written)
        columns = self._text_columns(folded(dict.fromkeys(written, "")))
        if not columns:
            raise no_shape(written, "--text_column, --text_pair_column and --label_column")
        texts = [as_text(fields.get(column), column) for column in columns]
        if self.counts_stops and any(self.tokenizer.eos_token in text for text in texts):
            raise BadRow(
                f"the text holds {self.tokenizer.eos_token}, the model's stop token\nRemove it."
            )
        tokens, was_cut = self._encoder_input(*texts)
        types = np.array(tokens.get("token_type_ids", ()), np.int32)
        return Labelled(self._checked(tokens["input_ids"]), types, ""), was_cut

    def _text_columns(self, fields: Fields) -> tuple[str, ...] | None:
        first, second = self.options.text_column, self.options.text_pair_column
        named = tuple(name.strip().lower() for name in (first or "text", second) if name)
        candidates = (named,) if first or second else TEXT_COLUMNS
        return next((columns for columns in candidates if fields.keys() >= set(columns)), None)
