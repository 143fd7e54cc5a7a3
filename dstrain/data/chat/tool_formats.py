"""Pass tool schemas and tool calls to a chat template in the form that it takes."""

import itertools
import json
from collections import Counter
from dataclasses import replace
from typing import Any

from dstrain.data.chat import probes
from dstrain.data.chat.conversation import Conversation, Message
from dstrain.data.chat.renderer import Renderer
from dstrain.data.rows import BadRow

_FIRST, _SECOND = probes.ARGUMENTS


class ToolFormat:
    def __init__(self, render: Renderer) -> None:
        self._render = render
        # Servers pass {"type": "function", "function": schema}; a few templates read only schema.
        wrapped, bare = (
            probes.TOOL in render.probe([probes.ASKING], True, tools=[schema])
            for schema in (_wrapped(probes.SCHEMA), probes.SCHEMA)
        )
        self._wraps_schemas = wrapped or not bare
        self._needs_ids = True
        self._writes_calls = self._find_call_form()
        self._needs_ids = self._find_need_of_ids()
        parallel = self.probe([probes.ASKING, probes.calling(2)])
        self._writes_parallel_calls = not parallel or _SECOND in parallel

    def adapt(self, conversation: Conversation) -> Conversation:
        messages, variables = conversation.messages, conversation.variables
        if self._needs_ids:
            messages = _with_call_ids(messages)
        if tools := variables.get("tools"):
            variables = variables | {"tools": list(map(self._schema, tools))}
        return replace(conversation, messages=list(map(self._call, messages)), variables=variables)

    def probe(self, messages: list[Message]) -> str:
        """Return the text of a conversation with the probe's tool, or "" if it is refused."""
        adapted = self.adapt(Conversation(messages, variables={"tools": [probes.SCHEMA]}))
        return self._render.probe(adapted.messages, **adapted.variables)

    def check_written(self, message: Message, index: int, reply: str) -> None:
        names = Counter(call["function"]["name"] for call in message["tool_calls"])
        if names.total() > 1 and self._writes_calls and not self._writes_parallel_calls:
            raise BadRow(
                f"message {index + 1} makes {names.total()} tool calls, but the chat template "
                "writes only the first of a turn\nGive each call its own turn, with its result."
            )
        if not self._writes_calls or any(reply.count(name) < names[name] for name in names):
            raise BadRow(
                f"the chat template does not write the tool call of message {index + 1}\n"
                "Give --chat_template_path a template that knows tools."
            )

    def leaves_out(self, conversation: Conversation, text: str) -> bool:
        """Tell whether the text lacks a tool's schema. Its name in a call does not count."""
        schemas = [_bare(tool) for tool in conversation.variables.get("tools") or ()]
        unnamed = Counter(str(schema.get("name", "")) for schema in schemas if "name" in schema)
        for message in conversation.messages:
            names = (call["function"]["name"] for call in message.get("tool_calls", ()))
            unnamed.update(name for name in names if name in unnamed and self._writes_calls)
        return any(text.count(name) < count for name, count in unnamed.items())

    def _find_call_form(self) -> bool:
        """Choose the first form in which a call is written intact, or else return False."""
        was_rendered = False
        for self._omits_content, self._takes_text in itertools.product((False, True), repeat=2):
            text = self.probe([probes.ASKING, probes.calling()])
            was_rendered |= bool(text)
            # A template that prints an object where it expects text gives Python's quotes.
            is_garbled = repr({"key": _FIRST}) in text or f'\\"{_FIRST}' in text
            if _FIRST in text and not is_garbled:
                return True
        self._omits_content = self._takes_text = False
        return not was_rendered  # If every probe was refused, only a real row can tell.

    def _find_need_of_ids(self) -> bool:
        """Tell whether to make up call ids, which is so if they are needed or never written."""
        if probes.CALL_ID not in self.probe([probes.ASKING, probes.calling(), probes.RETURNING]):
            return True
        self._needs_ids = False
        call = {"type": "function", "function": probes.calling()["tool_calls"][0]["function"]}
        result = {"role": "tool", "content": probes.RESULT}
        return not self.probe([probes.ASKING, probes.calling() | {"tool_calls": [call]}, result])

    def _schema(self, tool: Any) -> Any:
        schema = _bare(tool)
        if "name" not in schema:  # a built-in tool, such as {"type": "code_interpreter"}
            return tool
        if not self._wraps_schemas:
            return schema
        return tool if "function" in tool and "type" in tool else _wrapped(schema)

    def _call(self, message: Message) -> Message:
        if not message.get("tool_calls"):
            return message
        if self._omits_content and not message["content"]:
            message = message | {"content": None}
        if not self._takes_text:
            return message
        return message | {"tool_calls": list(map(_with_text_arguments, message["tool_calls"]))}


def _bare(tool: Any) -> dict[str, Any]:
    if not isinstance(tool, dict):
        return {}
    if isinstance(tool.get("function"), dict):
        return dict(tool["function"])
    return {key: value for key, value in tool.items() if (key, value) != ("type", "function")}


def _wrapped(schema: dict[str, Any]) -> dict[str, Any]:
    return {"type": "function", "function": schema}


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    if not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": arguments}}


def _with_call_ids(messages: list[Message]) -> list[Message]:
    """Number the calls without an id, and pair results without one with the calls in order."""
    ids, filled = itertools.count(), []
    unanswered: list[dict[str, Any]] = []
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = [{**one, "id": one.get("id") or f"call{next(ids):05}"} for one in calls]
            message = message | {"tool_calls": list(unanswered)}
        elif message["role"] == "tool" and unanswered:
            call = next((one for one in unanswered if _answers(message, one)), unanswered[0])
            unanswered.remove(call)
            message = {**message, "tool_call_id": message.get("tool_call_id") or call["id"]}
        filled.append(message)
    return filled


def _answers(result: Message, call: dict[str, Any]) -> bool:
    if "tool_call_id" in result:
        return bool(result["tool_call_id"] == call["id"])
    return bool(result.get("name") == call["function"]["name"])
