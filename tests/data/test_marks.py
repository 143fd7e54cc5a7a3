"""The marks, shapes and tool calls of other trainers' files. The rows are model-written."""

import json

import pytest

from dstrain import RunConfig, UserError
from dstrain.config.planning.facts import Position
from dstrain.data.corpus import open_corpus, training_sources
from dstrain.data.encoders.labelled import LabelledEncoder
from dstrain.data.encoders.language import LanguageEncoder
from dstrain.data.encoders.preference import PreferenceEncoder
from dstrain.data.encoders.source_target import Seq2SeqEncoder
from dstrain.data.shapes import Recogniser
from dstrain.models.tasks.guessing import task_suggested_by_rows
from tests.rig import tiny
from tests.rig.data import BYTES, first_epoch, shown


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def text(value, **more):
    return {"type": "text", "text": value, **more}


ASK, SAY, WRONG = said("user", "Q"), said("assistant", "A"), said("assistant", "W")
CHAT = "<user>Q</s><assistant>[A</s>]"
CONTEXT = "<user>Q</s><assistant>W</s>"


@pytest.fixture
def read(tmp_path):
    return lambda *rows, **options: first_epoch(
        tiny.write_rows(tmp_path / "rows.jsonl", rows), **options
    )


def encoder(kind, dataset, is_predicting=False, **options):
    config = RunConfig(dataset=dataset, shuffle=False, **options)
    return kind(BYTES, config, 256, len(BYTES), is_predicting)


def examples(*arguments, **options):
    corpus = open_corpus(encoder(*arguments, **options))
    return next(corpus.training.draws(Position(), 100)).examples


@pytest.mark.parametrize(
    "key", ["loss", "train", "Training", "weight", "loss_weight", "loss_scale"]
)
def test_a_turn_or_its_parts_can_be_marked_in_any_spelling(read, key):
    values = [
        (False, True),
        (0, 1),
        (0.0, 1.0),
        ("0", "1.0"),
        ("False", "true"),
        (0, None),
        (0, ""),
    ]
    rows = [[ASK, WRONG | {key: off}, ASK | {key: off}, SAY | {key: on}] for off, on in values]
    rows.append([ASK, said("assistant", [text("W", **{key: 0}), text("", **{key: 0})]), ASK, SAY])
    rows.append([ASK, WRONG | {key: 0}, ASK, said("assistant", [text("A", **{key: 1})], loss=0)])
    assert read(*({"messages": row} for row in rows)) == [CONTEXT + CHAT] * len(rows)


@pytest.mark.parametrize(
    ("messages", "options", "error"),
    [
        ([ASK, SAY | {"loss_weight": 0.5}], {}, r"messages\[1\].loss_weight is 0.5"),
        ([ASK, SAY | {"train": "maybe"}], {}, r"messages\[1\].train is 'maybe'"),
        ([ASK, SAY | {"train_detail": [{"begin_offset": 0}]}], {}, "train_detail marks characters"),
        ([ASK | {"train": True}, SAY], {}, "message 1 is the user's, but a train"),
        ([ASK, said("assistant", [text("W", train=False), text("A")])], {}, "the parts of"),
        ([ASK, SAY | {"loss": False}, said("tool_call", '{"name": "f"}')], {}, "are one turn"),
        ([ASK | {"images": ["a.png"]}, SAY], {}, r"messages\[0\] has images"),
        ([ASK, WRONG | {"loss": False}], {"train_on": "all"}, "--train_on all trains every turn"),
        ([ASK, said("function_call", "f(1)")], {}, "is a tool call, but not JSON"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_mark_that_cannot_be_obeyed_is_named(read, messages, options, error):
    with pytest.raises(UserError, match=f"rows.jsonl, line 1: .*{error}"):
        read({"messages": messages}, **options)


def test_train_on_all_obeys_a_trained_user_turn(read):
    rows = {"messages": [ASK | {"train": True}, SAY]}
    assert read(rows, train_on="all") == ["[<user>Q</s><assistant>A</s>]"]


def test_other_trainers_shapes(read):
    typed = [
        said(turn["role"], [{"type": "text", "value": turn["content"]}], loss_weight=weight)
        for turn, weight in ((ASK, 0.0), (SAY, 1.0))
    ]
    assert read(
        {"query": "Q", "response": "A"},
        {"conversation": [{"human": "Q", "assistant": "A"}]},
        {"messages": typed},
        {"messages": {"role": ["user", "assistant"], "content": ["Q", "A"]}},
        {"query": "Q", "response": "A", "history": '[["Q", "A"]]', "system": "S"},
        {"messages": [ASK, WRONG | {"masked": True}, ASK | {"masked": True}, SAY]},
    ) == [*[CHAT] * 4, f"<system>S</s>{CHAT}{CHAT}", CONTEXT + CHAT]


def test_the_history_of_a_pair_is_not_lost(read):
    row = {"prompt": "Q", "response": "A", "history": [["Q", "W"]]}
    assert read(row, wrap_in_chat_template=True) == [CONTEXT + CHAT]
    with pytest.raises(UserError, match="history has no place in a pair of strings"):
        read(row)


TIDE, WIND = ({"name": name, "arguments": {"port": "Ayr"}} for name in ("tide", "wind"))
TIDE_TEXT, WIND_TEXT = json.dumps(TIDE), json.dumps(WIND)
SCHEMA = {"name": "tide", "parameters": {"type": "object"}}


def conversation(**row):
    return Recogniser(RunConfig()).recognise(row)


def calling(*calls, content="", **more):
    wrapped = [{"type": "function", "function": call} for call in calls]
    return said("assistant", content, tool_calls=wrapped, **more)


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        (
            [said("assistant", None, function_call=TIDE | {"arguments": '{"port": "Ayr"}'})],
            calling(TIDE),
        ),
        ([said("function_call", json.dumps([TIDE, WIND]))], calling(TIDE, WIND)),
        ([said("tool_call", TIDE_TEXT), said("tool_call", WIND_TEXT)], calling(TIDE, WIND)),
        ([SAY, said("tool_call", TIDE_TEXT)], calling(TIDE, content="A")),
        ([said("tool_call", {"name": "tide", "parameters": {"port": "Ayr"}})], calling(TIDE)),
        ([said("assistant", "", tool_calls=[TIDE_TEXT, WIND_TEXT])], calling(TIDE, WIND)),
        (
            [said("function_call", f"<think>\nR\n</think>\n<tool_call>{TIDE_TEXT}</tool_call>")],
            calling(TIDE, reasoning="R"),
        ),
        (
            [
                said(
                    "assistant",
                    [
                        {"type": "reasoning", "value": "R"},
                        {"type": "tool_call", "value": TIDE_TEXT},
                    ],
                )
            ],
            calling(TIDE, reasoning="R"),
        ),
    ],
)
def test_older_spellings_of_a_call_are_one_turn(written, meant):
    expected = conversation(messages=[ASK, meant, said("tool", "6"), SAY])
    assert expected.trained == (1, 3)
    assert expected.messages[1]["tool_calls"] == meant["tool_calls"]
    for role in ("tool_response", "observation", "function"):
        assert conversation(messages=[ASK, *written, said(role, "6"), SAY]) == expected


def test_tool_schemas_become_a_list_of_objects():
    for columns in (
        {"tools": [SCHEMA]},
        {"tools": json.dumps(SCHEMA)},
        {"tools": [json.dumps(SCHEMA)]},
        {"tools": [SCHEMA | {"parameters": '{"type": "object"}'}]},
        {"functions": json.dumps([SCHEMA]), "tools": ""},
        {"chat_template_kwargs": json.dumps({"tools": [SCHEMA]})},
    ):
        assert conversation(messages=[ASK, SAY], **columns).variables == {"tools": [SCHEMA]}
    for columns in ({"tools": "[]"}, {"functions": ["main"]}, {"functions": 3}):
        assert conversation(messages=[ASK, SAY], **columns).variables == {}


@pytest.mark.parametrize(
    ("column", "value"),
    [
        *(("label", value) for value in (False, True, "False", 0)),
        *(("kto_tag", True), ("rejected_response", "W"), ("rejected_messages", [ASK, WRONG])),
        *(("images", ["a.png"]), ("image", "a.png"), ("Videos", ["a.mp4"]), ("audios", ["a.wav"])),
        *(("weight", 0.5), ("sample_weight", "2")),
    ],
)
def test_a_column_that_cannot_be_obeyed_is_named_until_it_is_ignored(read, column, value):
    rows = [{"messages": [ASK, SAY]}, {"messages": [ASK, SAY], column: value}]
    assert read(*rows, ignore_columns=column) == [CHAT] * 2
    name = column.lower()
    with pytest.raises(UserError, match=f"(?s)line 2: the column {name} .*--ignore_columns {name}"):
        read(*rows)


def test_metadata_and_empty_columns_are_accepted(read):
    harmless = {"id": 7, "label": "maths", "weight": 1.0, "loss": 0.3, "image": 0, "channel": "a"}
    empty = {"images": [], "videos": "[]", "audios": None, "rejected_response": "", "kto_tag": ""}
    assert read({"messages": [ASK, SAY]} | harmless | empty) == [CHAT]
    assert read({"text": "Q", "label": 0, "image": "a.png", "weight": 7}) == ["[Q</s>]"]


@pytest.mark.parametrize(
    ("kind", "row", "column"),
    [
        (LanguageEncoder, {"input_ids": [1, 2, 3], "position_ids": [0, 1, 0]}, "position_ids"),
        (LanguageEncoder, {"input_ids": [1, 2, 3], "loss_mask": [0, 1, 1]}, "loss_mask"),
        (PreferenceEncoder, {"prompt": "Q", "chosen": "A", "rejected": "W", "margin": 2}, "margin"),
        (PreferenceEncoder, {"chosen": "A", "rejected": "W", "images": ["a.png"]}, "images"),
        (Seq2SeqEncoder, {"prompt": "Q", "completion": "A", "label": False}, "label"),
        (Seq2SeqEncoder, {"instruction": "Q", "output": "A", "system": "S"}, "system"),
        (LabelledEncoder, {"text": "Q", "label": "a", "sample_weight": 3}, "sample_weight"),
    ],
)
def test_every_task_names_what_it_cannot_obey(tmp_path, kind, row, column):
    with pytest.raises(UserError, match=f"--ignore_columns {column}"):
        examples(kind, tiny.write_rows(tmp_path / "rows.jsonl", [row]))


def test_a_prediction_needs_the_images_but_not_the_label(tmp_path):
    rows = tiny.write_rows(tmp_path / "a.jsonl", [{"messages": [ASK, SAY], "label": False}])
    assert len(examples(LanguageEncoder, rows, is_predicting=True)) == 1
    rows = tiny.write_rows(tmp_path / "b.jsonl", [{"messages": [ASK], "images": ["a.png"]}])
    with pytest.raises(UserError, match="the column images"):
        examples(LanguageEncoder, rows, is_predicting=True)


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [ASK, SAY, ASK, SAY], "rejected_response": "W"},
        {"messages": [ASK, SAY, ASK, SAY], "rejected_response": [WRONG], "margin": 0},
        {"messages": [ASK, SAY, ASK, SAY], "rejected_messages": [ASK, SAY, ASK, WRONG]},
        {"chosen_messages": [ASK, SAY, ASK, SAY], "rejected_messages": [ASK, SAY, ASK, WRONG]},
        {"query": "Q", "history": [["Q", "A"]], "response": "A", "rejected_response": "W"},
        {"instruction": "Q", "history": [["Q", "A"]], "output": "A", "rejected_response": "W"},
        {
            "input": {"messages": [ASK, SAY, ASK], "tools": [], "parallel_tool_calls": True},
            "preferred_output": [SAY],
            "non_preferred_output": [WRONG],
        },
    ],
    ids="-".join,
)
def test_other_trainers_preference_pairs(tmp_path, row):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", [row])
    assert task_suggested_by_rows(RunConfig(dataset=rows), is_encoder=False) == "dpo"
    ignoring = RunConfig(dataset=rows, ignore_columns=[key for key in row if "re" in key[:7]])
    assert task_suggested_by_rows(ignoring, is_encoder=False) == "causal_lm"
    (pair,) = examples(PreferenceEncoder, rows)
    prompt = "<user>Q</s><assistant>A</s><user>Q</s><assistant>"
    assert (shown(pair.chosen), shown(pair.rejected)) == (f"{prompt}[A</s>]", f"{prompt}[W</s>]")


def test_a_classifier_predicts_for_each_line_of_plain_text(tmp_path):
    (tmp_path / "new.txt").write_bytes(b"first\r\n\r\nsecond, too\r\nthird")
    path = str(tmp_path / "new.txt")
    for options, column in (({}, "text"), ({"text_column": "body"}, "body")):
        asking = encoder(LabelledEncoder, path, is_predicting=True, max_samples=2, **options)
        rows = list(training_sources(asking)[0].rows())
        assert [row.fields for row in rows] == [{column: "first"}, {column: "second, too"}]
        texts = [BYTES.decode(example.input_ids) for example in asking.encode(rows).examples]
        assert texts == ["first", "second, too"]
    for kind in (LabelledEncoder, PreferenceEncoder, Seq2SeqEncoder):
        with pytest.raises(UserError, match="a file of plain text has no rows"):
            examples(kind, path)
