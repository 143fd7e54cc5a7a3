"""Encode a source text and a target text for an encoder-decoder model."""

from collections import Counter
from typing import Any

from dstrain.data.encoders.base import Encoder
from dstrain.data.examples import IGNORED, Seq2SeqExample
from dstrain.data.marks import PROMPT_MARKS, REPLY_MARKS, TEXT_MARKS, check_marks
from dstrain.data.rows import BadRow, Fields, as_text, folded, is_empty
from dstrain.data.shapes import alpaca_prompt, as_integers, no_shape

_COLUMNS = (
    *(("input_ids", "labels"), ("prompt", "completion"), ("prompt", "response")),
    *(("instruction", "output"), ("instruction", "response")),
    *(("source", "target"), ("input", "output"), ("input", "target"), ("question", "answer")),
    *(("document", "summary"), ("text", "summary"), ("query", "response")),
)


class Seq2SeqEncoder(Encoder):
    row_options = ("prompt_column", "completion_column")
    sequences_per_example = 2
    kind = Seq2SeqExample

    def is_row(self, fields: Any) -> bool:
        return bool(self._columns(fields))

    def _examples(self, fields: Fields, counts: Counter[str]) -> list[Any]:
        source, was_cut, column = self._source(fields)
        if column == "labels":
            target = as_integers(folded(fields), column)
            target = target[target != IGNORED]
        else:
            text = as_text(folded(fields).get(column), column)
            self._check_size(text)
            target = self._with_eos(self.tokenizer(text_target=text, verbose=False)["input_ids"])
        # A decoder can learn only from the target's start, whatever the truncation mode.
        example = Seq2SeqExample(source, self._checked(target[: self.max_length], "labels"))
        was_cut |= len(target) > self.max_length
        return [example] if self._is_kept(was_cut, counts, example.num_targets > 0) else []

    def _query(self, fields: Fields, counts: Counter[str]) -> Seq2SeqExample:
        source, was_cut, _ = self._source(fields)
        self._is_kept(was_cut, counts)
        return Seq2SeqExample(source, source[:0])

    def _source(self, written: Fields) -> tuple[Any, bool, str]:
        """Return the source's tokens, whether they were truncated, and the target's column."""
        fields, columns = folded(written), self._columns(written)
        if not columns:
            raise no_shape(written, "--prompt_column and --completion_column")
        column, target_column = columns
        is_prompt = column in ("prompt", "instruction", "query")
        marks = REPLY_MARKS if is_prompt else TEXT_MARKS
        check_marks(fields, PROMPT_MARKS if self.is_predicting else marks, columns)
        if column == "input_ids":
            full = as_integers(fields, column)
            if "attention_mask" in fields:
                full = full[as_integers(fields, "attention_mask", len(full)) != 0]
            ids, was_cut = full[self._kept], len(full) > self.max_length
        else:
            if is_prompt:
                _refuse_earlier_turns(fields)
            is_alpaca = column == "instruction"
            text = alpaca_prompt(fields)[-1]["content"] if is_alpaca else fields.get(column)
            tokens, was_cut = self._encoder_input(as_text(text, column))
            ids = tokens["input_ids"]
        if not len(ids):
            raise BadRow(f"{column} is empty\nFix the row.")
        return self._checked(ids), was_cut, target_column

    def _columns(self, written: Any) -> tuple[str, ...] | None:
        source, target = self.options.prompt_column, self.options.completion_column
        named = tuple(name.strip().lower() for name in (source or "prompt", target or "completion"))
        candidates = (named,) if source or target else _COLUMNS
        keys = folded(dict.fromkeys(written, "")).keys()
        full = [pair for pair in candidates if keys >= set(pair)]
        halves = [pair for pair in candidates if pair[0] in keys and self.is_predicting]
        return next(iter(full + halves), None)


def _refuse_earlier_turns(fields: Fields) -> None:
    for column in ("system", "history"):
        if not is_empty(fields.get(column)):
            raise BadRow(
                f"{column} has no place in an encoder-decoder's input, which is one text\n"
                f"Write it into the prompt, or pass --ignore_columns {column}."
            )
