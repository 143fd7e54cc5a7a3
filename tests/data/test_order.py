"""Which examples make a step: epochs, mixes, held-out shares and streams."""

import itertools
import json
from collections import Counter
from dataclasses import asdict

import pytest

from dstrain.config.planning.facts import Position
from dstrain.data.encoders.language import LanguageEncoder
from tests.rig import tiny
from tests.rig.data import corpus, shown

STREAM = {"streaming": True, "shuffle": True, "shuffle_window": 4}


def numbered(path, count):
    return tiny.write_rows(path, [{"text": f"{path.stem}{number}"} for number in range(count)])


def steps(sampler, count, size=5, start=None):
    draws = list(itertools.islice(sampler.draws(start or Position(), size), count))
    return [[shown(example)[1:-5] for example in draw.examples] for draw in draws], draws


@pytest.fixture
def shards(tmp_path):
    return [
        numbered(tmp_path / f"{name}.jsonl", count)
        for name, count in zip("abc", (9, 1, 13), strict=True)
    ]


@pytest.mark.parametrize("options", [{"shuffle": True}, STREAM], ids=["cached", "streamed"])
def test_an_epoch_has_every_example_once_in_an_order_of_its_own(shards, options):
    texts, draws = steps(corpus(shards, **options).training, 10)
    assert list(map(len, texts)) == [5, 5, 5, 5, 3] * 2
    assert [(draw.epoch, draw.position.step) for draw in draws if draw.ends_epoch] == [
        (1, 5),
        (2, 10),
    ]
    first, second = (list(itertools.chain(*half)) for half in (texts[:5], texts[5:]))
    assert first != second
    assert len(set(first)) == len(set(second)) == 23
    assert steps(corpus(shards, **options).training, 10)[0] == texts
    assert steps(corpus(shards, **options, seed=1).training, 10)[0] != texts


def test_the_order_for_a_seed_never_changes(tmp_path):
    """Checkpoints store a place in this order."""
    rows = numbered(tmp_path / "a.jsonl", 8)
    assert (
        " ".join(steps(corpus(rows, shuffle=True).training, 1, 8)[0][0])
        == "a4 a3 a7 a6 a0 a1 a5 a2"
    )
    assert " ".join(steps(corpus(rows, **STREAM).training, 1, 8)[0][0]) == "a1 a3 a0 a2 a7 a5 a6 a4"


@pytest.mark.parametrize("weights", [(), (3, 1, 2)], ids=["joined", "weighted"])
@pytest.mark.parametrize("options", [{"shuffle": True}, STREAM], ids=["cached", "streamed"])
def test_any_position_goes_on_with_the_same_steps(shards, options, weights):
    sampler = corpus(shards, **options, dataset_weights=weights).training
    texts, draws = steps(sampler, 12)
    for done, draw in enumerate(draws, start=1):
        stored = Position(**json.loads(json.dumps(asdict(draw.position))))
        assert steps(sampler, 12 - done, start=stored)[0] == texts[done:]


def test_a_stream_resumes_by_reading_one_window_again(tmp_path, monkeypatch):
    sampler = corpus(numbered(tmp_path / "a.jsonl", 1000), **STREAM).training
    position = steps(sampler, 1, size=901)[1][0].position
    places, encode = [], LanguageEncoder.encode
    monkeypatch.setattr(
        LanguageEncoder,
        "encode",
        lambda self, rows: (places.extend(r.place for r in rows), encode(self, rows))[1],
    )
    steps(sampler, 1, size=1, start=position)
    assert [place.rpartition(" ")[2] for place in places] == ["901", "902", "903", "904"]


@pytest.mark.parametrize(
    "options", [{"shuffle": True}, {}, STREAM], ids=["shuffled", "in order", "streamed"]
)
def test_sources_are_mixed_by_weight_and_used_up_before_they_repeat(tmp_path, options):
    sources = [numbered(tmp_path / "a.jsonl", 10), numbered(tmp_path / "b.jsonl", 30)]
    texts, _ = steps(corpus(sources, dataset_weights="3,1", **options).training, 3, size=40)
    assert all(Counter(text[0] for text in step) == {"a": 30, "b": 10} for step in texts)
    uses = Counter(itertools.chain(*texts))
    assert {(text[0], count) for text, count in uses.items()} == {("a", 9), ("b", 1)}


def test_a_held_out_share_is_seeded_and_never_trained(tmp_path):
    rows = numbered(tmp_path / "a.jsonl", 50)

    def split(seed):
        opened = corpus(rows, validation_split=0.2, seed=seed)
        held = opened.evaluation["eval"]
        return set(steps(opened.training, 1, 50)[0][0]), {
            shown(held[n])[1:-5] for n in range(len(held))
        }

    trained, held = split(0)
    assert (len(trained), len(held), len(trained | held)) == (40, 10, 50)
    assert split(0)[1] == held != split(1)[1]
