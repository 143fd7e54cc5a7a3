"""Text, pairs, conversations and tokens, for a causal language model."""

import functools
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from dstrain.data.chat import ChatTemplate, Conversation, Span, shared_length
from dstrain.data.encoders.base import Encoder
from dstrain.data.examples import IGNORED, Example, Item
from dstrain.data.rows import BadRow, Text
from dstrain.data.shapes import Fields, Pair, Recogniser, Shape
from dstrain.errors import UserError


class LanguageEncoder(Encoder):
    task = "causal_lm"

    @property
    def kind(self) -> type[Item]:
        return Example

    def is_row(self, fields: Any) -> bool:
        return self._recogniser.is_row(fields)

    def _examples(self, fields: Fields, counts: Counter[str]) -> list[Any]:
        shape = self._recogniser.recognise(fields)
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
        self._checked(whole.input_ids)
        self._checked(whole.labels[whole.labels != IGNORED], "labels")
        if self.options.train_on == "all":
            whole = Example(whole.input_ids, whole.input_ids)
        if isinstance(shape, Text):
            return [block for block in self._blocks(whole) if block.num_targets]
        example = whole[self._kept]
        is_kept = self._is_kept(len(example) < len(whole), counts, example.num_targets > 0)
        return [example] if is_kept else []

    def _query(self, fields: Fields, counts: Counter[str]) -> Example:
        return self._prompt_of(self._recogniser.recognise(fields), counts)

    def _prompt_of(self, shape: Shape, counts: Counter[str]) -> Example:
        ids: Any
        match shape:
            case Text():
                ids = self._ids(shape.text)
            case Pair():
                ids = self._ids(shape.prompt)
                counts["string_pairs"] += 1
            case Conversation():
                ids = self._ids(self._template.prompt(shape), add_special_tokens=False)
            case Example():
                ids = shape.prompt if (shape.labels == IGNORED).any() else shape.input_ids
        if not len(ids):
            raise BadRow("the prompt is empty\nMend the row.")
        # Always the end: a reply follows from what comes last.
        counts["prompts_cut"] += len(ids) > self.max_length
        return Example.of(self._checked(ids[-self.max_length :]), untrained=len(ids))

    def _text(self, text: Text) -> Example:
        ids = self._ids(text.text, add_special_tokens=text.opens) if text.text.strip() else []
        return Example.of(self._ended(ids) if ids and text.closes else ids, untrained=0)

    def _pair(self, pair: Pair) -> Example:
        ids = self._ids(pair.prompt + pair.completion)
        # A token that straddles the two counts as the completion's.
        prompt_length = shared_length(self._ids(pair.prompt), ids)
        ids = self._ended(ids)
        return Example.of(ids, untrained=min(prompt_length, len(ids) - 1))

    def _conversation(self, conversation: Conversation, counts: Counter[str]) -> Example:
        if not conversation.messages:
            return Example.of([], untrained=0)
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

    def _blocks(self, whole: Example) -> list[Example]:
        starts = list(range(0, len(whole), self.max_length))
        if len(starts) > 1 and starts[-1] == len(whole) - 1:
            starts[-1] -= 1  # a block of one token would have no target, and be dropped
        return [whole[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]

    @functools.cached_property
    def _recogniser(self) -> Recogniser:
        return Recogniser(self.options, needs_answers=not self.is_predicting)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            raise UserError(
                "the rows are conversations, but the tokenizer has no chat template\n"
                "Pass --chat_template_path with chatml, a Jinja file or a model to take one from; "
                "or use the model's instruction-tuned version."
            )
        return ChatTemplate(self.tokenizer)
