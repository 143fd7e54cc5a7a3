"""Rows to examples: tokens, the mask, and the length limit."""

import functools
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dstrain.config.options import RunConfig, options_where
from dstrain.data.chat import ChatTemplate, Conversation, Span, shared_length
from dstrain.data.rows import IGNORED, BadRow, Example, Row, Text
from dstrain.data.shapes import Pair, Recogniser
from dstrain.errors import UserError
from dstrain.files import fingerprint


@dataclass
class Encoded:
    examples: list[Example] = field(default_factory=list)
    counts: Counter[str] = field(default_factory=Counter)
    first_skipped: str | None = None


class Encoder:
    def __init__(
        self, tokenizer: Any, options: RunConfig, max_length: int, vocabulary: int
    ) -> None:
        self.tokenizer, self.options, self.max_length = tokenizer, options, max_length
        self.recogniser = Recogniser(options)
        self._vocabulary = vocabulary

    def fingerprint(self) -> str:
        """Of everything, other than the rows and this code, that decides the examples."""
        tokenizer = self.tokenizer
        rules = tokenizer.backend_tokenizer.to_str() if tokenizer.is_fast else tokenizer.get_vocab()
        names = set(options_where("group", "Examples")) - {
            "packing",
            "chat_template_path",
            "max_length",
        }
        options = {name: getattr(self.options, name) for name in names}
        specials = {name: str(token) for name, token in tokenizer.special_tokens_map.items()}
        return fingerprint(
            [rules, specials, tokenizer.chat_template, options, self.max_length, self._vocabulary]
        )

    def encode(self, rows: Iterable[Row]) -> Encoded:
        encoded = Encoded()
        for row in rows:
            encoded.counts["rows"] += 1
            try:
                encoded.examples += self._examples(row, encoded.counts)
            except BadRow as problem:
                if not self.options.skip_bad_rows:
                    hint = "" if "no known shape" in str(problem) else " Or pass --skip_bad_rows."
                    raise UserError(f"{row.place}: {problem}{hint}") from None
                encoded.counts["skipped"] += 1
                encoded.first_skipped = encoded.first_skipped or f"{row.place}: {problem}"
        return encoded

    def _examples(self, row: Row, counts: Counter[str]) -> list[Example]:
        if isinstance(row.fields, BadRow):
            raise row.fields
        shape = self.recogniser.recognise(row.fields)
        match shape:
            case Text():
                whole = self._text(shape)
            case Pair():
                whole = self._pair(shape)
                counts["string_pairs"] += 1
            case Conversation():
                whole = self._conversation(shape, counts)
            case Example():
                whole = shape
        self._check_range(whole)
        if self.options.train_on == "all":
            whole = Example(whole.input_ids, whole.input_ids)
        examples = (
            self._blocks(whole) if isinstance(shape, Text) else self._truncated(whole, counts)
        )
        examples = [example for example in examples if example.num_targets]
        counts["dropped"] += not examples
        counts["truncated"] += (
            bool(examples) and len(whole) > self.max_length and not isinstance(shape, Text)
        )
        return examples

    def _text(self, text: Text) -> Example:
        ids = self._ids(text.text, add_special_tokens=text.opens) if text.text.strip() else []
        return _example(self._ended(ids) if ids and text.closes else ids, untrained=0)

    def _pair(self, pair: Pair) -> Example:
        ids = self._ids(pair.prompt + pair.completion)
        # A token that straddles the two counts as the completion's.
        prompt_length = shared_length(self._ids(pair.prompt), ids)
        ids = self._ended(ids)
        return _example(ids, untrained=min(prompt_length, len(ids) - 1))

    def _conversation(self, conversation: Conversation, counts: Counter[str]) -> Example:
        if not conversation.messages:
            return _example([], untrained=0)
        text, spans = self._template.render(conversation)
        counts["left_out"] += self._template.leaves_out(conversation, text)
        counts["unstoppable"] += bool(self._template.plain_closer)
        ids, trained = self._locate(text, spans)
        return Example(ids, np.where(trained, ids, IGNORED))

    def _locate(self, text: str, spans: Sequence[Span]) -> tuple[Any, Any]:
        """The tokens of a rendered conversation, and whether each overlaps a span."""
        if not self.tokenizer.is_fast:
            ids = self._ids(text, add_special_tokens=False)
            trained = np.zeros(len(ids), bool)
            for span in spans:
                prefixes = (self._ids(text[:end], add_special_tokens=False) for end in span)
                trained[slice(*(shared_length(prefix, ids) for prefix in prefixes))] = True
            return np.array(ids, np.int32), trained
        tokens = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        starts, ends = np.array(tokens["offset_mapping"]).reshape(-1, 2).T
        trained = np.zeros(len(starts), bool)
        for start, end in spans:
            trained |= (ends > start) & (starts < end)
        return np.array(tokens["input_ids"], np.int32), trained

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            raise UserError(
                "the rows are conversations, but the tokenizer has no chat template\n"
                "Pass --chat_template_path with chatml, a Jinja file or a model to take one from; "
                "or use the model's instruction-tuned version."
            )
        return ChatTemplate(self.tokenizer)

    def _ids(self, text: str, add_special_tokens: bool = True) -> list[int]:
        ids = list(
            self.tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False)
        )
        # Text that was formatted beforehand brings its own first token.
        is_doubled = add_special_tokens and ids[:2] == [self.tokenizer.bos_token_id] * 2
        return ids[is_doubled:]

    def _ended(self, ids: list[int]) -> list[int]:
        stop = self.tokenizer.eos_token_id
        return ids if stop is None or ids[-1:] == [stop] else [*ids, stop]

    def _blocks(self, whole: Example) -> list[Example]:
        starts = list(range(0, len(whole), self.max_length))
        if len(starts) > 1 and starts[-1] == len(whole) - 1:
            starts[-1] -= 1  # a block of one token would have no target, and be dropped
        return [whole[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]

    def _truncated(self, whole: Example, counts: Counter[str]) -> list[Example]:
        if len(whole) <= self.max_length:
            return [whole]
        counts["too_long"] += 1
        kept = {"keep_start": slice(self.max_length), "keep_end": slice(-self.max_length, None)}
        return [whole[kept[mode]]] if (mode := self.options.truncation_mode) in kept else []

    def _check_range(self, example: Example) -> None:
        targets = example.labels[example.labels != IGNORED]
        for column, ids in (("input_ids", example.input_ids), ("labels", targets)):
            if len(outside := ids[(ids < 0) | (ids >= self._vocabulary)]):
                raise BadRow(
                    f"{column} holds {outside[0]}, but the model has {self._vocabulary} tokens\n"
                    "Use the tokenizer that belongs to the model."
                )


def _example(ids: list[int], untrained: int) -> Example:
    input_ids = np.array(ids, np.int32)
    labels = input_ids.copy()
    labels[:untrained] = IGNORED
    return Example(input_ids, labels)
