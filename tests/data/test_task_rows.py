"""The rows of preferences, classifiers and encoder-decoders."""

import json

import datasets
import pytest

from dstrain import RunConfig, UserError
from dstrain.config.planning.facts import Position
from dstrain.data.classes import REGRESSION, Classes
from dstrain.data.corpus import open_corpus
from dstrain.data.encoders.labelled import LabelledEncoder
from dstrain.data.encoders.preference import PreferenceEncoder
from dstrain.data.encoders.source_target import Seq2SeqEncoder
from dstrain.models.tasks.guessing import task_suggested_by_rows
from tests.rig import tiny
from tests.rig.data import BYTES, shown

ASK = {"role": "user", "content": "Q"}
GOOD, BAD = ({"role": "assistant", "content": text} for text in ("good", "bad"))


@pytest.fixture
def read(tmp_path):
    def read(kind, rows, max_length=64, **options):
        dataset = tiny.write_rows(tmp_path / "rows.jsonl", rows) if type(rows) is list else rows
        config = RunConfig(dataset=dataset, shuffle=False, **options)
        read.corpus = open_corpus(kind(BYTES, config, max_length, len(BYTES)))
        return next(read.corpus.training.draws(Position(), 100)).examples

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [ASK], "chosen": [GOOD], "rejected": [BAD]},
        {"chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Q", "chosen": [ASK, GOOD], "rejected": [ASK, BAD]},
        {"prompt": "Q", "chosen": [GOOD], "rejected": [BAD]},
        {"messages": [ASK], "chosen": GOOD, "rejected": BAD},
        {"messages": [ASK], "chosen": "good", "rejected": "bad"},
        {"instruction": "Q", "input": "", "chosen": "good", "rejected": "bad"},
        {"instruction": "Q", "chosen_response": "good", "rejected_response": "bad"},
        {"system": "", "question": "Q", "chosen": "good", "rejected": "bad"},
        {"Prompt": json.dumps([ASK]), "Chosen": json.dumps([GOOD]), "Rejected": json.dumps(BAD)},
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
    ],
    ids=lambda row: "-".join(row),
)
def test_preferences_as_conversations(read, row):
    (pair,) = read(PreferenceEncoder, [row])
    assert shown(pair.chosen) == "<user>Q</s><assistant>[good</s>]"
    assert shown(pair.rejected) == "<user>Q</s><assistant>[bad</s>]"


@pytest.mark.parametrize(
    ("row", "options"),
    [
        ({"prompt": "Sky is", "chosen": " blue", "rejected": " green"}, {}),
        ({"chosen": "Sky is blue", "rejected": "Sky is green"}, {}),
        (
            {"q": "Sky is", "a": " blue", "b": " green"},
            {"prompt_column": "q", "chosen_column": "a", "rejected_column": "b"},
        ),
    ],
)
def test_preferences_as_strings(read, row, options):
    (pair,) = read(PreferenceEncoder, [row], **options)
    assert (shown(pair.chosen), shown(pair.rejected)) == ("Sky is[ blue</s>]", "Sky is[ green</s>]")


def test_only_the_last_answer_of_a_long_conversation_is_scored(read):
    earlier = [ASK, BAD, ASK]
    (pair,) = read(
        PreferenceEncoder, [{"chosen": [*earlier, GOOD], "rejected": [*earlier, BAD]}], 99
    )
    assert shown(pair.chosen).endswith("<assistant>bad</s><user>Q</s><assistant>[good</s>]")


def test_pairs_with_nothing_to_tell_apart_are_dropped_and_counted(read, capsys):
    rows = [
        {"prompt": "p", "chosen": "same start, one", "rejected": "same start, two"},
        {"prompt": "a prompt that is too long", "chosen": "a", "rejected": "b"},
        {"prompt": "p", "chosen": "a", "rejected": "a"},
        {"prompt": "p", "chosen": "a", "rejected": "b"},
    ]
    assert len(read(PreferenceEncoder, rows, max_length=8)) == 1
    notices = capsys.readouterr().err
    assert "2 row(s) dropped, because --max_length 8" in notices
    assert "1 row(s) dropped, because their two answers are the same" in notices
    with pytest.raises(UserError, match="has a target left"):
        read(PreferenceEncoder, rows[:2], max_length=8)


def test_keeping_the_end_leaves_both_answers_one_prompt(read):
    row = {"prompt": "0123456789", "chosen": "abc", "rejected": "d"}
    (pair,) = read(PreferenceEncoder, [row], max_length=8, truncation_mode="keep_end")
    assert (shown(pair.chosen), shown(pair.rejected)) == ("6789[abc</s>]", "6789[d</s>]")


def test_answers_to_different_prompts_are_refused(read):
    row = {"chosen": [ASK, GOOD], "rejected": [ASK | {"content": "other"}, BAD]}
    with pytest.raises(UserError, match="line 1: the two answers do not follow one prompt"):
        read(PreferenceEncoder, [row])


@pytest.mark.parametrize(
    ("labels", "classes"),
    [
        (["b", " a ", "NA"], Classes(("NA", "a", "b"))),
        ([10, "9", 2.0, "2.0"], Classes(("2", "9", "10"))),
        ([True, "FALSE"], Classes(("false", "true"))),
        (["007", "1"], Classes(("1", "007"))),
        ([0.5, 1, "2e-3"], REGRESSION),
    ],
)
def test_the_classes_come_from_the_labels(read, labels, classes):
    read(LabelledEncoder, [{"text": "x", "label": label} for label in labels])
    assert read.corpus.encoder.classes == classes


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (["a", None], "line 2: label is empty"),
        ([["a", "b"]], "only one label"),
        (["a", "a"], "every training row has the label 'a'"),
        (["Yes", "yes", "no"], "differ only in letter case"),
        (["0,5", "1"], "decimal comma"),
    ],
)
def test_labels_that_cannot_be_trained(read, labels, message):
    with pytest.raises(UserError, match=message):
        read(LabelledEncoder, [{"text": "x", "label": label} for label in labels])


def test_a_data_sets_own_class_names_are_used(read, tmp_path):
    dataset = datasets.Dataset.from_dict({"text": ["x", "y"], "label": [1, 0]})
    dataset = dataset.cast_column("label", datasets.ClassLabel(names=["spam", "ham"]))
    dataset.to_parquet(tmp_path / "rows.parquet")
    for source in (dataset, tmp_path / "rows.parquet"):
        assert [example.label for example in read(LabelledEncoder, source)] == ["ham", "spam"]


def test_a_spreadsheet_of_pairs(read, tmp_path):
    text = "\ufeffMy export\r\n\r\nPremise;Hypothesis;Label\r\nab;cd;yes\r\n\r\nef;gh;no\r\n"
    (tmp_path / "rows.csv").write_bytes(text.encode())
    examples = read(LabelledEncoder, tmp_path / "rows.csv")
    assert [(BYTES.decode(one.input_ids), one.label) for one in examples] == [
        ("abcd", "yes"),
        ("efgh", "no"),
    ]


@pytest.mark.parametrize(("mode", "kept"), [("keep_start", "0123"), ("keep_end", "6789")])
def test_a_long_source_is_cut_and_the_tokenizer_left_as_it_was(read, mode, kept):
    before = BYTES.backend_tokenizer.to_str()
    (example,) = read(
        Seq2SeqEncoder, [{"source": "0123456789", "target": "abcdef"}], 4, truncation_mode=mode
    )
    assert (BYTES.decode(example.prompt), BYTES.decode(example.target)) == (kept, "abcd")
    assert BYTES.backend_tokenizer.to_str() == before


@pytest.mark.parametrize(
    ("row", "is_encoder", "task"),
    [
        ({"text": "x"}, False, "causal_lm"),
        ({"text": "x", "category": "news"}, False, "causal_lm"),
        ({"prompt": "x", "completion": "y", "label": True}, False, "causal_lm"),
        ({"text": "x", "label": 0}, False, "classification"),
        ({"sentence1": "x", "sentence2": "y", "label": 0}, False, "classification"),
        ({"text": "x", "category": "news"}, True, "classification"),
        ({"prompt": "x", "chosen": "y", "rejected": "z"}, False, "dpo"),
    ],
)
def test_the_task_is_told_from_the_rows(tmp_path, row, is_encoder, task):
    config = RunConfig(dataset=tiny.write_rows(tmp_path / "rows.jsonl", [row]))
    assert task_suggested_by_rows(config, is_encoder) == task
