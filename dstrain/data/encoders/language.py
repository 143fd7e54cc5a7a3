"""Encode text, string pairs, conversations and tokens for a causal language model."""

import bisect
import copy
import functools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from operator import itemgetter
from typing import Any

import numpy as np

from dstrain.core import limits
from dstrain.core.errors import UserError
from dstrain.data.chat import ChatTemplate, Conversation, Masked, shared_length
from dstrain.data.chat.conversation import IMAGE
from dstrain.data.encoders.base import Encoder
from dstrain.data.examples import IGNORED, Example, Item, Tokens, Turns
from dstrain.data.images.expanding import expanded, with_image_ids
from dstrain.data.images.references import ImageRef
from dstrain.data.images.rows import has_images
from dstrain.data.rows import BadColumns, BadRow, Fields, Text
from dstrain.data.shapes import Pair, Recogniser, Shape, trains_all

CHAT_OPTIONS = (
    *("messages_column", "prompt_column", "wrap_in_chat_template", "chat_template_path"),
    *("system_prompt", "chat_template_kwargs"),
)
_OPTIONS: tuple[str, ...] = (
    *(*CHAT_OPTIONS, "text_column", "completion_column", "alpaca_prompt"),
    *("train_on", "train_after_eos", "split_long_text"),
)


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
            self._check_text(full)
            self._checked(full.labels[full.labels != IGNORED], "labels")
        if trains_all(shape, self.options):
            uncut = [full.trained_throughout() for full in uncut]
        if isinstance(shape, Text):
            counts["captions"] += has_images(fields)
        if isinstance(shape, Text) and (self.options.split_long_text or not shape.is_whole):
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
                return self._each_turn(self._completed(shape), counts)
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
        images: Sequence[ImageRef] = ()
        match shape:
            case Text():
                ids = self._ids(shape.text)
            case Pair():
                self._refuse_system_prompt()
                ids = self._ids(shape.prompt)
                counts["string_pairs"] += 1
            case Conversation():
                template, images = self._template_for(shape), shape.images or ()
                prompt = template.prompt(self._completed(shape), self._trains_each_turn)
                ids = self._tokenised(Masked(prompt), shape, images).input_ids
            case Example():
                ids = shape.prompt if (shape.labels == IGNORED).any() else shape.input_ids
        if not len(ids):
            raise BadRow("the prompt is empty\nFix the row.")
        # Keep the end whatever the truncation mode, since a reply follows from what comes last.
        counts["prompts_cut"] += len(ids) > self.max_length
        whole = Example.of(ids, untrained=len(ids)).with_images(images)
        if not len(prompt_kept := whole[-self.max_length :]):
            raise BadRow("the prompt ends in an image that does not fit\nRaise --max_length.")
        self._check_text(prompt_kept)
        return prompt_kept

    def _check_text(self, example: Example) -> None:
        ids = example.input_ids
        self._checked(ids[ids >= 0] if example.images else ids)

    def _text(self, text: Text) -> Example:
        ids = self._ids(text.text, add_special_tokens=text.opens) if text.text.strip() else []
        return Example.of(self._with_eos(ids) if ids and text.closes else ids, untrained=0)

    def _pair(self, pair: Pair) -> Example:
        self._refuse_system_prompt()
        ids = self._ids(pair.prompt + pair.completion)
        # A token that straddles the two counts as the completion's.
        prompt_length = shared_length(self._ids(pair.prompt), ids)
        ids = self._with_eos(ids)
        return Example.of(ids, untrained=min(prompt_length, len(ids) - 1))

    def _conversation(self, conversation: Conversation, counts: Counter[str]) -> Example:
        if not conversation.messages:
            return Example.of([], untrained=0)
        template = self._template_for(conversation)
        masked = template.whole(self._completed(conversation), counts)
        masked = template.with_trailers(masked) if self.options.train_after_eos else masked
        return self._tokenised(masked, conversation, conversation.images or ())

    def _each_turn(self, conversation: Conversation, counts: Counter[str]) -> list[Example]:
        examples, turns = [], 0
        for masked in self._template_for(conversation).each_turn(conversation, counts):
            turns += len(masked.spans)
            before = conversation.messages[: conversation.trained[turns - 1]]
            seen = sum(message["content"].count(IMAGE) for message in before)
            images = (conversation.images or ())[:seen]
            examples.append(self._tokenised(masked, conversation, images))
        return examples

    def _refuse_system_prompt(self) -> None:
        if self.options.system_prompt:
            raise BadColumns(
                "--system_prompt has no place in a pair of strings\nPass --wrap_in_chat_template."
            )

    def _completed(self, conversation: Conversation) -> Conversation:
        """Check a conversation's size, and give it the run's system prompt and variables."""
        if (count := len(conversation.messages)) > limits.MESSAGES:
            raise BadRow(
                f"the conversation has {count:,} messages, and the limit is {limits.MESSAGES:,}\n"
                "Split it."
            )
        self._check_size(*(message["content"] for message in conversation.messages))
        system, messages = self.options.system_prompt, conversation.messages
        if system and not (messages and messages[0]["role"] in ("system", "developer")):
            messages = [{"role": "system", "content": system}, *messages]
            trained = tuple(index + 1 for index in conversation.trained)
            conversation = replace(conversation, messages=messages, trained=trained)
        if variables := self.options.chat_template_kwargs:
            conversation = replace(conversation, variables=variables | conversation.variables)
        return conversation

    def _tokenised(
        self, masked: Masked, conversation: Conversation, images: Sequence[ImageRef]
    ) -> Example:
        if self.processor and images:
            masked = expanded(masked, images, self.processor)
        # A processor adds the BOS token if its template has not.
        has_bos = masked.text.startswith(self.tokenizer.bos_token or "")
        adds_bos = self._is_for_processor(conversation) and not has_bos
        stops, count = [(at, at) for at in masked.stops], len(masked.spans)
        ids, spans = self._token_spans(masked.text, masked.spans + stops, adds_bos)
        if self.processor and images:
            ids = with_image_ids(ids, images, self.processor.token_id)
        labels = np.full_like(ids, IGNORED)
        for (_, following), stop in zip(spans[count:], masked.stops.values(), strict=True):
            labels[following : following + 1] = stop
        for start, end in spans[:count]:
            labels[start:end] = ids[start:end]
        return Example(ids, labels, images=images)

    def _token_spans(
        self, text: str, spans: Sequence[tuple[int, int]], adds_bos: bool
    ) -> tuple[Tokens, list[tuple[int, int]]]:
        """Return a text's tokens, and for each span of characters the tokens that overlap it."""
        self._check_size(text)
        if not self.tokenizer.is_fast:
            ids = self._ids(text, adds_bos)

            def token_at(place: int) -> int:
                return shared_length(self._ids(text[:place], adds_bos), ids)

            return np.array(ids, np.int32), [(token_at(a), token_at(b)) for a, b in spans]
        tokens = self.tokenizer(
            text, add_special_tokens=adds_bos, return_offsets_mapping=True, verbose=False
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

    def _is_for_processor(self, conversation: Conversation) -> bool:
        """Return whether the conversation is served through the processor, not the tokenizer."""
        is_asked = conversation.images is not None or not self.tokenizer.chat_template
        return bool(self.processor and is_asked and self.processor.is_available)

    def _template_for(self, conversation: Conversation) -> ChatTemplate:
        return self._processors if self._is_for_processor(conversation) else self._template

    @functools.cached_property
    def _processors(self) -> ChatTemplate:
        template = self.processor and self.processor.own.chat_template
        if self.options.chat_template_path or not template:
            return self._template
        (tokenizer := copy.copy(self.tokenizer)).chat_template = template
        return ChatTemplate(tokenizer)

    @functools.cached_property
    def _template(self) -> ChatTemplate:
        if not self.tokenizer.chat_template:
            raise UserError(
                "the rows are conversations, but the tokenizer has no chat template\n"
                "Pass --chat_template_path with chatml, a Jinja file or a model to take one from; "
                "or use the model's instruction-tuned version."
            )
        return ChatTemplate(self.tokenizer)
