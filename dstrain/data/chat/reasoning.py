"""Find a reply's reasoning in a row, and detect how a prompt opens or closes its block."""

import re
from dataclasses import replace
from typing import NamedTuple

from dstrain.data.chat import probes
from dstrain.data.chat.conversation import Conversation, Message
from dstrain.data.chat.renderer import Renderer


class _Block(NamedTuple):
    opener: str
    closer: str
    separator: str  # It precedes the answer if the markers have lines of their own.


_THINK = _Block("<think>", "</think>", "\n\n")
_CHANNEL = _Block("<|channel>thought", "<channel|>", "")
_SWITCHES = ("enable_thinking", "thinking")
_LONGEST_PREFILL = 64


def reasoning_and_answer(message: Message) -> tuple[str, str]:
    """Return the reasoning, from its own field or a leading <think> block, and the answer."""
    inline, _, answer = (message["content"] or "").rpartition(_THINK.closer)
    reasoning = message.get("reasoning_content") or inline.strip().removeprefix(_THINK.opener)
    return reasoning.strip(), answer.strip()


class ReasoningFormat:
    """A *prefill* is the start of a reply that the generation prompt writes, such as <think>."""

    def __init__(self, render: Renderer) -> None:
        source = str(render.tokenizer.chat_template)
        known = [block for block in (_THINK, _CHANNEL) if any(map(source.__contains__, block[:2]))]
        self.has_block, self._block = bool(known), known[0] if known else _THINK
        opener, closer = map(re.escape, self._block[:2])
        self._prefill = re.compile(rf"(?:{opener}\s*)?(?:{closer}\s*)?\Z")

        def prompt(**variables: bool) -> str:
            return render.probe([probes.ASKING], as_prompt=True, **variables)

        modes = {name: (prompt(**{name: True}), prompt(**{name: False})) for name in _SWITCHES}
        self._switch = next((name for name, (on, off) in modes.items() if on != off), None)
        self._prefills = set(map(self.prefill_of, modes[self._switch or _SWITCHES[0]]))
        inline = probes.ANSWERING | {"content": f"<think>{probes.THOUGHT}</think>{probes.ANSWER}"}
        after_question = render.probe([probes.ASKING, inline]).partition(probes.QUESTION)[2]
        self._doubles_inline = after_question.count(_THINK.closer) > 1

    def adapt(self, conversation: Conversation) -> Conversation:
        """Move inline reasoning to its own field, if the template would add a second block."""
        if not self._doubles_inline:
            return conversation
        return replace(conversation, messages=list(map(_with_field, conversation.messages)))

    def switched_on(self, conversation: Conversation) -> Conversation:
        """Turn thinking on for a conversation with reasoning, unless its row turns it off."""
        turns = (conversation.messages[index] for index in conversation.trained)
        if not self._switch or not any(reasoning_and_answer(turn)[0] for turn in turns):
            return conversation
        return replace(conversation, variables={self._switch: True} | conversation.variables)

    def prefill_of(self, prompt: str) -> str:
        match = self._prefill.search(prompt[-_LONGEST_PREFILL:])
        return match[0] if match else ""

    def written_prefill(self, text: str, start: int, served: str) -> str:
        """Return the start of a turn that some prompt would give, and so is never generated."""
        if text.startswith(served, start):
            return served
        written = (prefill for prefill in self._prefills if text.startswith(prefill, start))
        return max(written, key=len, default="")

    def after_prefill(self, prefill: str, reply: str, reasoning: str, fits: bool) -> str:
        """Return the reply as the model would generate it after this prefill.

        `fits` says whether the template wrote that prefill before the reply. Templates such as
        DeepSeek R1's open the block in every prompt, yet write no reasoning into any turn.
        """
        opener, closer, separator = self._block
        if not self.has_block or (fits and reasoning in reply):
            return reply
        is_open, answer = opener in prefill, reply.split(closer, 1)[-1].lstrip()
        if closer in prefill:
            return answer
        if closer in reply and reasoning in reply:
            return reply.split(opener, 1)[-1].lstrip() if is_open else reply
        if is_open and not prefill.endswith("\n"):
            return reasoning + closer + answer
        start = "" if is_open else f"{opener}\n"
        return f"{start}{reasoning}\n{closer}{separator}{answer}"


def _with_field(message: Message) -> Message:
    if message["role"] != "assistant" or _THINK.closer not in (message["content"] or ""):
        return message
    reasoning, answer = reasoning_and_answer(message)
    return message | dict.fromkeys(probes.THINKING, reasoning) | {"content": answer}
