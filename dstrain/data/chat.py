"""Finding the assistant's turns in a conversation, for any chat template.

The conversation is rendered once, whole, as it will be served. Templates may move or rewrite
earlier turns, so a turn cannot be found by rendering prefixes. Instead its content is swapped for
a sentinel, and the part of the text that changes is the part that it owns.
"""

import bisect
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from dstrain.data.rows import BadRow
from dstrain.errors import first_line

Message = dict[str, Any]
Span = tuple[int, int]  # of characters
_SENTINEL = "\ue000"  # from the private use area, so no template writes it
# For templates that write the date: with the real one, a rerun would train on other tokens.
_TODAY = datetime(2025, 1, 1)


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    trained: tuple[int, ...] = ()  # which messages; the others are only context
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as tools


class ChatTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self.plain_closer: str | None = None  # a turn's end that is no token of its own
        self._closers = self._find_closers()

    def render(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The text, and where in it each trained turn and the token that ends it lie."""
        text = self._render(conversation, conversation.messages)
        last, spans = len(conversation.messages) - 1, []
        for index in conversation.trained:
            start, end = self._own_text(conversation, index, text)
            closer = self._closers.search(text, end, self._next_turn(conversation, index, text))
            if closer:
                end = closer.end()
            elif index == last and self._tokenizer.eos_token:
                # The template ends a turn only by opening the next; the model must learn to stop.
                text += self._tokenizer.eos_token
                end = len(text)
            _check_tool_calls(conversation.messages[index], index, text[start:end])
            spans.append((start, end))
        if last in conversation.trained and self._lacks_context(conversation, text):
            return self._with_served_prompt(conversation, text, spans)
        return text, spans

    def prompt(self, conversation: Conversation) -> str:
        """The text that asks for a reply, without the one that the row may end in."""
        messages = conversation.messages
        has_reply = bool(messages) and messages[-1]["role"] == "assistant"
        return self._render(conversation, messages[: len(messages) - has_reply], as_prompt=True)

    def leaves_out(self, conversation: Conversation, text: str) -> bool:
        """Whether the text lacks a message of context, or the reasoning of the last turn."""
        last = conversation.messages[-1]
        inline = last["content"].rpartition("</think>")[0].replace("<think>", "")
        reasoning = last.get("reasoning_content") or inline
        return reasoning.strip() not in text or self._lacks_context(conversation, text)

    def stop_ids(self) -> list[int]:
        """The tokens that end an assistant's turn."""
        added = self._tokenizer.added_tokens_decoder
        return [id_ for id_, token in added.items() if self._closers.fullmatch(token.content)]

    def _lacks_context(self, conversation: Conversation, text: str) -> bool:
        return any(
            message["role"] != "assistant"
            and message["content"].strip() not in text
            and not self._is_written(conversation, index)  # it may only be escaped
            for index, message in enumerate(conversation.messages)
        )

    def _is_written(self, conversation: Conversation, index: int) -> bool:
        whole = self._render(conversation, conversation.messages)
        return self._content(conversation, index, whole) is not None

    def _with_served_prompt(
        self, conversation: Conversation, text: str, spans: list[Span]
    ) -> tuple[str, list[Span]]:
        """Mistral writes the system prompt only if a user's turn is the last, as when served."""
        prompt = self._render(conversation, conversation.messages[:-1], as_prompt=True)
        *earlier, (start, end) = spans
        keeps_earlier_turns = not earlier or prompt.startswith(text[: earlier[-1][1]])
        if self._lacks_context(conversation, prompt) or not keeps_earlier_turns:
            return text, spans
        return prompt + text[start:], [*earlier, (len(prompt), len(prompt) + end - start)]

    def _own_text(self, conversation: Conversation, index: int, text: str) -> Span:
        """From where generation starts to the end of the content."""
        content = self._content(conversation, index, text)
        if content is None and not conversation.messages[index].get("tool_calls"):
            raise BadRow(
                f"the chat template leaves out message {index + 1}, so it cannot be trained\n"
                "End the conversation at that turn, or set --chat_template_path."
            )
        start = self._prompt_end(conversation, index, text)
        if content:
            return content[0] if start is None else min(start, content[0]), content[1]
        if start is None:
            raise BadRow(
                f"cannot tell where the chat template puts the tool call of message {index + 1}\n"
                "End the conversation at that turn, or set --chat_template_path."
            )
        return start, start

    def _content(self, conversation: Conversation, index: int, text: str) -> Span | None:
        """Where a message's content lies; None if the template does not show it."""
        marked = self._render(conversation, _marked(conversation.messages, index))
        if marked == text:
            return None
        start = shared_length(text, marked)
        return start, len(text) - shared_length(text[start:][::-1], marked[start:][::-1])

    def _prompt_end(self, conversation: Conversation, index: int, text: str) -> int | None:
        if index == 0:
            return None
        earlier = conversation.messages[:index]
        prompt = self._render(conversation, earlier, as_prompt=True)
        if text.startswith(prompt):
            return len(prompt)
        # Earlier turns read differently in the whole, so match only what follows the previous one.
        previous = self._content(conversation, index - 1, text)
        marked = self._render(conversation, _marked(earlier, index - 1), as_prompt=True)
        if previous is None or _SENTINEL not in marked:
            return None
        header = marked.rpartition(_SENTINEL)[2]
        return previous[1] + shared_length(header, text[previous[1] :])

    def _next_turn(self, conversation: Conversation, index: int, text: str) -> int:
        """Where the next message's content starts. No part of a turn lies beyond."""
        for later in range(index + 1, len(conversation.messages)):
            if content := self._content(conversation, later, text):
                return content[0]
        return len(text)

    def _find_closers(self) -> re.Pattern[str]:
        """What this template, or its tokenizer, ends an assistant's turn with."""
        special = [token.content for token in self._tokenizer.added_tokens_decoder.values()]
        closers = [self._tokenizer.eos_token, *({"<|eom_id|>", "<|call|>"} & set(special))]
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": _SENTINEL}]
        for messages in (exchange, [*exchange, exchange[0]]):
            try:
                after = (
                    self._render(Conversation(messages), messages).partition(_SENTINEL)[2].strip()
                )
            except BadRow:
                continue
            leading = [token for token in special if token.strip() and after.startswith(token)]
            if not leading and messages is exchange:
                leading, self.plain_closer = [after], after or None
            closers += leading
            if not after:
                break  # whatever follows in a longer conversation opens the next turn
        by_length = sorted(filter(None, closers), key=len, reverse=True)
        return re.compile("|".join(map(re.escape, by_length)) or "(?!)")

    def _render(
        self, conversation: Conversation, messages: Sequence[Message], as_prompt: bool = False
    ) -> str:
        variables = {"strftime_now": _TODAY.strftime} | conversation.variables
        variables |= {"tokenize": False, "add_generation_prompt": as_prompt}
        try:
            return str(self._tokenizer.apply_chat_template(messages, **variables))
        except Exception as error:  # a template is a program, and may raise anything
            raise BadRow(
                f"the chat template refuses these messages: {first_line(error)}\n"
                "Mend the row, or set --chat_template_path."
            ) from None


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """The length of the common prefix, by bisection, since comparing slices is fast."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: one[:length] != other[:length])


def _marked(messages: Sequence[Message], index: int) -> list[Message]:
    return [*messages[:index], messages[index] | {"content": _SENTINEL}, *messages[index + 1 :]]


def _check_tool_calls(message: Message, index: int, turn: str) -> None:
    for call in message.get("tool_calls", []):
        if call["function"]["name"] not in turn:
            raise BadRow(
                f"the chat template does not write the tool call of message {index + 1}\n"
                "Give --chat_template_path a template that knows tools."
            )
