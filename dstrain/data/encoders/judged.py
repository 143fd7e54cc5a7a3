"""Encode replies that are each labelled as good or bad, or pairs of them, for KTO."""

from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any, Self

from dstrain.core.logs.messages import notice
from dstrain.data.chat import Conversation
from dstrain.data.encoders.language import LanguageEncoder
from dstrain.data.encoders.preference import PreferenceEncoder, answer_columns
from dstrain.data.examples import Example, Item, Judged, Judgements
from dstrain.data.marks import as_number
from dstrain.data.rows import BadColumns, BadRow, Fields, folded
from dstrain.data.shapes import Pair


class JudgedEncoder(PreferenceEncoder):
    row_options = (*PreferenceEncoder.row_options, "completion_column", "label_column")
    sequences_per_example = 1

    @property
    def kind(self) -> type[Item]:
        return Example if self.is_predicting else Judgements

    def is_row(self, fields: Any) -> bool:
        return super().is_row(fields) or LanguageEncoder.is_row(self, fields)

    def knowing(self, labels: Collection[str] | None) -> Self:
        if labels and len(labels) == 1 and "," not in (label := min(labels)):
            notice(f"every row has the label {label}; KTO learns best from good and bad replies")
        return self

    def _examples(self, fields: Fields, counts: Counter[str]) -> list[Any]:
        if answer_columns(folded(fields), self.options):
            pairs = super()._examples(fields, counts)
            return [_judged((one.chosen, True), (one.rejected, False)) for one in pairs]
        is_desirable, shape = self._verdict(fields), self._recogniser.recognise(self._rest(fields))
        if isinstance(shape, Conversation):  # The label is that of the last reply.
            roles = [message["role"] for message in shape.messages]
            asked = max((index for index, role in enumerate(roles) if role == "user"), default=-1)
            shape = replace(shape, trained=tuple(at for at in shape.trained if at > asked))
        elif isinstance(shape, Pair):
            counts["string_pairs"] += 1
        else:
            raise BadColumns("KTO needs a prompt and a reply to it\nName their columns.")
        (full,) = self._with_short_prompt([self._scored(shape, counts)], counts)
        reply = full[self._kept]
        is_kept = self._is_kept(len(full) > len(reply), counts, reply.num_targets > 0)
        return [_judged((reply, is_desirable))] if is_kept else []

    def _verdict(self, written: Fields) -> bool:
        fields = folded(written)
        column = next((name for name in self._label_columns if name in fields), None)
        if column is None:
            raise BadRow(
                f"the row has no {self._label_columns[0]}, and is not a pair either\n"
                "Give each reply true or false, and name that column with --label_column."
            )
        if (number := as_number(fields[column])) not in (0, 1):
            raise BadRow(f"{column} is {fields[column]!r:.40}\nWrite true or false, or 1 or 0.")
        return bool(number)

    def _rest(self, written: Fields) -> Fields:
        names = self._label_columns
        return {key: one for key, one in written.items() if str(key).strip().lower() not in names}

    @property
    def _label_columns(self) -> tuple[str, ...]:
        named = self.options.label_column
        return (named.strip().lower(),) if named else ("label", "kto_tag")


def _judged(*replies: tuple[Example, bool]) -> Judgements:
    judged = (Judged(one.input_ids, one.labels, good, images=one.images) for one, good in replies)
    return Judgements(tuple(judged))
