"""Find the assistant's turns in a conversation, for any chat template.

A turn's *reply* is what the model would generate: the text between the prompt that asks for the
turn and the token that ends it, as the template writes the turn when it is the last. Templates
rewrite turns that have become history, so the reply must then be found again in the whole text.
"""

import itertools
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from dstrain.data.chat.conversation import Conversation, Message, shared_length, shared_suffix_len
from dstrain.data.chat.endings import Endings
from dstrain.data.chat.reasoning import ReasoningFormat, reasoning_and_answer
from dstrain.data.chat.renderer import SENTINEL, Renderer, with_sentinel
from dstrain.data.chat.tool_formats import ToolFormat
from dstrain.data.rows import BadRow


@dataclass
class Masked:
    """This holds a text, and the spans of its characters that are trained."""

    text: str
    spans: list[tuple[int, int]] = field(default_factory=list)
    # At these offsets the model would generate this stop token, but the history has something else.
    stops: dict[int, int] = field(default_factory=dict)


class _Turn(NamedTuple):
    prompt: str | None  # None if the template cannot ask for it, as for a first message
    text: str  # the conversation up to this turn
    start: int  # of the reply in that text
    reply: str
    stop: str  # what the reply ends in

    @property
    def body(self) -> str:
        return self.reply.removesuffix(self.stop)


class ChatTemplate:
    """This masks conversations. It adds what a template drops to `counts`; see data/counts.py."""

    def __init__(self, tokenizer: Any) -> None:
        self._render = Renderer(tokenizer)
        self._tools = ToolFormat(self._render)
        self._reasoning = ReasoningFormat(self._render)
        self._endings = Endings(self._render, self._tools)

    def stop_ids(self) -> list[int]:
        """Return the ids of the tokens that end a reply. The first ends one without tool calls."""
        return [self._endings.ids[token] for token in self._endings.stops]

    def with_trailers(self, masked: Masked) -> Masked:
        """Extend each span over what the template writes after a stop token, such as a newline."""
        trailer = self._endings.of_text.trailer
        spans = [
            (a, b + len(trailer) * masked.text.startswith(trailer, b)) for a, b in masked.spans
        ]
        return replace(masked, spans=spans)

    def prompt(self, conversation: Conversation, each_turn: bool = False) -> str:
        """Return the text that asks for a reply, leaving out a reply that the row ends in."""
        conversation = self._adapted(conversation, each_turn)
        messages = conversation.messages
        has_reply = bool(messages) and messages[-1]["role"] == "assistant"
        return self._render(messages[: len(messages) - has_reply], conversation.variables, True)

    def whole(self, conversation: Conversation, counts: Counter[str]) -> Masked:
        """Return the conversation as one text, with earlier turns as the template rewrites them."""
        conversation = self._adapted(conversation)
        masked = Masked(text := self._render(conversation.messages, conversation.variables))
        for index in conversation.trained:
            is_last = index == len(conversation.messages) - 1
            turn = self._turn(conversation, index, text if is_last else None)
            if is_last:
                self._add_last(masked, conversation, turn)
            else:
                self._add_earlier(masked, conversation, index, turn)
            start, end = masked.spans[-1]
            self._check_turn(conversation, index, text, masked.text[start:end])
            self._count_dropped(conversation.messages[index], turn, masked, counts)
        self._count_context(conversation, masked.text, counts)
        return masked

    def each_turn(self, conversation: Conversation, counts: Counter[str]) -> list[Masked]:
        """Return each trained turn after the exact prompt that asks for it.

        Turns share a text for as long as the template leaves the history as it was generated.
        """
        conversation = self._adapted(conversation, each_turn=True)
        texts: list[Masked] = []
        for index in conversation.trained:
            turn = self._turn(conversation, index)
            so_far = replace(conversation, messages=conversation.messages[: index + 1])
            self._check_turn(so_far, index, turn.text, turn.reply)
            reasoning, answer = reasoning_and_answer(conversation.messages[index])
            prompt, reply = turn.prompt or turn.text[: turn.start], self._generated(turn, reasoning)
            counts["reasoning_unwritten"] += reasoning not in reply
            counts["text_unwritten"] += "tool_calls" in so_far.messages[-1] and answer not in reply
            if not texts or not prompt.startswith(texts[-1].text):
                texts.append(Masked(""))
            texts[-1].text = prompt + reply
            texts[-1].spans.append((len(prompt), len(prompt + reply)))
        if texts:
            self._count_context(so_far, texts[-1].text, counts)
        return texts

    def _adapted(self, conversation: Conversation, each_turn: bool = False) -> Conversation:
        conversation = self._reasoning.adapt(self._tools.adapt(conversation))
        return self._reasoning.switched_on(conversation) if each_turn else conversation

    def _turn(self, conversation: Conversation, index: int, text: str | None = None) -> _Turn:
        messages, variables = conversation.messages[: index + 1], conversation.variables
        text = self._render(messages, variables) if text is None else text
        prompt = self._render.probe(messages[:-1], True, **variables) or None
        start = self._start(replace(conversation, messages=messages), index, prompt, text)
        closed, stop = self._endings.closed(text, "tool_calls" in messages[-1])
        return _Turn(prompt, text, start, closed[start:], stop)

    def _start(self, conversation: Conversation, index: int, prompt: str | None, text: str) -> int:
        """Return the offset in the text at which the model would start to generate a turn."""
        if prompt is not None:
            prefill = self._reasoning.prefill_of(prompt)
            header = prompt.removesuffix(prefill)
            end = len(header) if text.startswith(header) else None
            if end is None:
                end = self._header_end(conversation, index, prefill, text)
            if end is not None:
                return end + len(self._reasoning.written_prefill(text, end, prefill))
        if content := self._render.locate(conversation, index, text):
            return content[0]
        raise _left_out(conversation, index)

    def _header_end(
        self, conversation: Conversation, index: int, prefill: str, text: str
    ) -> int | None:
        """Find a turn's start from what follows the last message, if prompts rewrite history."""
        previous = self._render.locate(conversation, index - 1, text)
        marked = with_sentinel(conversation.messages[:index], index - 1)
        prompt = self._render(marked, conversation.variables, as_prompt=True)
        if previous is None or SENTINEL not in prompt:
            return None
        header = prompt.rpartition(SENTINEL)[2].removesuffix(prefill)
        end = previous[1] + shared_length(header, text[previous[1] :])
        if end - previous[1] < len(header):  # The reply may happen to start as the header ends.
            content = self._render.locate(conversation, index, text)
            return min(end, content[0]) if content else end
        return end

    def _add_last(self, masked: Masked, conversation: Conversation, turn: _Turn) -> None:
        head = turn.text[: turn.start]
        trailer = turn.text[turn.start + len(turn.reply) :]
        # Mistral writes the system prompt only if a user's turn is the last, as when served.
        if turn.prompt and self._lacks_context(conversation, turn.text):
            earlier = masked.text[: masked.spans[-1][1]] if masked.spans else ""
            keeps_history = turn.prompt.startswith(earlier)
            if keeps_history and not self._lacks_context(conversation, turn.prompt):
                head = turn.prompt
        masked.text = head + turn.reply + trailer
        masked.spans.append((len(head), len(head + turn.reply)))

    def _add_earlier(
        self, masked: Masked, conversation: Conversation, index: int, turn: _Turn
    ) -> None:
        text = masked.text
        start = self._start(conversation, index, turn.prompt, text)
        if text.startswith(turn.reply, start):
            masked.spans.append((start, start + len(turn.reply)))
            return
        end = self._body_end(conversation, index, turn, text, start)
        written = self._endings.terminators(turn.stop).match(text, end)
        if written and written[0] in (turn.stop, *self._endings.stops):
            end = written.end()
        elif turn.stop in self._endings.ids:
            masked.stops[end] = self._endings.ids[turn.stop]
        masked.spans.append((start, end))

    def _body_end(
        self, conversation: Conversation, index: int, turn: _Turn, text: str, start: int
    ) -> int:
        """Return the offset at which an earlier turn ends, before its stop token."""
        if text.startswith(turn.body, start):
            return start + len(turn.body)
        if self._endings.of_text.missing != self._render.tokenizer.eos_token:
            # A reply can quote a terminator or use one inside. Its own follows the reply's end.
            pattern = self._endings.terminators(turn.stop)
            count = len(pattern.findall(turn.reply))
            matches = itertools.islice(pattern.finditer(text, start), count)
            if ends := [match.start() for match in matches]:
                return max(ends, key=lambda end: shared_suffix_len(text[start:end], turn.body))
        if content := self._render.locate(conversation, index, text):
            # Tool calls and white space may follow the content, as they do in the reply.
            answer = text[max(start, content[0]) : content[1]]
            rest = turn.body.rpartition(answer)[2] if answer else turn.body
            return content[1] + shared_length(rest, text[content[1] :])
        raise _left_out(conversation, index)

    def _generated(self, turn: _Turn, reasoning: str) -> str:
        prefill = self._reasoning.prefill_of(turn.prompt or "")
        fits = turn.text.endswith(prefill, 0, turn.start)
        return self._reasoning.after_prefill(prefill, turn.reply, reasoning, fits)

    def _check_turn(self, conversation: Conversation, index: int, text: str, reply: str) -> None:
        message = conversation.messages[index]
        if "tool_calls" in message:
            self._tools.check_written(message, index, reply)
        elif reasoning_and_answer(message)[1] not in reply and not self._render.locate(
            conversation, index, text
        ):
            raise _left_out(conversation, index)

    def _count_dropped(
        self, message: Message, turn: _Turn, masked: Masked, counts: Counter[str]
    ) -> None:
        start, end = masked.spans[-1]
        (reasoning, answer), trained = reasoning_and_answer(message), masked.text[start:end]
        if reasoning not in trained:
            is_served = reasoning in turn.reply or self._reasoning.has_block
            counts["reasoning_dropped" if is_served else "reasoning_unwritten"] += 1
        elif not masked.text.endswith(self._reasoning.prefill_of(turn.prompt or ""), 0, start):
            counts["prefill_dropped"] += 1
        if "tool_calls" in message and answer not in trained:
            counts["text_dropped" if answer in turn.reply else "text_unwritten"] += 1

    def _count_context(self, conversation: Conversation, text: str, counts: Counter[str]) -> None:
        counts["message_unwritten"] += self._lacks_context(conversation, text)
        counts["tools_unwritten"] += self._tools.leaves_out(conversation, text)
        counts["unstoppable"] += self._endings.is_plain_text

    def _lacks_context(self, conversation: Conversation, text: str) -> bool:
        absent = [
            index
            for index, message in enumerate(conversation.messages)
            if message["role"] != "assistant" and message["content"].strip() not in text
        ]
        if not absent:
            return False
        full = self._render(conversation.messages, conversation.variables)
        # Content that is only escaped or reformatted is still there.
        return not all(self._render.locate(conversation, index, full) for index in absent)


def _left_out(conversation: Conversation, index: int) -> BadRow:
    is_call = "tool_calls" in conversation.messages[index]
    what = f"the tool call of message {index + 1}" if is_call else f"message {index + 1}"
    return BadRow(
        f"the chat template leaves out {what}, so it cannot be trained\n"
        "End the conversation at that turn, or set --chat_template_path."
    )
