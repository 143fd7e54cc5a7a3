"""Every format, as people save it, gives the clean file's examples."""

import codecs
import gzip
import json

import datasets
import pyarrow
import pytest

from dstrain import RunConfig, UserError
from dstrain.data.formats import lines
from dstrain.data.rows import Bookmark
from dstrain.data.shapes import Recogniser
from dstrain.data.sources import SourceOpener
from tests.rig import tiny
from tests.rig.data import corpus, first_epoch

ROWS = [
    {"prompt": "NA", "completion": "007"},
    {"prompt": 'a, "b"; c', "completion": "null"},
    {"prompt": "café\n2", "completion": "2024-01-02"},
]
EXPECTED = [f"{row['prompt']}[{row['completion']}</s>]" for row in ROWS]
JSONL = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS)


def table(separator):
    cells = [
        ["prompt", "completion"],
        ["NA", "007"],
        ['"a, ""b""; c"', "null"],
        ['"café\n2"', "2024-01-02"],
    ]
    return "".join(separator.join(row) + "\n" for row in cells)


TEXTS = {
    "rows.jsonl": JSONL,
    "rows.json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "rows.csv": table(","),
    "rows.tsv": table("\t"),
    "book.txt": "NA 007\n\ncafé\n",
}
SAVES = {
    "clean": lambda text: text.encode(),
    "bom": lambda text: codecs.BOM_UTF8 + text.encode(),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 big-endian": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 without a mark": lambda text: text.encode("utf-16-le"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
}
PACKS = {
    "": bytes,
    ".gz": gzip.compress,
    ".zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
}


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return str(path)


def shards_of(source):
    return SourceOpener(None, True, Recogniser(RunConfig()).is_row).open(source, "train").shards


def assert_reads_on_from_every_bookmark(source):
    for shard in shards_of(source):
        rows = list(shard.rows(Bookmark()))
        for done, row in enumerate(rows, start=1):
            assert list(shard.rows(row.after)) == rows[done:]


@pytest.mark.parametrize("pack", PACKS)
@pytest.mark.parametrize("save", SAVES)
@pytest.mark.parametrize("name", TEXTS)
def test_encodings_line_ends_and_compression(tmp_path, name, save, pack):
    source = write(tmp_path / f"{name}{pack}", PACKS[pack](SAVES[save](TEXTS[name])))
    assert first_epoch(source) == ([f"[{TEXTS[name]}</s>]"] if name == "book.txt" else EXPECTED)
    assert_reads_on_from_every_bookmark(source)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("blank lines.jsonl", "\n" + JSONL.replace("}\n", "}\n \n")),
        ("no last newline.JSONL", JSONL.strip()),
        ("capitals.jsonl", JSONL.replace('"prompt"', '"Prompt"')),
        ("an array.jsonl", json.dumps(ROWS)),
        ("an indented array.jsonl", json.dumps(ROWS, indent=1)),
        ("indented objects.jsonl", "\n".join(json.dumps(row, indent=1) for row in ROWS)),
        ("lines.json", JSONL),
        ("a wrapper.json", json.dumps({"version": 1, "data": ROWS})),
        ("trailing comma.json", json.dumps(ROWS)[:-1] + ",]"),
        ("semicolons.csv", table(";")),
        ("spaces.csv", table(", ").replace("null", '"null"')),
        ("tabs.csv", table("\t")),
        ("commas.tsv", table(",")),
        ("title.csv", "Questions, all of them\n\n" + table(",")),
        ("title.tsv", "Questions\t\n\t\n" + table("\t")),
        ("excel hint.csv", "sep=;\n" + table(";")),
        ("capitals.csv", table(",").replace("prompt,completion", "PROMPT, Completion ")),
        ("capitals.tsv", table("\t").replace("prompt", "Prompt")),
        ("blank rows.csv", table(",").replace("007\n", "007\n\n,\n") + ",\n"),
        ("blank rows.tsv", table("\t").replace("007\n", "007\n\n\t\n")),
        (
            "empty column.csv",
            table(",").replace("007", "007,").replace("completion", "completion,"),
        ),
        ("joined.csv", table(",").replace("007\n", "007\nprompt,completion\n")),
    ],
    ids=lambda value: value if "\n" not in value and len(value) < 30 else "",
)
def test_layouts_of_a_file(tmp_path, name, text):
    assert first_epoch(write(tmp_path / name, text)) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", JSONL + '{"prompt": "cut', "a.jsonl, line 4: not valid JSON"),
        ("a.jsonl", "My rows\n" + JSONL, "a.jsonl, line 1: not valid JSON"),
        ("a.jsonl", JSONL.encode("cp1252"), "a.jsonl, line 3: not UTF-8"),
        ("a.jsonl", '{"a":' * 100_000, "line 1: nested more than 50"),
        ("a.jsonl", '{"text": "' + "x" * 2**24 + '"}', "line 1: over 16,777,216 characters"),
        ("a.json", TEXTS["rows.json"][:-2], "ends before its array does"),
        ("a.json", TEXTS["rows.json"].replace('"007"', "007"), "a.json, line 4: not valid JSON"),
        (
            "a.json",
            TEXTS["rows.json"].replace('"null"', "null"),
            r"a.json, line 6 \(row 2\): completion is",
        ),
        (
            "a.csv",
            "prompt,completion\na,b\nc,d,e\n",
            "a.csv, line 3: 3 cells, but the header has 2",
        ),
        ("a.csv", 'prompt,completion\na,"b\nc,d\n', "a.csv, line 2: a quote is not closed"),
        ("a.csv", "text,Text\na,b\n", "two columns are named text"),
        (
            "a.csv",
            "Title\nquestion;answer\na;b\n",
            "no known shape fits the columns question, answer",
        ),
        ("a.csv", "q,a,kind\n1,2,text\n3,4,5\n", "no known shape fits the columns q, a, kind"),
        ("a.jsonl.gz", gzip.compress(JSONL.encode())[:-12], "cannot read .*a.jsonl.gz"),
        ("a.parquet", "not parquet", "cannot read .*a.parquet"),
        ("a.xlsx", "", "no data in a known format"),
    ],
    ids=lambda value: value[-30:] if isinstance(value, str) and "\n" not in value else "",
)
def test_a_faulty_file_is_named_with_its_line(tmp_path, name, content, message):
    with pytest.raises(UserError, match=message):
        corpus(write(tmp_path / name, content))


@pytest.mark.parametrize("source", ["missing.jsonl", "no/such/folder", "/missing/*.csv"])
def test_a_missing_source(source):
    with pytest.raises(UserError, match="does not exist|holds no data"):
        corpus(source)


@pytest.mark.parametrize("streaming", [False, True])
def test_tables_and_datasets_objects(tmp_path, streaming):
    dataset = datasets.Dataset.from_list(ROWS)
    dataset.to_parquet(tmp_path / "rows.parquet", batch_size=2)
    dataset.save_to_disk(tmp_path / "saved", num_shards=2)
    datasets.DatasetDict(train=dataset, test=dataset.select([0])).save_to_disk(tmp_path / "splits")
    with pyarrow.ipc.new_file(tmp_path / "rows.arrow", dataset.data.schema) as file:
        file.write_table(dataset.data.table, max_chunksize=2)
    paths = [
        str(tmp_path / name)
        for name in ("rows.parquet", "rows.arrow", "saved", "saved/*.arrow", "splits")
    ]
    for source in (*paths, dataset, dataset.with_format("torch"), dataset.to_iterable_dataset(2)):
        assert first_epoch(source, streaming=streaming) == EXPECTED
        assert_reads_on_from_every_bookmark(source)


def test_a_datasets_transform_is_applied():
    shout = datasets.Dataset.from_list([{"text": "a"}]).with_transform(
        lambda batch: {"text": [text.upper() for text in batch["text"]]}
    )
    assert first_epoch(shout) == ["[A</s>]"]


def test_arrow_adds_no_nulls_to_tool_calls():
    rows = [{"calls": [{"arguments": {"city": "Oslo"}}]}, {"calls": [{"arguments": {"sum": "1"}}]}]
    (shard,) = shards_of(datasets.Dataset.from_list(rows))
    assert [row.fields for row in shard.rows(Bookmark())] == rows


def test_a_hub_name_is_passed_on_with_its_config_and_split(monkeypatch):
    asked = []

    def load_dataset(path, **where):
        asked.append((path, where["name"], where["split"]))
        return datasets.Dataset.from_list(ROWS)

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    options = {
        "dataset_config": "main",
        "dataset_train_split": "train[:5%]",
        "eval_dataset": "org/set",
    }
    assert first_epoch("org/set", **options) == EXPECTED
    assert asked == [("org/set", "main", "train[:5%]"), ("org/set", "main", "test")]


def test_folders_and_globs(tmp_path):
    for name, row in zip(("a/1.jsonl", "a/2.jsonl", "b/3.jsonl"), ROWS, strict=True):
        write(tmp_path / "all" / name, json.dumps(row))
    write(tmp_path / "all/README.md", "not data")
    write(tmp_path / "all/.cache/old.jsonl", "not data")
    assert first_epoch(str(tmp_path / "all")) == EXPECTED
    assert first_epoch(str(tmp_path / "all/a/*.jsonl")) == EXPECTED[:2]


@pytest.mark.parametrize("name", ["train-00.jsonl", "data.jsonl"])
def test_a_folder_of_splits_does_not_train_on_its_test_set(tmp_path, name):
    tiny.write_rows(tmp_path / name, ROWS[:2])
    write(tmp_path / "SOURCES.md", "not data")
    tiny.write_rows(tmp_path / "test.jsonl", ROWS[2:])
    opened = corpus(str(tmp_path), eval_dataset=str(tmp_path))
    assert (opened.shape.examples, len(opened.evaluation["eval"])) == (2, 1)


def test_hub_options_are_not_ignored_for_a_file(tmp_path):
    rows = tiny.write_rows(tmp_path / "train.jsonl", ROWS)
    with pytest.raises(UserError, match="--dataset_train_split is for a hub data set"):
        corpus(rows, dataset_train_split="validation")
    with pytest.raises(UserError, match="none of test"):
        corpus(rows, eval_dataset=str(tmp_path))


def test_a_long_text_file_is_one_document_read_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(lines, "_PIECE_CHARACTERS", 20)
    text = "".join(f"line {number}\n" for number in range(12)) + "x" * 50
    source = write(tmp_path / "book.txt", text)
    pieces = first_epoch(source)
    assert len(pieces) > 4
    assert "".join(piece[1:-1] for piece in pieces) == f"{text}</s>"
    assert_reads_on_from_every_bookmark(source)
