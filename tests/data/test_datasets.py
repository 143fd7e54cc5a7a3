"""A source gives the rows that the `datasets` library gives, whole or sliced."""

import itertools
import json

import datasets
import datasets.distributed
import pytest

from dstrain import RunConfig, UserError
from dstrain.config.planning.facts import Position
from dstrain.data.shapes import Recogniser
from dstrain.data.sources import SourceOpener
from tests.data.test_sources import write
from tests.rig import tiny
from tests.rig.data import corpus, first_epoch, shown

ROWS = [{"text": f"r{number}"} for number in range(30)]


def fields_of(source, split="train", config=None, **more):
    opener = SourceOpener(config, False, Recogniser(RunConfig()).is_row, **more)
    return [row.fields for row in opener.open(source, split).rows()]


def as_shown(rows):
    return [f"[{row['text']}</s>]" for row in rows]


def stream(rows=ROWS, shards=3):
    return datasets.Dataset.from_list(rows).to_iterable_dataset(shards)


def assert_resumes_after_every_step(source, **options):
    def steps(start):
        draws = corpus(source, streaming=True, **options).training.draws(start, 7)
        return ((list(map(shown, draw.examples)), draw.position) for draw in draws)

    whole = list(itertools.islice(steps(Position()), 6))
    for (_, position), following in itertools.pairwise(whole):
        assert next(steps(position)) == following


@pytest.mark.skipif(not hasattr(datasets, "Json"), reason="this datasets has no Json feature")
def test_json_features_are_decoded_and_keep_their_nulls(tmp_path):
    rows = [
        {"turns": [{"content": "a\n"}, {"content": [{"text": "b"}]}], "tools": [{"default": None}]},
        {"turns": [{"content": {"city": None}}], "tools": None},
    ]
    turns, tools = datasets.List({"content": datasets.Json()}), datasets.Json()
    dataset = datasets.Dataset.from_list(rows, datasets.Features(turns=turns, tools=tools))
    dataset.to_parquet(tmp_path / "rows.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    paths = [str(tmp_path / name) for name in ("rows.parquet", "saved", "saved/*.arrow")]
    for source in (*paths, dataset, dataset.to_iterable_dataset(2)):
        assert fields_of(source) == rows


def test_a_column_of_sound_is_named_without_being_decoded():
    sounds = [{"messages": [], "audio": {"bytes": b"RIFF", "path": None}}]
    dataset = datasets.Dataset.from_list(sounds).cast_column("audio", datasets.Audio())
    with pytest.raises(UserError, match="the column audio holds media"):
        corpus(dataset)


def at_epoch(dataset, epoch):
    dataset.set_epoch(epoch)
    return dataset


STREAMS = {
    "skip": lambda: stream().skip(8),
    "take": lambda: stream().take(13),
    "shuffle": lambda: stream().shuffle(seed=1, buffer_size=5),
    "shuffle and skip": lambda: at_epoch(stream().shuffle(seed=1, buffer_size=5).skip(9), 2),
    "filter": lambda: stream().filter(lambda row: row["text"] > "r15"),
    "filter by index": lambda: stream().filter(lambda _, index: index > 7, with_indices=True),
    "skip under a map": lambda: stream().skip(8).map(lambda row: {"text": row["text"] * 2}),
    "interleave": lambda: datasets.interleave_datasets(
        [stream(ROWS[:9]), stream(ROWS[9:])], probabilities=[0.3, 0.7], seed=0
    ),
    "concatenate": lambda: datasets.concatenate_datasets([stream().take(4), stream().skip(25)]),
}


@pytest.mark.parametrize("kind", STREAMS)
def test_a_stream_keeps_its_steps(kind):
    source = STREAMS[kind]()
    expected = as_shown(source)
    assert first_epoch(source) == first_epoch(source, streaming=True) == expected
    assert sorted(first_epoch(source, streaming=True, shuffle=True)) == sorted(expected)
    assert_resumes_after_every_step(source, shuffle=True, shuffle_window=4)


def test_a_stream_stays_in_shards_where_that_gives_the_same_rows():
    for kind, count in {"filter": 3, "shuffle": stream().shuffle(seed=1).num_shards}.items():
        streams = corpus(STREAMS[kind](), streaming=True, shuffle=True).training.streams
        assert len(streams[0].source.shards) == count


def test_a_stream_that_differs_between_processes_has_another_fingerprint_in_each(capsys):
    def fingerprints(make):
        return {corpus(make(rank), streaming=True).fingerprint for rank in range(2)}

    assert len(fingerprints(lambda _: stream().shuffle(seed=3))) == 1
    assert len(fingerprints(lambda _: stream().shuffle())) == 2
    assert "without a seed" in capsys.readouterr().err
    by_node = datasets.distributed.split_dataset_by_node
    assert len(fingerprints(lambda rank: by_node(stream(), rank, 2))) == 2
    assert "split_dataset_by_node" in capsys.readouterr().err


CARD = """---
configs:
- config_name: main
  data_files:
  - {split: train, path: [main/b*, main/a*]}
  - {split: test, path: main/train-like.jsonl}
- config_name: other
  data_dir: other
---
A model-written card.
"""


@pytest.fixture
def download(tmp_path):
    names = ("main/a", "main/b", "main/train-like", "other/train", "other/test")
    for number, name in enumerate(names):
        rows = ROWS[6 * number : 6 * number + 6]
        write(tmp_path / f"copy/{name}.jsonl", "\n".join(map(json.dumps, rows)))
    write(tmp_path / "copy/README.md", CARD)
    return tmp_path / "copy"


def test_a_downloaded_copy_gives_one_config_and_its_slices(download, tmp_path):
    splits = ("train", "test", "train[:25%]", "train[3:-2]+test[50%:]", "test+train[7:99]")
    for config, split in itertools.product(("main", "other"), splits):
        loaded = datasets.load_dataset(str(download), config, split=split, cache_dir=tmp_path / "c")
        assert fields_of(str(download), split, config) == list(loaded)
    assert first_epoch(str(download), dataset_config="other") == as_shown(ROWS[18:24])


def test_a_config_must_be_chosen_unless_the_copy_does(download, capsys):
    with pytest.raises(UserError, match="has the configs main, other\nChoose one with --dataset_c"):
        corpus(str(download))
    with pytest.raises(UserError, match="has no config mian; did you mean main"):
        corpus(str(download), dataset_config="mian")
    with pytest.raises(UserError, match="has no split dev; it has train, test"):
        corpus(str(download), dataset_config="main", dataset_train_split="dev")
    write(download / "README.md", CARD.replace("data_dir: other", "data_dir: other\n  default: on"))
    assert fields_of(str(download)) == ROWS[18:24]
    write(download / "README.md", CARD.replace("data_dir: other", "data_dir: not_downloaded"))
    assert fields_of(str(download)) == ROWS[6:12] + ROWS[:6]
    assert "only main is read" in capsys.readouterr().err


def test_a_config_that_says_how_to_parse_is_left_to_datasets(tmp_path):
    write(tmp_path / "rows.csv", "a\nb\n")
    config = "{config_name: default, data_files: rows.csv, column_names: [text]}"
    write(tmp_path / "README.md", f"---\nconfigs:\n- {config}\n---\n")
    assert first_epoch(str(tmp_path), streaming=True) == ["[a</s>]", "[b</s>]"]


SLICES = {
    "train[:10%]": ROWS[:3],
    "train[8:23]": ROWS[8:23],
    "train[12:]": ROWS[12:],
    "test[-4:]": ROWS[-4:],
    "train[20:]+train[:2]": ROWS[20:] + ROWS[:2],
    "train[9:3]": [],
}


@pytest.mark.parametrize("kind", ["jsonl", "json", "csv", "parquet", "object"])
def test_slices_and_max_samples_across_files(tmp_path, kind):
    source = datasets.Dataset.from_list(ROWS)
    if kind != "object":
        for number in range(3):
            part, path = source.shard(3, number), tmp_path / f"{number}.{kind}"
            save = {"jsonl": part.to_json, "csv": part.to_csv, "parquet": part.to_parquet}
            save.get(kind, lambda path, part=part: write(path, json.dumps(list(part))))(path)
        source = str(tmp_path / f"*.{kind}")
    for split, rows in SLICES.items():
        assert fields_of(source, split) == rows
        assert fields_of(source, split, max_rows=11) == rows[:11]
    options = {"dataset_train_split": "train[8:]", "max_samples": 15}
    assert first_epoch(source, **options) == as_shown(ROWS[8:23])
    assert first_epoch(source, max_samples=2) == as_shown(ROWS[:2])  # not the last one's cache
    assert_resumes_after_every_step(source, shuffle=True, shuffle_window=4, **options)


def test_a_hub_stream_is_sliced_by_the_length_on_its_card(monkeypatch):
    def load_dataset(path, split, **_):
        loaded = stream()
        loaded.info.splits = datasets.SplitDict(train=datasets.SplitInfo("train", num_examples=30))
        return loaded

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    options = {"streaming": True, "dataset_train_split": "train[90%:]+test[:9]", "max_samples": 5}
    assert first_epoch("org/set", **options) == as_shown(ROWS[27:] + ROWS[:2])
    other = options | {"dataset_train_split": "train[80%:]+test[:9]"}
    assert corpus("org/set", **options).fingerprint != corpus("org/set", **other).fingerprint
    with pytest.raises(UserError, match="length is not known"):
        corpus("org/set", streaming=True, dataset_train_split="test[:5%]")


def test_one_text_file_is_sliced_by_lines_for_training_and_evaluation(tmp_path):
    book = write(tmp_path / "book.txt", "a\nb\n\nc\nd")
    slices = {"dataset_train_split": "train[:60%]", "dataset_test_split": "train[60%:]"}
    assert first_epoch(book, eval_dataset=book, **slices) == ["[a\nb\n\n</s>]"]
    (held_out,) = corpus(book, eval_dataset=book, **slices).evaluation["eval"]
    assert shown(held_out) == "[c\nd</s>]"


def test_max_samples_limits_each_source_and_reads_no_further(tmp_path):
    damaged = write(tmp_path / "a.csv", 'text\nr0\nr1\n"never closed')
    rows = tiny.write_rows(tmp_path / "b.jsonl", ROWS)
    assert first_epoch([damaged, rows], max_samples=2) == as_shown(ROWS[:2] * 2)
    assert len(corpus(rows, eval_dataset=rows, max_samples=2).evaluation["eval"]) == 2


def test_beside_a_source_with_splits_a_file_is_read_whole(tmp_path, capsys):
    splits = datasets.DatasetDict(train=datasets.Dataset.from_list(ROWS))
    rows = tiny.write_rows(tmp_path / "rows.jsonl", ROWS[:3])
    assert first_epoch([splits, rows], dataset_train_split="train[:1]") == as_shown(
        ROWS[:1] + ROWS[:3]
    )
    assert "train[:1] does not apply to it" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("split", "error"),
    [
        *((split, "cannot read the split") for split in ("train[:0.5%]", "train[:200%]", "a[1]")),
        ("train[:1]+test[:1]", "is a single split"),
        ("train+test", "--dataset_train_split is for a hub data set or a folder"),
        ("train[50:]", r"\(train\[50:\]\) is empty"),
    ],
)
def test_a_bad_split_is_named(tmp_path, split, error):
    with pytest.raises(UserError, match=error):
        corpus(tiny.write_rows(tmp_path / "rows.jsonl", ROWS), dataset_train_split=split)
