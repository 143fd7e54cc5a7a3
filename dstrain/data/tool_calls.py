"""Convert older spellings of tool calls and tool schemas to the form of today's APIs."""

import re
from typing import Any

from dstrain.data.rows import BadRow, Fields, as_list, from_json, is_empty

_THOUGHT = re.compile(r"\s*<think>(.*?)</think>", re.DOTALL)
_TAGGED_CALL = re.compile(r"<tool_call>(.*?)</tool_call>", re.DOTALL)


def as_tool_calls(written: Any, field: str) -> list[Fields]:
    """Read one call or a list of them, either of which may be JSON text."""
    return [_tool_call(from_json(call), field) for call in _one_or_several(written, field)]


def read_call_turn(content: Any, field: str) -> Fields:
    """Read the content of a message whose role says that it is a call.

    LLaMA-Factory lets reasoning come first, and the calls stand in <tool_call> tags.
    """
    turn: Fields = {}
    if isinstance(content, str) and content.lstrip().startswith("<"):
        if thought := _THOUGHT.match(content):
            turn["reasoning_content"], content = thought[1].strip(), content[thought.end() :]
        if not _TAGGED_CALL.sub("", content).strip():
            content = _TAGGED_CALL.findall(content)
    if isinstance(from_json(content), str):
        raise BadRow(
            f'{field} is a tool call, but not JSON\nWrite it as {{"name": ..., "arguments": ...}}.'
        )
    return turn | {"tool_calls": content}


def tool_schemas(fields: Fields) -> list[Any] | None:
    """Return a row's `tools`, or the `functions` that OpenAI's older files have instead."""
    if not is_empty(fields.get("tools")):
        return [_schema(from_json(tool)) for tool in _one_or_several(fields["tools"], "tools")]
    functions = from_json(fields.get("functions"))
    functions = list(map(from_json, functions)) if isinstance(functions, list) else [functions]
    # In a data set of code, a column of this name may only describe the row.
    are_schemas = all(
        isinstance(one, dict) and one.keys() & {"parameters", "description", "function"}
        for one in functions
    )
    return list(map(_schema, functions)) if functions and are_schemas else None


def _one_or_several(written: Any, field: str) -> list[Any]:
    parsed = from_json(written)
    return [parsed] if isinstance(parsed, dict) else as_list(parsed, field)


def _schema(tool: Any) -> Any:
    """Parse parameters that are JSON text, as they are stored to keep Arrow from merging them."""
    if not isinstance(tool, dict):
        return tool
    return tool | {
        key: _schema(from_json(tool[key])) if key == "function" else from_json(tool[key])
        for key in tool.keys() & {"function", "parameters"}
    }


def _tool_call(call: Any, field: str) -> Fields:
    function = from_json(call.get("function", call)) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise BadRow(f"{field} holds a call without a name\nFix the row.")
    function = dict(function)
    spelling = next((key for key in ("arguments", "parameters", "args") if key in function), None)
    # APIs give the arguments as JSON text, which a template would quote a second time.
    function["arguments"] = from_json(function[spelling] or {}) if spelling else {}
    if spelling in ("parameters", "args"):
        del function[spelling]
    outer = call if "function" in call else {key: call[key] for key in call.keys() & {"id"}}
    return outer | {"type": "function", "function": function}
