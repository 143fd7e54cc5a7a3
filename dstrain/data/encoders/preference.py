"""Encode a prompt with a chosen and a rejected answer, as TRL, OpenAI and others write them."""

from collections import Counter
from dataclasses import replace
from typing import Any, ClassVar

import numpy as np

from dstrain.config.options import RunConfig
from dstrain.data.chat import Conversation, Message, shared_length
from dstrain.data.encoders.language import CHAT_OPTIONS, LanguageEncoder
from dstrain.data.examples import IGNORED, Example, Item, Preference
from dstrain.data.images.rows import has_images
from dstrain.data.marks import PREFERENCE_MARKS, PROMPT_MARKS, REJECTED_COLUMNS, check_marks
from dstrain.data.rows import BadRow, Fields, as_text, folded, from_json, is_empty
from dstrain.data.shapes import (
    CHAT_COLUMNS,
    Pair,
    alpaca_prompt,
    as_turns,
    check_marked_turns,
    conversation_of,
    no_shape,
    prompt_turns,
    refuse_chat_columns,
)
from dstrain.data.turns import structured

_ANSWER_COLUMNS = (
    *(("chosen", "rejected"), ("chosen_response", "rejected_response")),
    *(("chosen_messages", "rejected_messages"), ("preferred_output", "non_preferred_output")),
)
# ms-swift adds a rejected answer to a row of any shape, whose own answer is then the chosen one.
_OWN_ANSWER_COLUMNS = (*CHAT_COLUMNS, "response", "output", "completion")
_PROMPT_COLUMNS = (
    *("prompt", *CHAT_COLUMNS, "instruction", "question", "input"),
    *("query", "prompt_messages"),
)


def answer_columns(fields: Fields, options: RunConfig) -> tuple[str, ...] | None:
    named = (options.chosen_column or "chosen", options.rejected_column or "rejected")
    candidates = (tuple(column.strip().lower() for column in named), *_ANSWER_COLUMNS)
    if pair := next((pair for pair in candidates if fields.keys() >= set(pair)), None):
        return pair
    rejected = next((name for name in REJECTED_COLUMNS if not is_empty(fields.get(name))), None)
    chosen = next((name for name in _OWN_ANSWER_COLUMNS if name in fields), None)
    return (chosen, rejected) if chosen and rejected else None


class PreferenceEncoder(LanguageEncoder):
    row_options: ClassVar[tuple[str, ...]] = (
        *CHAT_OPTIONS,
        "chosen_column",
        "rejected_column",
        "max_prompt_length",
    )
    sequences_per_example = 2

    @property
    def kind(self) -> type[Item]:
        return Example if self.is_predicting else Preference

    def is_row(self, fields: Any) -> bool:
        present = folded(fields)
        has_answers = answer_columns(present, self.options) or present.keys() & REJECTED_COLUMNS
        return bool(has_answers) or (self.is_predicting and super().is_row(fields))

    def _examples(self, fields: Fields, counts: Counter[str]) -> list[Any]:
        shapes = self._answers(fields)
        if shapes[0] == shapes[1]:
            counts["same_answers"] += 1
            return []
        uncut = [self._scored(shape, counts) for shape in shapes]
        if isinstance(shapes[0], Pair):
            counts["string_pairs"] += 1
            # Where a token straddles the prompt and one answer, both are scored from there.
            prompt = min(int(np.argmax(full.labels != IGNORED)) for full in uncut)
            uncut = [Example.of(full.input_ids, prompt) for full in uncut]
        uncut = self._with_short_prompt(uncut, counts)
        chosen, rejected = self._cut(*uncut)
        differ = not np.array_equal(chosen.input_ids, rejected.input_ids)
        has_target = differ and min(chosen.num_targets, rejected.num_targets) > 0
        was_cut = max(map(len, uncut)) > self.max_length
        return [Preference(chosen, rejected)] if self._is_kept(was_cut, counts, has_target) else []

    def _query(self, fields: Fields, counts: Counter[str]) -> Example:
        if not answer_columns(folded(fields), self.options):
            return super()._query(fields, counts)
        shape = self._answers(fields)[0]
        if isinstance(shape, Conversation):
            shape = replace(shape, messages=shape.messages[: min(shape.trained, default=None)])
        return self._prompt_of(shape, counts)

    def _scored(self, shape: Pair | Conversation, counts: Counter[str]) -> Example:
        if isinstance(shape, Pair):
            example = self._pair(shape)
        else:
            example = self._conversation(shape, counts)
        self._check_text(example)
        if isinstance(shape, Conversation) and len(shape.messages) - 1 in shape.trained:
            # As in TRL, what the template writes after the last turn's end is scored too.
            tail = np.flatnonzero(example.labels != IGNORED).max(initial=0)
            example.labels[tail + 1 :] = example.input_ids[tail + 1 :]
        return example

    def _with_short_prompt(self, answers: list[Example], counts: Counter[str]) -> list[Example]:
        """Apply --max_prompt_length, which takes the same first tokens from every answer."""
        if not (limit := self.options.max_prompt_length):
            return answers
        excess = max(0, min(int(np.argmax(one.labels != IGNORED)) for one in answers) - limit)
        counts["prompts_cut"] += bool(excess)
        return [one[excess:] for one in answers]

    def _cut(self, chosen: Example, rejected: Example) -> tuple[Example, Example]:
        """Truncate both answers by the same tokens, so that they still answer one prompt."""
        excess = max(0, len(chosen) - self.max_length, len(rejected) - self.max_length)
        kept = slice(excess, None) if self.options.truncation_mode == "keep_end" else self._kept
        return chosen[kept], rejected[kept]

    def _answers(self, written: Fields) -> list[Pair] | list[Conversation]:
        fields = folded(written)
        columns = answer_columns(fields, self.options)
        if not columns:
            raise no_shape(written, "--chosen_column, --rejected_column and --prompt_column")
        if columns[0] == "preferred_output":
            # OpenAI's preference files keep the prompt's messages and tools in an object, `input`.
            request = from_json(fields.get("input"))
            fields = fields | folded(request) if isinstance(request, dict) else fields
        answers = [structured(fields[column]) for column in columns]
        candidates = (self._named, *_PROMPT_COLUMNS)
        column = next((name for name in candidates if name in fields and name not in columns), None)
        marks = PROMPT_MARKS if self.is_predicting else PREFERENCE_MARKS
        check_marks(fields, marks, read=(column, *columns))
        prompt = structured(fields[column]) if column else None
        are_strings = not any(isinstance(part, list | dict) for part in (prompt, *answers))
        is_chat = self.options.wrap_in_chat_template or column not in ("prompt", self._named, None)
        if are_strings and not (is_chat or has_images(fields)):
            refuse_chat_columns(fields, "a row of strings")
            texts = [as_text(*both) for both in zip(answers, columns, strict=True)]
            if column is None:
                return _split_texts(*texts)
            return [Pair(as_text(prompt, column), text) for text in texts]

        context = alpaca_prompt(fields) if column == "instruction" else []
        if column and not context:
            context = prompt_turns(fields, column, prompt)
        chosen = as_turns(answers[0], "assistant", columns[0])
        rejected = as_turns(answers[1], "assistant", columns[1])
        if columns[0] in CHAT_COLUMNS and rejected and rejected[0]["role"] == "assistant":
            context, chosen = _split_at_last_user(chosen)
        context, chosen, rejected = _split_turns(context, chosen, rejected)
        conversations = [conversation_of(fields, context, answer) for answer in (chosen, rejected)]
        if not self.is_predicting:
            for conversation in conversations:
                check_marked_turns(conversation)
        return conversations

    @property
    def _named(self) -> str | None:
        named = self.options.prompt_column or self.options.messages_column
        return named and named.strip().lower()


def _split_at_last_user(messages: list[Message]) -> tuple[list[Message], list[Message]]:
    """Return the prompt and the answer, which may be several turns with tool results between."""
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    length = users[-1] + 1 if users else 0
    return messages[:length], messages[length:]


def _split_texts(chosen: str, rejected: str) -> list[Pair]:
    """Take the common prefix as the prompt. A space before the answers belongs to them."""
    length = len(chosen[: shared_length(chosen, rejected)].removesuffix(" "))
    return [Pair(text[:length], text[length:]) for text in (chosen, rejected)]


def _split_turns(
    context: list[Message], chosen: list[Message], rejected: list[Message]
) -> tuple[list[Message], list[Message], list[Message]]:
    """Take the prompt out of answers that are full conversations, even if a column repeats it."""
    if chosen and chosen[0]["role"] != "assistant":
        length = min(shared_length(chosen, rejected), len(chosen) - 1, len(rejected) - 1)
        lacks_system = chosen[0]["role"] != "system"
        system = [turn for turn in context[:1] if turn["role"] == "system" and lacks_system]
        context, chosen, rejected = system + chosen[:length], chosen[length:], rejected[length:]
    if not (context and chosen and rejected) or context[-1]["role"] == "assistant":
        raise BadRow(
            "the two answers do not follow one prompt\n"
            "Start both with the same turns, or name the prompt with --prompt_column."
        )
    return context, chosen, rejected
