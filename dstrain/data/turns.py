"""Convert messages from the forms that data sets use to the form that chat templates read.

A message comes out with a `role` and text as its `content`. It has a `weight` only where the row
overrides the default: 0 on an assistant's turn, or 1 on another's.
"""

import json
from collections.abc import Iterator
from typing import Any

from dstrain.core.errors import suggest
from dstrain.data.chat import Message
from dstrain.data.marks import TURN_MARKS, cannot_read, pop_mark
from dstrain.data.rows import BadRow, Fields, as_list, as_text, folded, from_json, is_empty, kind_of
from dstrain.data.tool_calls import as_tool_calls, read_call_turn

_CALL_ROLES = ("function_call", "function-call", "tool_call")
_RESULT_ROLES = (
    *("observation", "function", "function_response", "function-response"),
    *("tool_response", "ipython"),
)
_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", *_CALL_ROLES), "assistant"),
    **dict.fromkeys(_RESULT_ROLES, "tool"),
}
# Templates differ on the name, so the text is offered under each.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_PART_TYPES = {
    **dict.fromkeys(("text", "input_text", "output_text"), "content"),
    **dict.fromkeys(("reasoning", "thinking"), "reasoning_content"),
    "tool_call": "tool_calls",
}


def structured(value: Any) -> Any:
    """Parse a cell that holds messages as JSON text, and return any other value as it is."""
    parsed = from_json(value) if isinstance(value, str) and value[:1] in "[{" else value
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    return parsed if isinstance(first, dict) and folded(first).keys() & {"role", "from"} else value


def as_messages(value: Any, field: str) -> list[Message]:
    messages: list[Message] = []
    for place, speaker, written in _written_messages(value, field):
        message = _message(speaker, written, place)
        if speaker in _CALL_ROLES and messages and messages[-1]["role"] == "assistant":
            messages[-1] = _with_calls_of(message, messages[-1], place)
        else:
            messages.append(message)
    return messages


def _written_messages(value: Any, field: str) -> Iterator[tuple[str, str, Fields]]:
    """Yield each message's place in the row, its role as written, and its other keys."""
    for index, written in enumerate(_one_by_one(value, field)):
        place = f"{field}[{index}]"
        if not isinstance(written, dict):
            raise BadRow(
                f"{place} is {kind_of(written)}, not a message\n"
                'Write {"role": ..., "content": ...}.'
            )
        message = folded(written)
        speaker = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
        if speaker in _ROLES:
            yield place, speaker, message
        elif not speaker and message.keys() >= {"human", "assistant"}:  # ms-swift's exchanges
            question, reply = message.pop("human"), message.pop("assistant")
            yield place, "user", {"content": question}
            yield place, "assistant", message | {"content": reply}
        else:
            problem = f"has the role {speaker!r}" if speaker else "has no role"
            roles = ("system", "user", "assistant", "tool")
            raise BadRow(f"{place} {problem}; {suggest(speaker, roles)}\nFix the row.")


def _one_by_one(value: Any, field: str) -> list[Any]:
    if not isinstance(value, dict):
        return as_list(value, field)
    # A `Sequence` feature of `datasets` stores a list of messages as one list for each key.
    columns = list(value.values())
    if columns and all(isinstance(one, list) and len(one) == len(columns[0]) for one in columns):
        return [dict(zip(value, cells, strict=True)) for cells in zip(*columns, strict=True)]
    return [value]


def _message(speaker: str, message: Fields, field: str) -> Message:
    role = _ROLES[speaker]
    is_reply = role == "assistant"
    mark = None if TURN_MARKS.isdisjoint(message) else pop_mark(message, field)
    is_trained = is_reply if mark is None else mark
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if speaker in _CALL_ROLES and content and not calls:
        message |= read_call_turn(content, field)
        calls, content = message.pop("tool_calls"), None
    elif isinstance(content, list) and _are_parts(content, role):
        parts, marks = _read_parts(content, is_trained, f"{field}.content")
        if calls or not marks or any(map(message.get, REASONING_KEYS)):
            marks.add(is_trained)
        is_trained = _agreed(marks, f"the parts of {field}")
        content = "".join(parts["content"])
        if parts["tool_calls"]:
            calls = parts["tool_calls"] + as_tool_calls(calls or [], f"{field}.tool_calls")
        if parts["reasoning_content"]:
            message["reasoning_content"] = "".join(parts["reasoning_content"])
    if calls and not is_empty(calls) and (calls := as_tool_calls(calls, f"{field}.tool_calls")):
        message["tool_calls"] = calls
    elif content is None or speaker in _CALL_ROLES:
        raise BadRow(f"{field} has no content\nFix the row.")
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message |= dict.fromkeys(REASONING_KEYS, as_text(reasoning, f"{field}.reasoning"))
    if is_trained != is_reply:
        message["weight"] = int(is_trained)
    return message | {"role": role, "content": _text(content, role, f"{field}.content")}


def _are_parts(content: list[Any], role: str) -> bool:
    """Tell whether a list holds content parts. A tool's result may be any list of objects."""
    return all(isinstance(part, dict) and "type" in part for part in content) and (
        role != "tool"
        or all(part["type"] in (*_PART_TYPES, "image", "image_url", "audio") for part in content)
    )


def _read_parts(
    content: list[Fields], is_trained: bool, field: str
) -> tuple[dict[str, list[Any]], set[bool]]:
    """Sort a message's parts by the key that they belong under, and collect their marks."""
    parts: dict[str, list[Any]] = {key: [] for key in _PART_TYPES.values()}
    marks = set()
    for index, part in enumerate(map(folded, content)):
        kind = str(part.get("type"))
        if kind not in _PART_TYPES:
            raise BadRow(f"{field} holds a part of type {kind}, {cannot_read(kind)}\nRemove it.")
        mark = pop_mark(part, f"{field}[{index}]")
        marks.add(is_trained if mark is None else mark)
        value = next((part[key] for key in ("text", "value", kind) if key in part), None)
        if kind == "tool_call":
            parts["tool_calls"] += as_tool_calls(value, field)
        else:
            parts[_PART_TYPES[kind]].append(as_text(value, field))
    return parts, marks


def _with_calls_of(later: Message, earlier: Message, field: str) -> Message:
    """Merge a call into the turn before it, which ms-swift writes as separate messages."""
    marks = {turn.get("weight") != 0 for turn in (earlier, later)}
    _agreed(marks, f"{field} and the message before it, which are one turn,")
    joined = earlier | {
        "content": earlier["content"] + later["content"],
        "tool_calls": earlier.get("tool_calls", []) + later["tool_calls"],
    }
    if thoughts := [turn["reasoning"] for turn in (earlier, later) if turn.get("reasoning")]:
        joined |= dict.fromkeys(REASONING_KEYS, "\n".join(thoughts))
    return joined


def _agreed(marks: set[bool], parts: str) -> bool:
    if len(marks) > 1:
        raise BadRow(
            f"{parts} differ in their train, loss or weight marks, but a turn is trained whole or "
            "not at all\nGive them the same mark."
        )
    return marks.pop()


def _text(content: Any, role: str, field: str) -> str:
    if content is None:
        return ""
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, field)
