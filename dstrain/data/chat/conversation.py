"""Define a conversation in the form that transformers' chat templates read."""

import bisect
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Conversation:
    messages: list[Message]
    trained: tuple[int, ...] = ()  # indices of messages; the others are only context
    variables: dict[str, Any] = field(default_factory=dict)  # for the template, such as tools


def shared_length(one: Sequence[Any], other: Sequence[Any]) -> int:
    """Return the length of the common prefix. It bisects, since comparing slices is fast."""
    lengths = range(1, min(len(one), len(other)) + 1)
    return bisect.bisect(lengths, False, key=lambda length: one[:length] != other[:length])


def shared_suffix_len(one: str, other: str) -> int:
    return shared_length(one[::-1], other[::-1])
