"""Recognising what a row is: tokens, a conversation, a pair of strings, or plain text."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dstrain.config.options import RunConfig
from dstrain.data.chat import Conversation, Message
from dstrain.data.examples import IGNORED, Example
from dstrain.data.rows import BadRow, Text
from dstrain.data.turns import as_list, as_messages, as_text, folded

Fields = dict[str, Any]


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


Shape = Example | Conversation | Pair | Text


class Recogniser:
    def __init__(self, options: RunConfig, needs_answers: bool = True) -> None:
        self._options = options
        self._needed = 2 if needs_answers else 1  # of a rule's columns
        # Each rule is a reader and the columns that it needs. The first that fits is taken.
        self._named: list[tuple[Callable[..., Shape], tuple[str, ...]]] = []
        if options.prompt_column or options.completion_column:
            pair = (options.prompt_column or "prompt", options.completion_column or "completion")
            self._named.append((self._pair, tuple(column.strip().lower() for column in pair)))
        for read, column in (
            (self._chat, options.messages_column),
            (self._text, options.text_column),
        ):
            if column:
                self._named.append((read, (column.strip().lower(),)))
        self._usual: list[tuple[Callable[..., Shape], tuple[str, ...]]] = [
            (self._tokens, ("input_ids",)),
            *((self._chat, (column,)) for column in ("messages", "conversations", "conversation")),
            *((self._pair, ("prompt", column)) for column in ("completion", "response")),
            *((self._alpaca, ("instruction", column)) for column in ("output", "response")),
            (self._text, ("text",)),
        ]

    def is_row(self, fields: Any) -> bool:
        present = folded(fields).keys()
        rules = (*self._named, *self._usual)
        return any(present >= set(columns[: self._needed]) for _, columns in rules)

    def recognise(self, written: Fields) -> Shape:
        fields = folded(written)
        keys = folded(dict.fromkeys(written, "")).keys()  # those that hold null too
        rules = [rule for rule in self._named if keys & set(rule[1])] or self._usual
        # Rules that fit whole come first, so that a row is read as it is in training.
        for read, columns in sorted(rules, key=lambda rule: not fields.keys() >= set(rule[1])):
            if fields.keys() >= set(columns[: self._needed]):
                shape = read(dict.fromkeys(columns, "") | fields, *columns)
                if isinstance(shape, Conversation) and self._options.train_on == "last_turn":
                    return replace(shape, trained=shape.trained[-1:])
                return shape
        found = ", ".join(map(str, written)) or "none"
        for _, columns in rules:
            if keys >= set(columns) or (len(rules) == 1 and keys & set(columns)):
                missing = next(column for column in columns if column not in fields)
                raise BadRow(
                    f"{missing} is missing or null; the columns are {found}\nMend the row."
                )
        raise no_shape(
            written, "--prompt_column and --completion_column, --messages_column or --text_column"
        )

    def _text(self, fields: Fields, column: str) -> Text:
        text = fields[column]
        if isinstance(text, Text) and self._needed == 1:
            raise BadRow("a file of plain text has no rows\nPut the prompts in JSONL or CSV.")
        return text if isinstance(text, Text) else Text(as_text(text, column))

    def _pair(self, fields: Fields, prompt_column: str, completion_column: str) -> Shape:
        prompt, completion = fields[prompt_column], fields[completion_column]
        has_messages = any(isinstance(part, list | dict) for part in (prompt, completion))
        if not has_messages and not self._options.wrap_in_chat_template:
            if fields.get("system"):
                raise BadRow(
                    "system has no place in a pair of strings\nPass --wrap_in_chat_template."
                )
            return Pair(as_text(prompt, prompt_column), as_text(completion, completion_column))
        context = as_turns(prompt, "user", prompt_column)
        reply = as_turns(completion, "assistant", completion_column)
        return conversation_of(fields, context, reply if self._needed == 2 else [])

    def _chat(self, fields: Fields, column: str) -> Conversation:
        return conversation_of(fields, [], as_messages(fields[column], column))

    def _alpaca(self, fields: Fields, _: str, output_column: str) -> Conversation:
        reply = as_turns(fields[output_column], "assistant", output_column)
        return conversation_of(fields, [], alpaca_prompt(fields) + reply)

    def _tokens(self, fields: Fields, column: str) -> Example:
        input_ids = as_integers(fields, column)
        length = len(input_ids)
        labels = as_integers(fields, "labels", length) if "labels" in fields else input_ids
        for mask in fields.keys() & {"completion_mask", "assistant_masks"}:
            labels = np.where(as_integers(fields, mask, length), labels, IGNORED)
        if "attention_mask" in fields:
            real = as_integers(fields, "attention_mask", length) != 0
            input_ids, labels = input_ids[real], labels[real]
        return Example(input_ids, labels)


def no_shape(written: Fields, flags: str) -> BadRow:
    found = ", ".join(map(str, written)) or "none"
    return BadRow(f"no known shape fits the columns {found}\nName them with {flags}.")


def conversation_of(fields: Fields, context: list[Message], rest: list[Message]) -> Conversation:
    """With the row's system prompt and tools. The assistant's turns in `rest` are trained."""
    if fields.get("system") and [m["role"] for m in (context + rest)[:1]] != ["system"]:
        context = as_turns(fields["system"], "system", "system") + context
    trained = [
        index
        for index, message in enumerate(rest, start=len(context))
        if message["role"] == "assistant" and message.get("weight", 1) not in (0, "0")
    ]
    variables = fields.get("chat_template_kwargs")
    variables = dict(variables) if isinstance(variables, dict) else {}
    if fields.get("tools"):
        variables["tools"] = as_list(fields["tools"], "tools") or None
    return Conversation(context + rest, tuple(trained), variables)


def alpaca_prompt(fields: Fields) -> list[Message]:
    turns = []
    for exchange in as_list(fields.get("history") or [], "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow("history should list pairs of an instruction and a reply\nMend the row.")
        turns += as_turns(exchange[0], "user", "history")
        turns += as_turns(exchange[1], "assistant", "history")
    parts = [as_text(fields.get(key, ""), key) for key in ("instruction", "input", "context")]
    return turns + as_turns("\n\n".join(filter(None, parts)), "user", "instruction")


def as_turns(value: Any, role: str, field: str) -> list[Message]:
    if isinstance(value, list | dict):
        return as_messages(value, field)
    return [{"role": role, "content": as_text(value, field)}]


def as_integers(fields: Fields, column: str, length: int | None = None) -> Any:
    values = as_list(fields.get(column), column)
    if not all(isinstance(value, int) and abs(value) < 2**31 for value in values):
        raise BadRow(f"{column} holds something that is not a token id\nMend the row.")
    if length not in (None, len(values)):
        raise BadRow(f"{column} has {len(values)} items, but input_ids has {length}\nMend the row.")
    return np.array(values, np.int32)
