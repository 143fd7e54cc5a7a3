"""Encode text, string pairs, conversations and tokens for a causal language model."""

import bisect
import functools
from collections import Counter
from collections.abc import Sequence
from operator import itemgetter
from typing import Any

import numpy as np

from dstrain.core import limits
from dstrain.core.errors import UserError
from dstrain.data.chat import ChatTemplate, Conversation, Masked, shared_length
from dstrain.data.encoders.base import Encoder
from dstrain.data.examples import IGNORED, Example, Item, Tokens, Turns
from dstrain.data.rows import BadRow, Fields, Text
from dstrain.data.shapes import Pair, Recogniser, Shape

CHAT_OPTIONS = ("messages_column", "prompt_column", "wrap_in_chat_template", "chat_template_path")
_OPTIONS: tuple[str, ...] = (*CHAT_OPTIONS, "text_column", "completion_column", "train_on")


class LanguageEncoder(Encoder):
    row_options = _OPTIONS

    @property
    def kind(self) -> type[Item]:
        return Turns if self._trains_each_turn and not self.is_predicting else Example

    def is_row(self, fields: Any) -> bool:
        return self._recogniser.is_row(fields)

    def _examples(self, fields: Fields, counts: Counter[str]) -> list[Any]:
        shape = self._recogniser.recognise(fields)
        uncut = self._untruncated(shape, counts)
        for full in uncut:
            self._checked(full.input_ids)
            self._checked(full.labels[full.labels != IGNORED], "labels")
        if self.options.train_on == "all":
            uncut = [Example(full.input_ids, full.input_ids) for full in uncut]
        if isinstance(shape, Text):
            blocks = [block for block in self._blocks(*uncut) if block.num_targets]
            return [Turns((block,)) for block in blocks] if self._trains_each_turn else blocks
        examples = [example for full in uncut if (example := full[self._kept]).num_targets]
        was_cut = any(len(full) > self.max_length for full in uncut)
        if not self._is_kept(was_cut, counts, has_target=bool(examples)):
            return []
        return [Turns(tuple(examples))] if self._trains_each_turn else examples

    def _untruncated(self, shape: Shape, counts: Counter[str]) -> list[Example]:
        match shape:
            case Text():
                return [self._text(shape)]
            case Pair():
                counts["string_pairs"] += 1
                return [self._pair(shape)]
            case Conversation() if self._trains_each_turn:
                turns = self._template.each_turn(self._within_limits(shape), counts)
                return list(map(self._tokenised, turns))
            case Conversation():
                return [self._conversation(shape, counts)]
            case Example():
                return [shape]

    @property
    def _trains_each_turn(self) -> bool:
        return self.options.train_on == "each_turn"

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
                prompt = self._template.prompt(self._within_limits(shape), self._trains_each_turn)
                ids = self._ids(prompt, add_special_tokens=False)
            case Example():
                ids = shape.prompt if (shape.labels == IGNORED).any() else shape.input_ids
        if not len(ids):
            raise BadRow("the prompt is empty\nFix the row.")
        # Keep the end whatever the truncation mode, since a reply follows from what comes last.
        counts["prompts_cut"] += len(ids) > self.max_length
        return Example.of(self._checked(ids[-self.max_length :]), untrained=len(ids))

    def _text(self, text: Text) -> Example:
        ids = self._ids(text.text, add_special_tokens=text.opens) if text.text.strip() else []
        return Example.of(self._with_eos(ids) if ids and text.closes else ids, untrained=0)

    def _pair(self, pair: Pair) -> Example:
        ids = self._ids(pair.prompt + pair.completion)
        # A token that straddles the two counts as the completion's.
        prompt_length = shared_length(self._ids(pair.prompt), ids)
        ids = self._with_eos(ids)
        return Example.of(ids, untrained=min(prompt_length, len(ids) - 1))

    def _conversation(self, conversation: Conversation, counts: Counter[str]) -> Example:
        if not conversation.messages:
            return Example.of([], untrained=0)
        return self._tokenised(self._template.whole(self._within_limits(conversation), counts))

    def _within_limits(self, conversation: Conversation) -> Conversation:
        if (count := len(conversation.messages)) > limits.MESSAGES:
            raise BadRow(
                f"the conversation has {count:,} messages, and the limit is {limits.MESSAGES:,}\n"
                "Split it."
            )
        self._check_size(*(message["content"] for message in conversation.messages))
        return conversation

    def _tokenised(self, masked: Masked) -> Example:
        stops, count = [(at, at) for at in masked.stops], len(masked.spans)
        ids, spans = self._token_spans(masked.text, masked.spans + stops)
        labels = np.full_like(ids, IGNORED)
        for (_, following), stop in zip(spans[count:], masked.stops.values(), strict=True):
            labels[following : following + 1] = stop
        for start, end in spans[:count]:
            labels[start:end] = ids[start:end]
        return Example(ids, labels)

    def _token_spans(
        self, text: str, spans: Sequence[tuple[int, int]]
    ) -> tuple[Tokens, list[tuple[int, int]]]:
        """Return a text's tokens, and for each span of characters the tokens that overlap it."""
        self._check_size(text)
        if not self.tokenizer.is_fast:
            ids = self._ids(text, add_special_tokens=False)

            def token_at(place: int) -> int:
                return shared_length(self._ids(text[:place], add_special_tokens=False), ids)

            return np.array(ids, np.int32), [(token_at(a), token_at(b)) for a, b in spans]
        tokens = self.tokenizer(
            text, add_special_tokens=False, return_offsets_mapping=True, verbose=False
        )
        offsets = tokens["offset_mapping"]  # [tokens, 2]
        starts = [bisect.bisect_right(offsets, start, key=itemgetter(1)) for start, _ in spans]
        ends = [bisect.bisect_left(offsets, end, key=itemgetter(0)) for _, end in spans]
        return np.array(tokens["input_ids"], np.int32), list(zip(starts, ends, strict=True))

    def _blocks(self, full: Example) -> list[Example]:
        starts = list(range(0, len(full), self.max_length))
        if len(starts) > 1 and starts[-1] == len(full) - 1:
            starts[-1] -= 1  # A block of one token would have no target, and be dropped.
        return [full[start:end] for start, end in zip(starts, [*starts[1:], None], strict=False)]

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
