"""A prompt with a chosen and a rejected answer, as TRL, Axolotl and LLaMA-Factory write them."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from dstrain.config.options import RunConfig
from dstrain.data.chat import Conversation, Message, shared_length
from dstrain.data.encoders.language import LanguageEncoder
from dstrain.data.examples import IGNORED, Example, Item, Preference
from dstrain.data.rows import BadRow
from dstrain.data.shapes import Fields, Pair, alpaca_prompt, as_turns, conversation_of, no_shape
from dstrain.data.turns import as_text, folded, structured

_ANSWER_COLUMNS = (("chosen", "rejected"), ("chosen_response", "rejected_response"))
_PROMPT_COLUMNS = (
    *("prompt", "messages", "conversations", "conversation"),
    *("instruction", "question", "input"),
)


def answer_columns(fields: Fields, options: RunConfig) -> tuple[str, ...] | None:
    named = (options.chosen_column or "chosen", options.rejected_column or "rejected")
    candidates = (tuple(column.strip().lower() for column in named), *_ANSWER_COLUMNS)
    return next((pair for pair in candidates if fields.keys() >= set(pair)), None)


class PreferenceEncoder(LanguageEncoder):
    task = "dpo"

    @property
    def kind(self) -> type[Item]:
        return Example if self.is_predicting else Preference

    @property
    def longest_possible(self) -> int:
        return 2 * self.max_length

    def is_row(self, fields: Any) -> bool:
        has_answers = bool(answer_columns(folded(fields), self.options))
        return has_answers or (self.is_predicting and super().is_row(fields))

    def _examples(self, fields: Fields, counts: Counter[str]) -> list[Any]:
        shapes = self._answers(fields)
        if shapes[0] == shapes[1]:
            counts["same_answers"] += 1
            return []
        wholes = [self._scored(shape, counts) for shape in shapes]
        if isinstance(shapes[0], Pair):
            counts["string_pairs"] += 1
            # Where a token straddles the prompt and one answer, both are scored from there.
            prompt = min(int(np.argmax(whole.labels != IGNORED)) for whole in wholes)
            wholes = [Example.of(whole.input_ids, prompt) for whole in wholes]
        chosen, rejected = self._cut(*wholes)
        differ = not np.array_equal(chosen.input_ids, rejected.input_ids)
        has_target = differ and min(chosen.num_targets, rejected.num_targets) > 0
        was_cut = max(map(len, wholes)) > self.max_length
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
        self._checked(example.input_ids)
        if isinstance(shape, Conversation) and len(shape.messages) - 1 in shape.trained:
            # As in TRL, what the template writes after the last turn's end is scored too.
            tail = np.flatnonzero(example.labels != IGNORED).max(initial=0)
            example.labels[tail + 1 :] = example.input_ids[tail + 1 :]
        return example

    def _cut(self, chosen: Example, rejected: Example) -> tuple[Example, Example]:
        """Both lose the same tokens, so that they still answer one prompt."""
        excess = max(0, len(chosen) - self.max_length, len(rejected) - self.max_length)
        kept = slice(excess, None) if self.options.truncation_mode == "keep_end" else self._kept
        return chosen[kept], rejected[kept]

    def _answers(self, written: Fields) -> list[Pair] | list[Conversation]:
        fields = folded(written)
        columns = answer_columns(fields, self.options)
        if not columns:
            raise no_shape(written, "--chosen_column, --rejected_column and --prompt_column")
        answers = [structured(fields[column]) for column in columns]
        column = self._prompt_column(fields)
        prompt = structured(fields[column]) if column else None
        are_strings = not any(isinstance(part, list | dict) for part in (prompt, *answers))
        is_chat = self.options.wrap_in_chat_template or column not in ("prompt", self._named, None)
        if are_strings and not is_chat:
            if fields.get("system"):
                raise BadRow(
                    "system has no place in a row of strings\nPass --wrap_in_chat_template."
                )
            texts = [as_text(*both) for both in zip(answers, columns, strict=True)]
            if column is None:
                return _split_texts(*texts)
            return [Pair(as_text(prompt, column), text) for text in texts]

        context = alpaca_prompt(fields) if column == "instruction" else []
        if column and not context:
            context = as_turns(prompt, "user", column)
        chosen, rejected = (
            as_turns(answer, "assistant", name)
            for answer, name in zip(answers, columns, strict=True)
        )
        context, chosen, rejected = _split_turns(context, chosen, rejected)
        return [conversation_of(fields, context, answer) for answer in (chosen, rejected)]

    @property
    def _named(self) -> str | None:
        named = self.options.prompt_column or self.options.messages_column
        return named and named.strip().lower()

    def _prompt_column(self, fields: Fields) -> str | None:
        return next((name for name in (self._named, *_PROMPT_COLUMNS) if name in fields), None)


def _split_texts(chosen: str, rejected: str) -> list[Pair]:
    """The prompt is what both start with. A space before the answers belongs to them."""
    length = len(chosen[: shared_length(chosen, rejected)].removesuffix(" "))
    return [Pair(text[:length], text[length:]) for text in (chosen, rejected)]


def _split_turns(
    context: list[Message], chosen: list[Message], rejected: list[Message]
) -> tuple[list[Message], list[Message], list[Message]]:
    """Answers that are whole conversations hold the prompt, even if a column repeats it."""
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
