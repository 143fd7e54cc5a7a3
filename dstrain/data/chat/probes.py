"""Define the parts of the short probe conversations that show how a template behaves.

Each text is a word that no template writes itself, so it can be found in the output.
"""

from dstrain.data.chat.conversation import Message

QUESTION, FOLLOW_UP, ANSWER, THOUGHT = "ProbeAsk", "ProbeAgain", "ProbeSay", "ProbeWhy"
TOOL, RESULT, CALL_ID = "ProbeTool", "ProbeResult", "ProbeId"
ARGUMENTS = ("ProbeFirst", "ProbeSecond")

ASKING: Message = {"role": "user", "content": QUESTION}
ASKING_AGAIN: Message = {"role": "user", "content": FOLLOW_UP}
ANSWERING: Message = {"role": "assistant", "content": ANSWER}
THINKING: Message = dict.fromkeys(("reasoning_content", "reasoning", "thinking"), THOUGHT)
# Mistral's templates insist on ids of nine letters and digits.
RETURNING: Message = {"role": "tool", "content": RESULT, "tool_call_id": f"{CALL_ID}00"}
SCHEMA = {
    "name": TOOL,
    "description": "A tool.",
    "parameters": {
        "type": "object",
        "properties": {"key": {"type": "string", "description": "A key."}},
        "required": ["key"],
    },
}


def calling(count: int = 1) -> Message:
    """Return an assistant's turn that makes this many tool calls."""
    functions = [{"name": TOOL, "arguments": {"key": value}} for value in ARGUMENTS[:count]]
    calls = [
        {"id": f"{CALL_ID}{number:02}", "type": "function", "function": function}
        for number, function in enumerate(functions)
    ]
    return {"role": "assistant", "content": "", "tool_calls": calls}
