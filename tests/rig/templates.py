"""The published chat templates in TRL's wheel, and an oracle for what should be trained on them.

The oracle shares no code with dstrain's masks. It renders with plain transformers, gives every part
of a conversation a word of its own, and takes each family's stop tokens from a table.
"""

import contextlib
import functools
import importlib.util
import itertools
import json
import re
from collections import Counter
from datetime import datetime
from pathlib import Path
from unittest import mock

from transformers.utils import chat_template_utils

from dstrain import RunConfig, UserError
from dstrain.data.counts import remarks
from dstrain.data.encoders.language import LanguageEncoder
from dstrain.data.examples import unpacked
from dstrain.data.rows import Bookmark, Row
from tests.rig import tiny

FOLDER = Path(importlib.util.find_spec("trl").origin).with_name("chat_templates")
EOS = "</s>"
_BARS = "\N{FULLWIDTH VERTICAL LINE}"
_DEEPSEEK = f"<{_BARS}end▁of▁sentence{_BARS}>"
# By the start of a template's name: where a reply stops, and where one with a tool call does.
_STOPS = {
    "cohere": ("<|END_OF_TURN_TOKEN|>",),
    "deepseek": (_DEEPSEEK,),
    "gemma4_v2 gemma4_v6": ("<turn|>",),
    "gemma4 diffusion_gemma": ("<turn|>", "<|tool_response>"),
    "gemma": ("<end_of_turn>",),
    "glm": ("<|user|>", "<|observation|>"),
    "gptoss": ("<|return|>", "<|call|>"),
    "idefics smolvlm": ("<end_of_utterance>",),
    "inkling": ("<|content_model_end_sampling|>",),
    "laguna": ("</assistant>",),
    "llama3": ("<|eot_id|>",),
    "llava mistral olmo3 tinyllama": (EOS,),
    "muse": ("<|eot|>",),
    "phi3 phi4_mini": ("<|end|>",),
    "lfm minicpm nemotron phi4 qwen smollm": ("<|im_end|>",),
}
_MARKER = re.compile(
    rf"<[|{_BARS}][^<>\s]+>|<\w+\|>|</?(?:think|tool_call|tool_response|assistant|arg_\w+)>"
    r"|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"
)
_THINKING_MARKS = r"(<think>\s*)?(</think>\s*)?$|<\|channel>thought\s*(<channel\|>)?$"
_WORD = re.compile(r"\b(?:Rule|Ask|Say|Why|Arg|Result)\d\b")


def original_templates():
    return sorted(file.stem for file in FOLDER.glob("*.jinja") if "_training" not in file.stem)


@functools.cache
def tokenizer_for(name):
    """One token for each byte, and one for each marker that the template writes."""
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    markers = sorted({*_MARKER.findall(source), "<s>"} - {EOS})
    tokenizer = tiny.byte_tokenizer(markers, EOS, source)
    tokenizer.bos_token = "<s>"
    return tokenizer


def stops_of(name):
    return next(stops for starts, stops in _STOPS.items() if name.startswith(tuple(starts.split())))


def _user(number):
    return {"role": "user", "content": f"Ask{number}"}


def _reply(number, says=True, thinks=False, calls=()):
    message = {"role": "assistant", "content": f"Say{number}" if says else ""}
    if thinks:
        message["reasoning_content"] = message["reasoning"] = f"Why{number}"
    if calls:
        message["tool_calls"] = [
            {
                "id": f"call0000{call}",
                "type": "function",
                "function": {"name": "tide", "arguments": {"port": f"Arg{call}"}},
            }
            for call in calls
        ]
    return message


def _result(number):
    return {"role": "tool", "content": f"Result{number}", "tool_call_id": f"call0000{number}"}


def _inline(number):
    return {"role": "assistant", "content": f"<think>\nWhy{number}\n</think>\n\nSay{number}"}


_SYSTEM = {"role": "system", "content": "Rule1"}
_PORT = {"port": {"type": "string", "description": "A port."}}
_PARAMETERS = {"type": "object", "properties": _PORT, "required": ["port"]}
SCHEMA = {"name": "tide", "description": "High tide.", "parameters": _PARAMETERS}
TOOLS = [{"type": "function", "function": SCHEMA}]
CONVERSATIONS = {
    "plain": [_user(1), _reply(1)],
    "multi-turn": [_user(1), _reply(1), _user(2), _reply(2), _user(3), _reply(3)],
    "ends with the user": [_user(1), _reply(1), _user(2)],
    "system": [_SYSTEM, _user(1), _reply(1), _user(2), _reply(2)],
    "reasoning": [_user(1), _reply(1, thinks=True), _user(2), _reply(2, thinks=True)],
    "inline reasoning": [_user(1), _inline(1), _user(2), _inline(2)],
    "call": [_user(1), _reply(1, says=False, calls=[1])],
    "tools": [
        *(_user(1), _reply(1, says=False, calls=[1]), _result(1), _reply(2)),
        *(_user(2), _reply(3, says=False, calls=[2]), _result(2), _reply(4)),
    ],
    "reasoning and tools": [
        *(_SYSTEM, _user(1), _reply(1, says=False, thinks=True, calls=[1]), _result(1)),
        *(_reply(2, says=False, thinks=True, calls=[2]), _result(2), _reply(3, thinks=True)),
    ],
    "text beside a call": [_user(1), _reply(1, calls=[1]), _result(1), _reply(2)],
    "parallel calls": [
        *(_user(1), _reply(1, says=False, calls=[1, 2]), _result(1), _result(2), _reply(2))
    ],
}


def encode(tokenizer, row, **options):
    """What dstrain makes of a row: each example's text and trained runs, and the notices.

    A run is (the text before it, its labels as text).
    """
    encoder = LanguageEncoder(tokenizer, RunConfig(**options), 10**6, len(tokenizer))
    return _encoded(encoder, row)


@functools.lru_cache(2)
def _encoder(name, train_on):
    tokenizer = tokenizer_for(name)
    return LanguageEncoder(tokenizer, RunConfig(train_on=train_on), 10**6, len(tokenizer))


def _encoded(encoder, row):
    encoded, decode = (
        encoder.encode([Row("rows.jsonl, line 1", row, Bookmark())]),
        encoder.tokenizer.decode,
    )
    examples = []
    for example in unpacked(encoded.examples):
        ids, labels, runs, place = example.input_ids.tolist(), example.labels.tolist(), [], 0
        for is_trained, group in itertools.groupby(labels, lambda label: label != -100):
            run = list(group)
            runs += [(decode(ids[:place]), decode(run))] if is_trained else []
            place += len(run)
        examples.append((decode(ids), runs))
    return examples, " ".join(remarks(encoded.counts, None, encoder))


def _words(value):
    return _WORD.findall(json.dumps(value).replace("\\n", " "))


class _Served:
    """Plain transformers, given a conversation in the first form that the template writes whole."""

    def __init__(self, name, messages):
        self.tokenizer, self.messages = tokenizer_for(name), messages
        self.tools = TOOLS if any("tool_calls" in message for message in messages) else None
        written = [message.get("tool_calls") or message["content"] for message in messages]
        needed = [word for word in _words(written) if word.startswith(("Say", "Arg"))]
        self.can_render = False
        for self.in_parts, self.as_text in itertools.product((False, True), repeat=2):
            with contextlib.suppress(Exception):
                text = self.text(len(messages))
                if all(word in text for word in needed) and "{'port'" not in text:
                    self.can_render = True
                    return

    def text(self, count, **variables):
        messages = json.loads(json.dumps(self.messages[:count]))
        for message in messages:
            if self.in_parts:
                message["content"] = [{"type": "text", "text": message["content"]}]
            for call in message.get("tool_calls", ()) if self.as_text else ():
                call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
        with mock.patch.object(chat_template_utils, "datetime") as clock:
            clock.now.return_value = datetime(2025, 1, 1)
            return self.tokenizer.apply_chat_template(
                messages, tools=self.tools, tokenize=False, **variables
            )

    def prompts(self, index):
        """What asks for a turn: by default, with thinking on, and with it off."""
        modes = [{}, *({"enable_thinking": on, "thinking": on} for on in (True, False))]
        return [self.text(index, add_generation_prompt=True, **mode) for mode in modes]


def judge(name, kind):
    """Raise AssertionError if a conversation is trained wrongly. Else say what became of it."""
    messages = CONVERSATIONS[kind]
    served = _Served(name, messages)
    if kind == "inline reasoning" and served.text(2).rpartition("Ask1")[2].count("</think>") > 1:
        # The template adds a block of its own, so a server passes the reasoning in its field.
        served = _Served(name, CONVERSATIONS["reasoning"])
    row = {"messages": messages, "tools": served.tools}
    try:
        whole = _encoded(_encoder(name, "assistant"), row)
        each = _encoded(_encoder(name, "each_turn"), row)
    except UserError as error:
        assert not served.can_render, error
        assert str(error).startswith("rows.jsonl, line 1: ") and "chat template" in str(error)
        return "refused"
    assert served.can_render, "a conversation that the template cannot write is accepted"
    turns = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    lost = _judge_whole(name, served, turns, *whole)
    still_lost = _judge_each_turn(name, served, turns, *each)
    assert still_lost <= lost
    assert lost == still_lost or "--train_on each_turn" in whole[1]
    return "lost" if still_lost else "each_turn" if lost else "right"


def _judge_whole(name, served, turns, examples, notices):
    ((text, runs),) = examples
    rendered = served.text(len(served.messages))
    if name.startswith("mistral") and _SYSTEM in served.messages and "Rule1" not in rendered:
        # Older ones write the system prompt only into a prompt, which is what must be trained.
        rendered = served.prompts(turns[-1])[0] + runs[-1][1]
    assert text in (rendered, *(rendered + stop for stop in stops_of(name) if "glm" in name))
    for index, (before, reply) in zip(turns, runs, strict=True):
        # What follows the message before is the header of some prompt for this turn.
        word = _words(served.messages[index - 1])[-1]
        headers = {prompt.rpartition(word)[2] for prompt in served.prompts(index)}
        headers |= {re.sub(_THINKING_MARKS, "", header) for header in headers}
        header = before.rpartition(word)[2]
        if not any(text.startswith(before.removesuffix(header) + one) for one in headers):
            # The history lacks a part of it, as DeepSeek R1's does from the second call on.
            headers = {_shared_start(served.tokenizer, one, header + reply) for one in headers}
        assert header in headers, (header, headers)
        default = served.prompts(index)[0]
        assert before == default or not text.startswith(default)
    return _judge_replies(name, served, turns, runs, notices)


def _shared_start(tokenizer, first, second):
    pairs = zip(*(tokenizer.encode(text) for text in (first, second)), strict=False)
    return tokenizer.decode([one for one, _ in itertools.takewhile(lambda p: p[0] == p[1], pairs)])


def _judge_each_turn(name, served, turns, examples, notices):
    runs = [run for _, some in examples for run in some]
    thinks = any(word.startswith("Why") for word in _words(served.messages))
    for index, (before, reply) in zip(turns, runs, strict=True):
        assert before == served.prompts(index)[thinks]
        written = served.text(index + 1)
        if written.startswith(before) and not thinks:
            assert any((written + stop).startswith(before + reply) for stop in stops_of(name))
        # A block of reasoning is opened and closed once, by the prompt or by the reply.
        turn = before.rpartition(_words(served.messages[index - 1])[-1])[2] + reply
        for opener, closer in (("<think>", "</think>"), ("<|channel>", "<channel|>")):
            assert turn.count(opener) <= turn.count(closer) <= 1, turn
    assert all(text.endswith(some[-1][1]) for text, some in examples)
    assert "each_turn" not in notices
    return _judge_replies(name, served, turns, runs, notices)


def _judge_replies(name, served, turns, runs, notices):
    """Return the words that are not trained. Each must have been told of, with its count."""
    stops, lost = stops_of(name), set()
    for index, (_, reply) in zip(turns, runs, strict=True):
        message = served.messages[index]
        own, trained = set(_words(message)), _WORD.findall(reply)
        assert set(trained) <= own and len(trained) == len(set(trained)), reply
        lost |= own - set(trained)
        stop = stops[-1] if "tool_calls" in message else stops[0]
        # OLMo 3 ends earlier turns with a second stop token.
        stop = "<|im_end|>" if name.startswith("olmo3") and reply.endswith("<|im_end|>") else stop
        assert reply.endswith(stop), reply
        assert not any(one in reply.removesuffix(stop) for one in stops), reply
    for kind, count in Counter(word[:3] for word in lost).items():
        subject = {"Why": "reasoning", "Say": "text beside a tool call"}[kind]
        told = re.findall(rf"{subject}\D{{1,16}}(\d+) (?:trained )?turn", notices)
        assert sum(map(int, told)) == count, notices
    return lost


def status(name):
    """A short phrase for the page of supported models."""
    outcomes = {kind: judge(name, kind) for kind in CONVERSATIONS}
    phrases = ["chat"]
    phrases += ["system prompts"] * (outcomes["system"] != "refused")
    phrases += {"right": ["reasoning"], "each_turn": ["reasoning with `each_turn`"]}.get(
        outcomes["reasoning"], []
    )
    if outcomes["tools"] != "refused":
        phrases += ["one tool call a turn" if outcomes["parallel calls"] == "refused" else "tools"]
    return ", ".join(phrases)
