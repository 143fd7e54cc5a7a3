"""Recognising what a row is: tokens, a conversation, a pair of strings, or plain text."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from dstrain.config.options import RunConfig
from dstrain.data.chat import Conversation, Message
from dstrain.data.rows import IGNORED, BadRow, Example, Text
from dstrain.data.turns import as_list, as_messages, as_text, folded

Fields = dict[str, Any]


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


Shape = Example | Conversation | Pair | Text


class Recogniser:
    def __init__(self, options: RunConfig) -> None:
        self._options = options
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

    @property
    def named_columns(self) -> list[str]:
        return [column for _, columns in self._named for column in columns]

    def is_row(self, fields: Any) -> bool:
        present = folded(fields).keys()
        return any(present >= set(columns) for _, columns in (*self._named, *self._usual))

    def recognise(self, written: Fields) -> Shape:
        fields = folded(written)
        keys = folded(dict.fromkeys(written, "")).keys()  # those that hold null too
        rules = [rule for rule in self._named if keys & set(rule[1])] or self._usual
        for read, columns in rules:
            if fields.keys() >= set(columns):
                return read(fields, *columns)
        found = ", ".join(map(str, written)) or "none"
        for _, columns in rules:
            if keys >= set(columns) or (len(rules) == 1 and keys & set(columns)):
                missing = next(column for column in columns if column not in fields)
                raise BadRow(
                    f"{missing} is missing or null; the columns are {found}\nMend the row."
                )
        raise BadRow(
            f"no known shape fits the columns {found}\n"
            "Name them with --prompt_column and --completion_column, --messages_column "
            "or --text_column."
        )

    def _text(self, fields: Fields, column: str) -> Text:
        text = fields[column]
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
        context = _turns(prompt, "user", prompt_column)
        return self._conversation(
            fields, context, _turns(completion, "assistant", completion_column)
        )

    def _chat(self, fields: Fields, column: str) -> Conversation:
        return self._conversation(fields, [], as_messages(fields[column], column))

    def _alpaca(self, fields: Fields, _: str, output_column: str) -> Conversation:
        turns = []
        for exchange in as_list(fields.get("history") or [], "history"):
            if not isinstance(exchange, list) or len(exchange) != 2:
                raise BadRow(
                    "history should list pairs of an instruction and a reply\nMend the row."
                )
            turns += _turns(exchange[0], "user", "history") + _turns(
                exchange[1], "assistant", "history"
            )
        parts = [as_text(fields.get(key, ""), key) for key in ("instruction", "input", "context")]
        turns += _turns("\n\n".join(filter(None, parts)), "user", "instruction")
        return self._conversation(
            fields, [], turns + _turns(fields[output_column], "assistant", output_column)
        )

    def _conversation(
        self, fields: Fields, context: list[Message], rest: list[Message]
    ) -> Conversation:
        if fields.get("system") and [m["role"] for m in (context + rest)[:1]] != ["system"]:
            context = _turns(fields["system"], "system", "system") + context
        trained = [
            index
            for index, message in enumerate(rest, start=len(context))
            if message["role"] == "assistant" and message.get("weight", 1) not in (0, "0")
        ]
        variables = fields.get("chat_template_kwargs")
        variables = dict(variables) if isinstance(variables, dict) else {}
        if fields.get("tools"):
            variables["tools"] = as_list(fields["tools"], "tools") or None
        kept = trained[-1:] if self._options.train_on == "last_turn" else trained
        return Conversation(context + rest, tuple(kept), variables)

    def _tokens(self, fields: Fields, column: str) -> Example:
        input_ids = _integers(fields, column)
        labels = _integers(fields, "labels", len(input_ids)) if "labels" in fields else input_ids
        for mask in fields.keys() & {"completion_mask", "assistant_masks"}:
            labels = np.where(_integers(fields, mask, len(input_ids)), labels, IGNORED)
        if "attention_mask" in fields:
            real = _integers(fields, "attention_mask", len(input_ids)) != 0
            input_ids, labels = input_ids[real], labels[real]
        return Example(input_ids, labels)


def _turns(value: Any, role: str, field: str) -> list[Message]:
    if isinstance(value, list | dict):
        return as_messages(value, field)
    return [{"role": role, "content": as_text(value, field)}]


def _integers(fields: Fields, column: str, length: int | None = None) -> Any:
    values = as_list(fields[column], column)
    if not all(isinstance(value, int) and abs(value) < 2**31 for value in values):
        raise BadRow(f"{column} holds something that is not a token id\nMend the row.")
    if length not in (None, len(values)):
        raise BadRow(f"{column} has {len(values)} items, but input_ids has {length}\nMend the row.")
    return np.array(values, np.int32)
