"""A reply's reasoning: where rows keep it, and how a prompt opens or closes its block."""

import re
from dataclasses import replace
from typing import NamedTuple

from dstrain.data.chat import probes
from dstrain.data.chat.conversation import Conversation, Message
from dstrain.data.chat.renderer import Renderer


class _Block(NamedTuple):
    opener: str
    closer: str
    gap: str  # before the answer, where the markers have lines of their own


_THINK, _CHANNEL = (
    _Block("<think>", "</think>", "\n\n"),
    _Block("<|channel>thought", "<channel|>", ""),
)
_SWITCHES = ("enable_thinking", "thinking")
_LONGEST_PREFILL = 64


def reasoning_and_answer(message: Message) -> tuple[str, str]:
    """The reasoning is in a field of its own, or in a <think> block that starts the content."""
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
        """Some templates would put an empty block of their own before one that content has."""
        if not self._doubles_inline:
            return conversation
        return replace(conversation, messages=list(map(_with_field, conversation.messages)))

    def switched_on(self, conversation: Conversation) -> Conversation:
        """A conversation with reasoning is served with thinking on, unless its row says not."""
        turns = (conversation.messages[index] for index in conversation.trained)
        if not self._switch or not any(reasoning_and_answer(turn)[0] for turn in turns):
            return conversation
        return replace(conversation, variables={self._switch: True} | conversation.variables)

    def prefill_of(self, prompt: str) -> str:
        match = self._prefill.search(prompt[-_LONGEST_PREFILL:])
        return match[0] if match else ""

    def written_prefill(self, text: str, start: int, served: str) -> str:
        """What a turn starts with that some prompt would give, and so is never generated."""
        if text.startswith(served, start):
            return served
        return max(
            (one for one in self._prefills if text.startswith(one, start)), key=len, default=""
        )

    def after_prefill(self, prefill: str, reply: str, reasoning: str, fits: bool) -> str:
        """The reply as the model would generate it after this prefill.

        `fits` says whether the template wrote that prefill before the reply. Templates such as
        DeepSeek R1's open the block in every prompt, yet write no reasoning into any turn.
        """
        opener, closer, gap = self._block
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
        return f"{start}{reasoning}\n{closer}{gap}{answer}"


def _with_field(message: Message) -> Message:
    if message["role"] != "assistant" or _THINK.closer not in (message["content"] or ""):
        return message
    reasoning, answer = reasoning_and_answer(message)
    return message | dict.fromkeys(probes.THINKING, reasoning) | {"content": answer}
