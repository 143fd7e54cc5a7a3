"""Define a conversation in the form that transformers' chat templates read."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]
IMAGE = "\ufdd0"  # It holds an image's place in a message. No text has it, as it is a noncharacter.


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    trained: tuple[int, ...] = ()  # indices of messages; the others are only context
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as tools
    images: tuple[Any, ...] | None = None  # one for each IMAGE; None if the row could have none
    is_one_column: bool = False  # The row does not set a prompt apart from the rest.


def in_parts(message: Message) -> Message:
    """Return a message with its content as a list, which is how templates are given images."""
    texts = [{"type": "text", "text": text} for text in (message["content"] or "").split(IMAGE)]
    parts = [part for text in texts for part in ({"type": "image"}, text)][1:]
    return message | {"content": [part for part in parts if part.get("text", True)] or parts}


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return the length of the common prefix. It bisects, since comparing slices is fast."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: one[:length] != other[:length])


def shared_suffix_len(one: str, other: str) -> int:
    return shared_length(one[::-1], other[::-1])
