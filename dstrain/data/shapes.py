"""Recognise what a row is: tokens, a conversation, a pair of strings, or plain text."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dstrain.config.options import RunConfig
from dstrain.data.chat import Conversation, Message
from dstrain.data.examples import IGNORED, Example
from dstrain.data.images.rows import has_images, images_of
from dstrain.data.marks import PROMPT_MARKS, REPLY_MARKS, TEXT_MARKS, check_marks
from dstrain.data.rows import (
    BadColumns,
    BadRow,
    Fields,
    Text,
    as_list,
    as_text,
    folded,
    from_json,
    is_empty,
    refuse_plain_text,
)
from dstrain.data.tool_calls import tool_schemas
from dstrain.data.turns import as_messages, structured

CHAT_COLUMNS = ("messages", "conversations", "conversation")
# The prompt of Stanford Alpaca (Taori et al. 2023), which a model trained on it must be given.
_ALPACA_PROMPT = (
    "Below is an instruction that describes a task{paired}. Write a response that appropriately "
    "completes the request.\n\n### Instruction:\n{instruction}\n\n{context}### Response:\n"
)


@dataclass(frozen=True)
class Pair:
    prompt: str
    completion: str


Shape = Example | Conversation | Pair | Text
_Rule = tuple[Callable[..., Shape], tuple[str, ...]]  # a reader, and the columns that it needs


class Recogniser:
    def __init__(self, options: RunConfig, needs_answers: bool = True) -> None:
        self._options = options
        self._needs_answers = needs_answers
        self._needed = 2 if needs_answers else 1  # how many of a rule's columns a row must have
        self._named: list[_Rule] = []
        if options.prompt_column or options.completion_column:
            pair = (options.prompt_column or "prompt", options.completion_column or "completion")
            self._named.append((self._pair, tuple(column.strip().lower() for column in pair)))
        if options.messages_column:
            self._named.append((self._chat, (options.messages_column.strip().lower(),)))
        if options.text_column:
            self._named.append((self._text, (options.text_column.strip().lower(),)))
        self._usual: list[_Rule] = [
            (self._tokens, ("input_ids",)),
            *((self._chat, (column,)) for column in CHAT_COLUMNS),
            *((self._pair, ("prompt", column)) for column in ("completion", "response")),
            *((self._alpaca, ("instruction", column)) for column in ("output", "response")),
            (self._text, ("text",)),
            (self._query, ("query", "response")),
        ]

    def is_row(self, fields: Any) -> bool:
        present = folded(fields).keys()
        rules = (*self._named, *self._usual)
        return any(present >= set(columns[: self._needed]) for _, columns in rules)

    def recognise(self, written: Fields) -> Shape:
        fields = folded(written)
        keys = folded(
            dict.fromkeys(written, "")
        ).keys()  # These include the columns that hold null.
        rules = [rule for rule in self._named if keys & set(rule[1])] or self._usual
        # The first rule that fits wins. Full matches go first, so prediction agrees with training.
        for read, columns in sorted(rules, key=lambda rule: not fields.keys() >= set(rule[1])):
            if fields.keys() >= set(columns[: self._needed]):
                shape = read(dict.fromkeys(columns, "") | fields, *columns)
                self._check_other_columns(fields, columns, shape)
                return self._as_asked(shape) if isinstance(shape, Conversation) else shape
        found = ", ".join(map(str, written)) or "none"
        for _, columns in rules:
            if keys >= set(columns) or (len(rules) == 1 and keys & set(columns)):
                missing = next(column for column in columns if column not in fields)
                raise BadRow(f"{missing} is missing or null; the columns are {found}\nFix the row.")
        flags = "--prompt_column and --completion_column, --messages_column or --text_column"
        raise no_shape(written, flags)

    def _check_other_columns(self, fields: Fields, read: tuple[str, ...], shape: Shape) -> None:
        if isinstance(shape, Conversation | Pair):
            check_marks(fields, REPLY_MARKS if self._needs_answers else PROMPT_MARKS, read)
        elif self._needs_answers:
            check_marks(fields, TEXT_MARKS, read)

    def _as_asked(self, conversation: Conversation) -> Conversation:
        """Apply --train_on, and refuse a mark that disagrees with it."""
        if self._needs_answers:
            check_marked_turns(conversation, trains_all(conversation, self._options))
        if self._options.train_on == "last_turn":
            return replace(conversation, trained=conversation.trained[-1:])
        return conversation

    def _text(self, fields: Fields, column: str) -> Text:
        text = fields[column]
        if isinstance(text, Text) and not self._needs_answers:
            raise BadColumns("a file of plain text has no rows\nPut the prompts in JSONL or CSV.")
        return text if isinstance(text, Text) else Text(as_text(text, column))

    def _pair(self, fields: Fields, prompt_column: str, completion_column: str) -> Shape:
        prompt, completion = fields[prompt_column], fields[completion_column]
        has_messages = any(isinstance(part, list | dict) for part in (prompt, completion))
        if not (has_messages or self._options.wrap_in_chat_template or has_images(fields)):
            refuse_chat_columns(fields, "a pair of strings")
            return Pair(as_text(prompt, prompt_column), as_text(completion, completion_column))
        context = prompt_turns(fields, prompt_column, prompt)
        reply = as_turns(completion, "assistant", completion_column)
        return conversation_of(fields, context, reply if self._needs_answers else [])

    def _chat(self, fields: Fields, column: str) -> Conversation:
        conversation = conversation_of(fields, [], as_messages(fields[column], column))
        return replace(conversation, is_one_column=True)

    def _alpaca(self, fields: Fields, _: str, output_column: str) -> Shape:
        if self._options.alpaca_prompt:
            return Pair(_in_alpaca_prompt(fields), as_text(fields[output_column], output_column))
        reply = as_turns(fields[output_column], "assistant", output_column)
        return conversation_of(fields, [], alpaca_prompt(fields) + reply)

    def _query(self, fields: Fields, query_column: str, response_column: str) -> Conversation:
        asked = prompt_turns(fields, query_column, fields[query_column])
        reply = as_turns(fields[response_column], "assistant", response_column)
        return conversation_of({"system": fields.get("system_prompt")} | fields, [], asked + reply)

    def _tokens(self, fields: Fields, column: str) -> Example:
        input_ids = as_integers(fields, column)
        length = len(input_ids)
        labels = as_integers(fields, "labels", length) if "labels" in fields else input_ids
        for mask in fields.keys() & {"completion_mask", "assistant_masks"}:
            labels = np.where(as_integers(fields, mask, length), labels, IGNORED)
        real: Any = slice(None)
        if "attention_mask" in fields:
            real = as_integers(fields, "attention_mask", length) != 0
        _refuse_packed(fields, length, real)
        return Example(input_ids[real], labels[real])


def trains_all(shape: Shape, options: RunConfig) -> bool:
    """Return whether --train_on makes every token of this row a target."""
    has_no_completion = isinstance(shape, Conversation) and shape.is_one_column
    return options.train_on == "all" or (options.train_on == "completion" and has_no_completion)


def _in_alpaca_prompt(fields: Fields) -> str:
    for column in ("system", "history", "tools", "images"):
        if has_images(fields) if column == "images" else not is_empty(fields.get(column)):
            raise BadRow(
                f"Alpaca's prompt has no place for {column}\n"
                f"Pass --alpaca_prompt false, or --ignore_columns {column}."
            )
    context = as_text(fields.get("input", ""), "input")
    return _ALPACA_PROMPT.format(
        paired=", paired with an input that provides further context" if context else "",
        instruction=as_text(fields["instruction"], "instruction"),
        context=context and f"### Input:\n{context}\n\n",
    )


def _refuse_packed(fields: Fields, length: int, real: Any) -> None:
    """Refuse tokens that another program packed, since their documents would see each other."""
    if "seq_lengths" in fields and len(as_list(fields["seq_lengths"], "seq_lengths")) > 1:
        column = "seq_lengths"
    elif "position_ids" in fields and 0 in as_integers(fields, "position_ids", length)[real][1:]:
        column = "position_ids"
    else:
        return
    raise BadColumns(
        f"the column {column} says that the row holds several documents\nGive each a row of its "
        f"own; dstrain packs them. To train the row as one, pass --ignore_columns {column}."
    )


def no_shape(written: Fields, flags: str) -> BadRow:
    refuse_plain_text(written.get("text"))
    found = ", ".join(map(str, written)) or "none"
    return BadColumns(f"no known shape fits the columns {found}\nName them with {flags}.")


def refuse_chat_columns(fields: Fields, row: str) -> None:
    """Refuse a row of plain strings that has a column which only a chat template could write."""
    if fields.get("system"):
        raise BadRow(f"system has no place in {row}\nPass --wrap_in_chat_template.")
    for column in sorted(fields.keys() & {"history", "tools"}):
        if isinstance(from_json(fields[column]), list) and not is_empty(fields[column]):
            raise BadRow(
                f"{column} has no place in {row}\n"
                f"Pass --wrap_in_chat_template, or --ignore_columns {column}."
            )


def check_marked_turns(conversation: Conversation, trains_all: bool = False) -> None:
    """Refuse a turn that is marked to be trained and will not be, or the reverse."""
    for number, message in enumerate(conversation.messages, start=1):
        weight = message.get("weight")
        if weight == 1 and not trains_all:
            raise BadRow(
                f"message {number} is the {message['role']}'s, but a train, loss or weight mark "
                "asks to train it\nRemove the mark, or train every turn with --train_on all."
            )
        if weight == 0 and trains_all:
            raise BadRow(
                f"a train, loss or weight mark keeps message {number} from being trained, but "
                "--train_on all trains every turn\nRemove the mark, or leave that option out."
            )


def conversation_of(fields: Fields, context: list[Message], rest: list[Message]) -> Conversation:
    """Add the row's system prompt and tools. The assistant's turns in `rest` are trained."""
    if fields.get("system") and [m["role"] for m in (context + rest)[:1]] != ["system"]:
        context = as_turns(fields["system"], "system", "system") + context
    trained = [
        index
        for index, message in enumerate(rest, start=len(context))
        if message["role"] == "assistant" and message.get("weight") != 0
    ]
    variables = from_json(fields.get("chat_template_kwargs"))
    variables = dict(variables) if isinstance(variables, dict) else {}
    for holder in (variables, fields):
        if ("tools" in holder or "functions" in holder) and (tools := tool_schemas(holder)):
            variables["tools"] = tools
    if images := images_of(fields):
        messages, placed = images.placed(context + rest)
        return Conversation(messages, tuple(trained), variables, placed)
    return Conversation(context + rest, tuple(trained), variables)


def alpaca_prompt(fields: Fields) -> list[Message]:
    parts = [as_text(fields.get(key, ""), key) for key in ("instruction", "input", "context")]
    return _history(fields) + as_turns("\n\n".join(filter(None, parts)), "user", "instruction")


def prompt_turns(fields: Fields, column: str, prompt: Any) -> list[Message]:
    """Read a prompt. If it is one string, the row's history comes before it."""
    has_history = isinstance(prompt, str) and isinstance(from_json(fields.get("history")), list)
    return (_history(fields) if has_history else []) + as_turns(prompt, "user", column)


def _history(fields: Fields) -> list[Message]:
    history = structured(fields.get("history") or [])
    if isinstance(history, list) and history and isinstance(history[0], dict):
        return as_messages(history, "history")
    turns = []
    for exchange in as_list(history, "history"):
        if not isinstance(exchange, list) or len(exchange) != 2:
            raise BadRow("history should list pairs of an instruction and a reply\nFix the row.")
        turns += as_turns(exchange[0], "user", "history")
        turns += as_turns(exchange[1], "assistant", "history")
    return turns


def as_turns(value: Any, role: str, field: str) -> list[Message]:
    if isinstance(value, list | dict):
        return as_messages(value, field)
    return [{"role": role, "content": as_text(value, field)}]


def as_integers(fields: Fields, column: str, length: int | None = None) -> Any:
    values = as_list(fields.get(column), column)
    if not all(isinstance(value, int) and abs(value) < 2**31 for value in values):
        raise BadRow(f"{column} holds something that is not a token id\nFix the row.")
    if length not in (None, len(values)):
        raise BadRow(f"{column} has {len(values)} items, but input_ids has {length}\nFix the row.")
    return np.array(values, np.int32)
