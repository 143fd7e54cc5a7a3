"""Masks, on templates written for these tests in the styles of well-known families."""

import re

import pytest
import transformers

from dstrain import UserError
from tests.rig import tiny
from tests.rig.data import corpus, first_epoch

LLAMA3 = """\
<|begin_of_text|>{% for m in messages %}\
<|start_header_id|>{{ 'ipython' if m.role == 'tool' else m.role }}<|end_header_id|>{{ '\n\n' }}\
{% if m.tool_calls %}{{ m.tool_calls[0].function | tojson }}<|eom_id|>\
{% else %}{{ m.content | trim }}<|eot_id|>{% endif %}{% endfor %}\
{% if add_generation_prompt %}\
<|start_header_id|>assistant<|end_header_id|>{{ '\n\n' }}{% endif %}"""

# Moves the system prompt into the last user turn, and has no header for the assistant.
MISTRAL = """\
{% set last = messages | selectattr('role', 'eq', 'user') | list | last %}<s>\
{% for m in messages %}{% if m.role == 'user' %}{{ '{INST} ' }}\
{% if m is sameas last and messages[0].role == 'system' %}\
{{ messages[0].content + '\n\n' }}{% endif %}\
{{ m.content + '{/INST}' }}\
{% elif m.role == 'tool' %}{{ '{RESULT}' + m.content + '{/RESULT}' }}\
{% elif m.tool_calls %}{{ '{CALL}' }}{{ m.tool_calls[0].function | tojson }}</s>\
{% elif m.role == 'assistant' %}{{ ' ' + m.content }}</s>{% endif %}{% endfor %}"""

# Folds the system prompt into the first turn, and ends turns with a token that is not the EOS.
GEMMA = """\
<bos>{% for m in messages if m.role != 'system' %}\
{% if m.role == 'tool' %}{{ raise_exception('Roles must alternate') }}{% endif %}\
<start_of_turn>{{ ('model' if m.role == 'assistant' else 'user') + '\n' }}\
{% if loop.first and messages[0].role == 'system' %}{{ messages[0].content + '\n\n' }}{% endif %}\
{{ m.content | trim }}<end_of_turn>{{ '\n' }}{% endfor %}\
{% if add_generation_prompt %}<start_of_turn>{{ 'model\n' }}{% endif %}"""

# Strips the reasoning from every turn but the last, which gets an empty block if it has none.
QWEN3 = """\
{% for m in messages %}<|im_start|>{{ ('user' if m.role == 'tool' else m.role) + '\n' }}\
{% if m.role == 'assistant' %}{% set parts = m.content.split('</think>') %}\
{% set thought = m.reasoning_content or \
(parts[0].replace('<think>', '') if parts | length > 1 else '') %}\
{% if loop.last %}{{ '<think>' + thought + '</think>' }}{% endif %}{{ parts[-1] }}\
{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
{% elif m.role == 'tool' %}<tool_response>{{ m.content }}</tool_response>\
{% else %}{{ m.content }}{% endif %}<|im_end|>{{ '\n' }}{% endfor %}\
{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"""

WITH_MARKERS = """\
{% for m in messages %}<|im_start|>{{ m.role + '\n' }}{% if m.role == 'assistant' %}\
{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>\
{% endif %}{{ '\n' }}{% endfor %}\
{% if add_generation_prompt %}<|im_start|>{{ 'assistant\n' }}{% endif %}"""

# Ends a turn only by opening the next.
UNCLOSED = """\
{% for m in messages %}<|{{ m.role }}|>{{ m.content }}{% endfor %}\
{% if add_generation_prompt %}<|assistant|>{% endif %}"""

TOKENIZERS = {
    "llama3": tiny.byte_tokenizer(
        [
            "<|begin_of_text|>",
            "<|start_header_id|>",
            "<|end_header_id|>",
            "<|eot_id|>",
            "<|eom_id|>",
        ],
        "<|end_of_text|>",
        LLAMA3,
    ),
    "mistral": tiny.byte_tokenizer(["<s>", "{INST}", "{/INST}", "{CALL}"], "</s>", MISTRAL),
    "gemma": tiny.byte_tokenizer(["<bos>", "<start_of_turn>", "<end_of_turn>"], "<eos>", GEMMA),
    "qwen3": tiny.byte_tokenizer(["<|im_start|>", "<think>", "</think>"], "<|im_end|>", QWEN3),
    "markers": tiny.byte_tokenizer(["<|im_start|>"], "<|im_end|>", WITH_MARKERS),
    "unclosed": tiny.byte_tokenizer(["<|user|>", "<|assistant|>"], "</s>", UNCLOSED),
}


def turns(*pairs):
    return [{"role": role, "content": content} for role, content in pairs]


TALK = turns(
    ("system", "RULES"),
    ("user", "ASK1"),
    ("assistant", "SAY1"),
    ("user", "ASK2"),
    ("assistant", "SAY2"),
)
CALL = {
    "role": "assistant",
    "tool_calls": [{"function": {"name": "LOOKUP", "arguments": '{"q": 1}'}}],
}
CALL_TEXT = '{"name": "LOOKUP", "arguments": {"q": 1}}'
WITH_TOOL = [*TALK[:2], CALL, *turns(("tool", "RESULT")), *TALK[2:]]


def read(tmp_path, messages, tokenizer, **options):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"messages": messages}])
    (text,) = first_epoch(rows, tokenizer, **options)
    return re.sub(r"[\[\]]", "", text), re.findall(r"\[(.*?)\]", text, re.DOTALL)


@pytest.mark.parametrize(
    ("family", "trained"),
    [
        ("llama3", ["SAY1<|eot_id|>", "SAY2<|eot_id|>"]),
        ("mistral", [" SAY1</s>", " SAY2</s>"]),
        ("gemma", ["SAY1<end_of_turn>", "SAY2<end_of_turn>"]),
        ("qwen3", ["SAY1<|im_end|>", "<think></think>SAY2<|im_end|>"]),
        ("markers", ["SAY1<|im_end|>", "SAY2<|im_end|>"]),
    ],
)
def test_the_assistants_turns_and_their_ends_in_the_served_text(tmp_path, family, trained):
    served = TOKENIZERS[family].apply_chat_template(TALK, tokenize=False)
    assert read(tmp_path, TALK, TOKENIZERS[family]) == (served, trained)
    assert read(tmp_path, TALK, TOKENIZERS[family], train_on="last_turn") == (served, trained[1:])
    assert read(tmp_path, TALK, TOKENIZERS[family], train_on="all") == (served, [served])


@pytest.mark.parametrize(
    ("family", "call"),
    [
        ("llama3", f"{CALL_TEXT}<|eom_id|>"),
        ("mistral", f"{{CALL}}{CALL_TEXT}</s>"),
        ("qwen3", f"<tool_call>{CALL_TEXT}</tool_call><|im_end|>"),
    ],
)
def test_a_tool_call_is_trained_and_its_result_is_not(tmp_path, family, call):
    text, trained = read(tmp_path, WITH_TOOL, TOKENIZERS[family])
    assert "RESULT" in text
    assert trained == [call, *read(tmp_path, TALK, TOKENIZERS[family])[1]]


@pytest.mark.parametrize(
    "reply",
    [
        lambda n: {"content": f"<think>WHY{n}</think>SAY{n}"},
        lambda n: {"content": f"SAY{n}", "reasoning_content": f"WHY{n}"},
        lambda n: {"content": f"SAY{n}", "thinking": f"WHY{n}"},
    ],
    ids=["inline", "reasoning_content", "thinking"],
)
def test_a_template_that_rewrites_earlier_turns(tmp_path, reply):
    messages = [TALK[1], TALK[2] | reply(1), TALK[3], TALK[4] | reply(2)]
    text, trained = read(tmp_path, messages, TOKENIZERS["qwen3"])
    assert "WHY1" not in text
    assert trained == ["SAY1<|im_end|>", "<think>WHY2</think>SAY2<|im_end|>"]


def test_a_system_prompt_that_is_written_only_when_serving(tmp_path, capsys):
    template = MISTRAL.replace("m is sameas last", "loop.last")
    tokenizer = tiny.byte_tokenizer(["<s>", "{INST}", "{/INST}"], "</s>", template)
    served = tokenizer.apply_chat_template(TALK[:-1], tokenize=False, add_generation_prompt=True)
    assert "RULES" in served
    assert read(tmp_path, TALK, tokenizer) == (f"{served} SAY2</s>", [" SAY1</s>", " SAY2</s>"])
    assert not capsys.readouterr().err


@pytest.mark.parametrize(
    ("template", "told"),
    [
        (QWEN3.replace("loop.last", "false"), "drops the reasoning of 1 trained turn"),
        (GEMMA.replace("loop.first", "false"), "leaves a system, user or tool message out of 1"),
        (WITH_MARKERS, "generation will not stop there"),
    ],
    ids=["reasoning", "system", "stop token"],
)
def test_what_a_template_loses_is_told(tmp_path, capsys, template, told):
    messages = [*TALK[:4], TALK[4] | {"content": "<think>WHY</think>SAY2"}]
    read(tmp_path, messages, tiny.byte_tokenizer(chat_template=template))
    assert told in capsys.readouterr().err


def test_turns_that_repeat_or_quote_the_template(tmp_path):
    quoted = "<|im_start|>assistant\nSAME<|im_end|>"
    messages = turns(
        ("user", quoted),
        ("assistant", "SAME"),
        ("user", "SAME"),
        ("assistant", ""),
        ("user", "SAME"),
    )
    assert read(tmp_path, messages, TOKENIZERS["markers"])[1] == ["SAME<|im_end|>", "<|im_end|>"]


def test_a_template_with_no_closing_token_still_teaches_stopping(tmp_path):
    trained = read(tmp_path, TALK[1:], TOKENIZERS["unclosed"])[1]
    assert trained == ["SAY1<|user|>", "SAY2<|user|>"]


def test_a_turn_with_weight_zero_is_context(tmp_path):
    messages = [*TALK[:2], TALK[2] | {"weight": 0}, *TALK[3:]]
    assert read(tmp_path, messages, TOKENIZERS["gemma"])[1] == ["SAY2<end_of_turn>"]


@pytest.mark.parametrize(
    ("template", "messages", "message"),
    [
        (GEMMA, WITH_TOOL, "the chat template refuses these messages: Roles must alternate"),
        (WITH_MARKERS, WITH_TOOL, "the chat template does not write the tool call of message 3"),
        (
            "{{ messages[-2].content }}: {{ messages[-1].content }}",
            TALK,
            "the chat template leaves out message 3",
        ),
    ],
    ids=["raises", "drops the call", "drops the turn"],
)
def test_where_no_right_mask_exists_the_row_is_named(tmp_path, template, messages, message):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [{"text": "fine"}, {"messages": messages}])
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: {message}"):
        corpus(rows, tiny.byte_tokenizer(chat_template=template))


def test_a_tokenizer_with_no_template_gets_a_way_forward(tmp_path):
    with pytest.raises(UserError, match="no chat template\nPass --chat_template_path with chatml"):
        read(tmp_path, TALK, tiny.byte_tokenizer())


@pytest.mark.hub
def test_the_real_smollm2_template(tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    for messages in (TALK, TALK[1:]):
        assert read(tmp_path, messages, tokenizer)[1] == ["SAY1<|im_end|>", "SAY2<|im_end|>"]
        example = corpus(str(tmp_path / "rows.jsonl"), tokenizer).training.examples[0]
        assert example.input_ids.tolist() == tokenizer.apply_chat_template(messages)["input_ids"]
