"""Masks on the original chat templates that ship with TRL."""

import json
import re

import pytest

from dstrain import UserError
from dstrain.data.chat import ChatTemplate
from tests.rig import templates
from tests.rig.templates import CONVERSATIONS, SCHEMA, TOOLS, encode, tokenizer_for

QUICK = (
    *("llama3_2", "gptoss", "gemma4_v10", "glm4_7", "deepseekv3", "qwen3", "qwen3_5_nothink"),
    *("mistral_v3", "olmo3_instruct", "phi3", "idefics3"),
)
EVERY_TEMPLATE = [
    pytest.param(name, marks=() if name in QUICK else pytest.mark.slow)
    for name in templates.original_templates()
]


def replies(name, row, **options):
    examples, _ = encode(tokenizer_for(name), row, **options)
    return [reply for _, runs in examples for _, reply in runs]


def test_the_sweep_is_not_empty():
    assert len(EVERY_TEMPLATE) >= 100
    assert set(QUICK) <= set(templates.original_templates())


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_what_is_trained_is_what_would_be_generated(name):
    outcomes = {kind: templates.judge(name, kind) for kind in CONVERSATIONS}
    assert outcomes["plain"] == outcomes["multi-turn"] == "right"


@pytest.mark.parametrize("name", EVERY_TEMPLATE)
def test_generation_stops_where_a_reply_ends_and_nowhere_else(name):
    tokenizer = tokenizer_for(name)
    stops = tokenizer.convert_ids_to_tokens(ChatTemplate(tokenizer).stop_ids())
    assert stops == [*templates.stops_of(name), *["<|im_end|>"] * name.startswith("olmo3")]


def test_gpt_oss_learns_to_stop_in_every_turn_though_its_history_shows_no_stop():
    messages = CONVERSATIONS["multi-turn"]
    ((text, runs),), notices = encode(tokenizer_for("gptoss"), {"messages": messages})
    assert "Current date: 2025-01-01" in text and "Say1<|end|>" in text
    assert [reply for _, reply in runs] == [
        f"<|channel|>final<|message|>Say{number}<|return|>" for number in (1, 2, 3)
    ]
    assert not notices


def test_deepseek_r1_learns_its_reasoning_with_each_turn():
    stop = templates.stops_of("deepseek")[0]
    for kind in ("reasoning", "inline reasoning"):
        row = {"messages": CONVERSATIONS[kind]}
        assert replies("deepseek_r1_distill", row, train_on="each_turn") == [
            f"Why{number}\n</think>\n\nSay{number}{stop}" for number in (1, 2)
        ]


@pytest.mark.parametrize(("name", "count"), [("qwen2_5", 1), ("qwen3", 3)])
def test_each_turn_splits_a_conversation_only_where_its_history_is_rewritten(name, count):
    row = {"messages": CONVERSATIONS["multi-turn"]}
    examples, _ = encode(tokenizer_for(name), row, train_on="each_turn")
    assert len(examples) == count


def test_a_row_that_turns_thinking_off_is_obeyed():
    row = {
        "messages": CONVERSATIONS["reasoning"],
        "chat_template_kwargs": {"enable_thinking": False},
    }
    assert replies("qwen3", row, train_on="each_turn") == ["Say1<|im_end|>", "Say2<|im_end|>"]


@pytest.mark.parametrize("name", ["gptoss", "gemma4_v10", "qwen3", "deepseekv3", "muse_glimmer"])
def test_tools_as_data_sets_write_them(name):
    """Bare schemas, arguments as JSON text, and no ids to pair a result with its call."""
    usual = {"messages": CONVERSATIONS["tools"], "tools": TOOLS}
    messages = json.loads(re.sub(r'"(tool_call_)?id": "\w+"', '"x": null', json.dumps(usual)))
    for call in (call for one in messages["messages"] for call in one.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    for schema in (SCHEMA, SCHEMA | {"type": "function"}):
        loose = messages | {"tools": [schema]}
        assert encode(tokenizer_for(name), loose) == encode(tokenizer_for(name), usual)


def test_llama_ends_a_call_of_a_built_in_tool_with_its_own_token():
    row = {"messages": CONVERSATIONS["tools"], "chat_template_kwargs": {"builtin_tools": ["tide"]}}
    assert replies("llama3_1", row)[:2] == [
        '<|python_tag|>tide.call(port="Arg1")<|eom_id|>',
        "Say2<|eot_id|>",
    ]


def test_an_earlier_turn_may_quote_the_token_that_ends_it():
    first = {"role": "assistant", "content": "Write <|im_end|> last.", "reasoning_content": "Why"}
    ask, _, *rest = CONVERSATIONS["multi-turn"]
    trained = replies("qwen3", {"messages": [ask, first, *rest]})
    assert trained[:2] == ["Write <|im_end|> last.<|im_end|>", "Say2<|im_end|>"]


@pytest.mark.parametrize(
    ("name", "kind", "reason"),
    [
        ("gptoss", "parallel calls", "message 2 makes 2 tool calls, but the chat template writes"),
        ("llama3_1", "parallel calls", "only supports single tool-calls"),
        ("smollm2", "text beside a call", "does not write the tool call of message 2"),
        ("gemma", "system", "System role not supported"),
    ],
)
def test_what_a_template_cannot_write_is_refused_with_the_true_reason(name, kind, reason):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: .*{reason}"):
        replies(name, {"messages": CONVERSATIONS[kind]})


def test_tools_that_a_template_ignores_are_told_of():
    row = {"messages": CONVERSATIONS["plain"], "tools": TOOLS}
    assert "leaves the tools out of 1 conversation" in encode(tokenizer_for("smollm2"), row)[1]
    assert not encode(tokenizer_for("qwen2_5"), row)[1]
