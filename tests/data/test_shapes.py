"""Row shapes, bad rows and long rows."""

import json

import pytest

from dstrain import UserError
from tests.rig import tiny
from tests.rig.data import corpus, first_epoch

ASK, SAY = {"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"}
CHAT = "<user>Q</s><assistant>[A</s>]"
Q, A = (ord(letter) - ord("!") for letter in "QA")


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **options: first_epoch(
        tiny.write_rows(tmp_path / "rows.jsonl", rows), **options
    )


@pytest.mark.parametrize(
    ("row", "options", "expected"),
    [
        ({"text": "Q A"}, {}, "[Q A</s>]"),
        ({"text": "Q A</s>"}, {}, "[Q A</s>]"),
        ({"body": "Q A", "text": "no"}, {"text_column": "Body"}, "[Q A</s>]"),
        ({"prompt": "Q", "completion": " A"}, {}, "Q[ A</s>]"),
        ({"prompt": "Q", "completion": 72}, {}, "Q[72</s>]"),
        ({"prompt": "Q", "completion": "A"}, {"train_on": "all"}, "[QA</s>]"),
        ({"prompt": "Q", "completion": "A"}, {"wrap_in_chat_template": True}, CHAT),
        ({"q": "Q", "a": "A"}, {"prompt_column": "q", "completion_column": "a"}, "Q[A</s>]"),
        ({"prompt": [ASK], "completion": [SAY]}, {}, CHAT),
        ({"prompt": [ASK], "completion": "A"}, {}, CHAT),
        ({"prompt": [ASK, SAY, ASK], "completion": SAY}, {}, "<user>Q</s><assistant>A</s>" + CHAT),
        ({"messages": [ASK, SAY], "prompt": "Q", "text": None}, {}, CHAT),
        ({"Messages": [{"Role": "USER", "Content": "Q"}, SAY | {"role": "Assistant"}]}, {}, CHAT),
        ({"messages": [ASK | {"content": [{"type": "text", "text": "Q"}]}, SAY]}, {}, CHAT),
        ({"talk": json.dumps([ASK, SAY])}, {"messages_column": "talk"}, CHAT),
        (
            {
                "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}],
                "system": "S",
            },
            {},
            "<system>S</s>" + CHAT,
        ),
        ({"instruction": "Q", "input": "", "output": "A", "text": "no"}, {}, CHAT),
        (
            {"instruction": "Q", "input": "I", "output": "A"},
            {},
            "<user>Q\n\nI</s><assistant>[A</s>]",
        ),
        ({"instruction": "Q", "output": "A", "history": [["Q", "A"]]}, {}, CHAT + CHAT),
        ({"input_ids": [Q, A]}, {}, "[QA]"),
        ({"input_ids": [Q, A, 0], "labels": [-100, A, 0], "attention_mask": [1, 1, 0]}, {}, "Q[A]"),
    ],
    ids=lambda value: json.dumps(value)[:40],
)
def test_shapes(read, row, options, expected):
    assert read(row, **options) == [expected]


def test_text_that_brings_its_first_token_gets_no_second(read):
    tokenizer = tiny.byte_tokenizer(["<s>"])
    tokenizer.bos_token, tokenizer.add_bos_token = "<s>", True
    assert read({"text": "Q"}, {"text": "<s>Q"}, tokenizer=tokenizer) == ["[<s>Q</s>]"] * 2


def test_tools_reach_the_template(read):
    tokenizer = tiny.byte_tokenizer(
        chat_template="{% if tools %}{{ tools[0].name }}{% endif %}" + tiny.TEMPLATE
    )
    (text,) = read({"messages": [ASK, SAY], "tools": '[{"name": "LOOKUP"}]'}, tokenizer=tokenizer)
    assert text.startswith("LOOKUP<|user|>")


def test_string_pairs_point_to_the_template_only_if_there_is_one(read, capsys):
    read({"prompt": "Q", "completion": "A"}, tokenizer=tiny.byte_tokenizer())
    assert not capsys.readouterr().err
    read({"prompt": "Q", "completion": "A"})
    assert "--wrap_in_chat_template" in capsys.readouterr().err


BAD_ROWS = [
    (
        {"question": "Q", "answer": "A"},
        "no known shape fits the columns question, answer\n.*--prompt_column",
    ),
    ({"prompt": "Q", "completion": None}, "completion is missing or null"),
    ({"system": "S", "prompt": "Q", "response": "A"}, "system has no place in a pair"),
    ({"text": ["Q"]}, "text is a list, not text"),
    ({"text": "\ud83d"}, "text holds half of a surrogate pair"),
    ({"messages": "hello"}, "messages is text, not a list"),
    (
        {"messages": [ASK, {"role": "asistant", "content": "A"}]},
        r"messages\[1\] has the role 'asistant'; did you mean assistant",
    ),
    ({"messages": [ASK, {"role": "assistant"}]}, r"messages\[1\] has no content"),
    (
        {"messages": [ASK | {"content": [{"type": "image"}]}]},
        r"messages\[0\].content holds a part of type image",
    ),
    ({"input_ids": [1, 9999]}, "input_ids holds 9999"),
    ({"input_ids": [1, 2], "labels": [1]}, "labels has 1 items"),
    ({"input_ids": [1, "2"]}, "input_ids holds something that is not a token id"),
    ("just a string", "not an object"),
    ({"text": "Q", "meta": json.loads("[" * 60 + "]" * 60)}, "nested more than 50 levels"),
]


@pytest.mark.parametrize(
    ("row", "message"), BAD_ROWS, ids=[message[:30] for _, message in BAD_ROWS]
)
def test_a_bad_row_is_named_or_skipped_and_counted(read, capsys, row, message):
    with pytest.raises(UserError, match=f"rows.jsonl, line 2: {message}"):
        read({"text": "Q"}, row)
    assert read({"text": "Q"}, row, row, skip_bad_rows=True) == ["[Q</s>]"]
    assert "2 bad row(s) skipped, the first at" in capsys.readouterr().err


def test_a_misspelt_column_is_not_passed_over(read):
    with pytest.raises(UserError, match="no column bodi; its columns are body, text"):
        read({"body": "Q", "text": "A"}, text_column="bodi")


@pytest.mark.parametrize(
    ("mode", "kept", "told"),
    [
        ("keep_start", ["Q[A</s>]", "QQ[AAAA]"], ["1 row(s) truncated", "1 row(s) dropped"]),
        ("keep_end", ["Q[A</s>]", "[AAAAA</s>]", "QQQQ[A</s>]"], ["2 row(s) truncated"]),
        ("drop", ["Q[A</s>]"], ["2 row(s) dropped"]),
    ],
)
def test_truncation(read, capsys, mode, kept, told):
    rows = [{"prompt": "Q" * q, "completion": "A" * a} for q, a in ((1, 1), (2, 9), (40, 1))]
    assert read(*rows, max_length=6, truncation_mode=mode) == kept
    notices = capsys.readouterr().err
    assert all(text in notices for text in told)


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "is empty"),
        ([{"prompt": "Q" * 40, "completion": "A"}], "target left within --max_length 16"),
        ([{"messages": [ASK]}, {"text": " "}], "has a target to train on"),
    ],
)
def test_data_with_nothing_to_learn_is_an_error(read, rows, message, streaming):
    with pytest.raises(UserError, match=message):
        read(*rows, max_length=16, streaming=streaming)


@pytest.mark.parametrize("length", range(5, 18))
def test_plain_text_is_cut_into_blocks_with_nothing_lost(tmp_path, length):
    text = "abcdefghijklmnopq"[:length]
    (tmp_path / "book.txt").write_text(text)
    blocks = first_epoch(str(tmp_path / "book.txt"), max_length=6)
    assert "".join(block[1:-1] for block in blocks) == f"{text}</s>"
    assert corpus(str(tmp_path / "book.txt"), max_length=6).shape.longest <= 6
