"""Run a chat template, with a fixed date and with content in the form that it takes."""

import functools
import string
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any

from dstrain.core import limits
from dstrain.core.errors import UserError, first_line
from dstrain.data.chat import probes
from dstrain.data.chat.conversation import (
    IMAGE,
    Conversation,
    Message,
    in_parts,
    shared_length,
    shared_suffix_len,
)
from dstrain.data.chat.time_limit import TimeLimit, TookTooLong
from dstrain.data.rows import BadRow

SENTINEL = "\ue000"  # It is from the private use area, so no template writes it.
# Some templates write the date. With the real one, a rerun would train on other tokens.
_TODAY = datetime(2025, 1, 1)
_watchdog = TimeLimit()


class Renderer:
    def __init__(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer
        # The templates of multimodal models may skip content that is not a list of parts.
        self._takes_parts = False
        exchange = [probes.ASKING, probes.ANSWERING]
        if probes.ANSWER not in self.probe(exchange):
            self._takes_parts = probes.ANSWER in self.probe(list(map(in_parts, exchange)))

    def __call__(
        self, messages: Sequence[Message], variables: Mapping[str, Any], as_prompt: bool = False
    ) -> str:
        messages = [
            in_parts(one) if self._takes_parts or IMAGE in (one["content"] or "") else one
            for one in messages
        ]
        try:
            source = self.tokenizer.get_chat_template(None, variables.get("tools"))
            fixed = {"chat_template": _with_fixed_date(source), "add_generation_prompt": as_prompt}
            arguments = {**variables, **fixed, "tokenize": False}
            render = functools.partial(self.tokenizer.apply_chat_template, messages, **arguments)
            return str(_watchdog.run(render, limits.TEMPLATE_SECONDS))
        except TookTooLong:
            raise UserError(
                f"the chat template has run for {limits.TEMPLATE_SECONDS} s on one conversation, "
                "and may never end\nCheck its loops, or set --chat_template_path."
            ) from None
        except Exception as error:  # A template is a program, and may raise anything.
            raise BadRow(
                f"the chat template refuses these messages: {first_line(error)}\n"
                "Fix the row, or set --chat_template_path."
            ) from None

    def probe(self, messages: Sequence[Message], as_prompt: bool = False, **variables: Any) -> str:
        """Return the text of a conversation, or "" if the template refuses it."""
        try:
            return self(messages, variables, as_prompt)
        except BadRow:
            return ""

    def locate(self, conversation: Conversation, index: int, text: str) -> tuple[int, int] | None:
        """Return the span of a message's content in the conversation's text, if it is written.

        The content is swapped for a sentinel, and the part of the text that changes is its own.
        This finds content that the template trims or escapes, or that other messages repeat.
        """
        marked = self(with_sentinel(conversation.messages, index), conversation.variables)
        if marked == text:
            return None
        start = shared_length(text, marked)
        return start, len(text) - shared_suffix_len(text[start:], marked[start:])


def with_sentinel(messages: Sequence[Message], index: int) -> list[Message]:
    return [*messages[:index], messages[index] | {"content": SENTINEL}, *messages[index + 1 :]]


@functools.cache
def _with_fixed_date(source: str) -> str:
    """Shadow `strftime_now` with a macro, since transformers lets no function into a template."""
    if "strftime_now" not in source:
        return source
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
    values = {code: _TODAY.strftime(code) for code in codes}
    filters = "".join(f" | replace({code!r}, {value!r})" for code, value in values.items())
    # Jinja drops the line break after a block tag.
    return "{% macro strftime_now(format) %}{{ format" + filters + " }}{% endmacro %}\n" + source
