"""Messages in the forms that data sets write them, brought to the form that templates read."""

import json
from typing import Any

from dstrain.data.chat import Message
from dstrain.data.rows import BadRow
from dstrain.errors import suggest

_ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bot", "model", "ai", "function_call"), "assistant"),
    **dict.fromkeys(("observation", "function", "function_response", "ipython"), "tool"),
}
# Templates differ on the name, so the text is offered under each.
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def folded(fields: dict[Any, Any]) -> dict[str, Any]:
    """Keys in lower case, and no nulls: Arrow fills in every key that any other row has."""
    present = {str(key): value for key, value in fields.items() if value is not None}
    by_folded_key = {key.strip().lower(): value for key, value in present.items()}
    return by_folded_key | {key: value for key, value in present.items() if key in by_folded_key}


def as_text(value: Any, field: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | int | float):
        raise BadRow(f"{field} is {_kind_of(value)}, not text\nMend the row.")
    text = str(value)
    if not text.isascii():
        try:
            text.encode()
        except UnicodeEncodeError:
            raise BadRow(f"{field} holds half of a surrogate pair\nMend the text.") from None
    return text


def as_list(value: Any, field: str) -> list[Any]:
    """A list, which a CSV cell or a careful export may hold as JSON text."""
    value = _from_json(value)
    if not isinstance(value, list):
        raise BadRow(f"{field} is {_kind_of(value)}, not a list\nMend the row.")
    return value


def structured(value: Any) -> Any:
    """Messages that a cell holds as JSON text; any other value as it is."""
    parsed = _from_json(value) if isinstance(value, str) and value[:1] in "[{" else value
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    return parsed if isinstance(first, dict) and folded(first).keys() & {"role", "from"} else value


def as_messages(value: Any, field: str) -> list[Message]:
    messages = [value] if isinstance(value, dict) else as_list(value, field)
    return [_message(message, f"{field}[{index}]") for index, message in enumerate(messages)]


def _message(written: Any, field: str) -> Message:
    if not isinstance(written, dict):
        raise BadRow(
            f'{field} is {_kind_of(written)}, not a message\nWrite {{"role": ..., "content": ...}}.'
        )
    message = folded(written)
    speaker = str(message.pop("role", None) or message.pop("from", "")).strip().lower()
    if speaker not in _ROLES:
        problem = f"has the role {speaker!r}" if speaker else "has no role"
        roles = ("system", "user", "assistant", "tool")
        raise BadRow(f"{field} {problem}; {suggest(speaker, roles)}\nMend the row.")
    content = message.pop("content", message.pop("value", None))
    calls = message.pop("tool_calls", None)
    if speaker == "function_call":
        calls, content = content, None
    if calls:
        calls = _from_json(calls)
        calls = [calls] if isinstance(calls, dict) else as_list(calls, f"{field}.tool_calls")
        message["tool_calls"] = [_tool_call(call, f"{field}.tool_calls") for call in calls]
    elif content is None:
        raise BadRow(f"{field} has no content\nMend the row.")
    if reasoning := next(filter(None, map(message.get, REASONING_KEYS)), None):
        message |= dict.fromkeys(REASONING_KEYS, as_text(reasoning, f"{field}.reasoning"))
    role = _ROLES[speaker]
    return message | {"role": role, "content": _content(content, role, f"{field}.content")}


def _content(content: Any, role: str, field: str) -> str:
    if content is None:
        return ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and "type" in part for part in content
    ):
        if other := [part["type"] for part in content if part["type"] != "text"]:
            raise BadRow(f"{field} holds a part of type {other[0]}\nOnly text can be trained.")
        return "".join(as_text(part.get("text"), field) for part in content)
    if role == "tool" and isinstance(content, dict | list):
        return json.dumps(content, ensure_ascii=False, default=str)
    return as_text(content, field)


def _tool_call(call: Any, field: str) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{field} holds a call without a name\nMend the row.")
    # APIs give the arguments as JSON text, which a template would quote a second time.
    function = function | {"arguments": _from_json(function.get("arguments", {}))}
    return (call if "function" in call else {}) | {"type": "function", "function": function}


def _from_json(value: Any) -> Any:
    try:
        return json.loads(value) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        return value


def _kind_of(value: Any) -> str:
    kinds = {
        dict: "an object",
        list: "a list",
        str: "text",
        bool: "true or false",
        type(None): "null",
    }
    return kinds.get(type(value), "a number" if isinstance(value, int | float) else "binary")
