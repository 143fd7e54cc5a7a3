import os
import random
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dstrain import UserError
from dstrain.data import cache, parallel
from tests.rig import damage, tiny
from tests.rig.data import corpus, first_epoch


@pytest.fixture
def writes(tmp_path, monkeypatch):
    """Return the folders that were tokenised into, in a cache of the test's own."""
    monkeypatch.setenv("DSTRAIN_CACHE", str(tmp_path / "cache"))
    folders, write = [], cache._write
    monkeypatch.setattr(
        cache, "_write", lambda folder, chunks: (folders.append(folder), write(folder, chunks))
    )
    return folders


def test_racing_jobs_tokenise_once(tmp_path, writes):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(200))
    with ThreadPoolExecutor(4) as jobs:
        fingerprints = set(
            jobs.map(lambda _: corpus(rows, tiny.byte_tokenizer()).fingerprint, range(4))
        )
    assert (len(writes), len(fingerprints)) == (1, 1)


def test_the_cache_is_never_stale(tmp_path, writes):
    rows = tmp_path / "rows.jsonl"
    tiny.write_rows(rows, [{"prompt": "a", "completion": "b"}])
    assert first_epoch(str(rows)) == ["a[b</s>]"]
    times = rows.stat()
    tiny.write_rows(rows, [{"prompt": "a", "completion": "c"}])
    os.utime(rows, ns=(times.st_atime_ns, times.st_mtime_ns))
    assert first_epoch(str(rows)) == ["a[c</s>]"]
    assert first_epoch(str(rows), train_on="all") == ["[ac</s>]"]
    assert first_epoch(str(rows), max_length=2) == ["a[c]"]
    assert first_epoch(str(rows), tiny.byte_tokenizer(eos="<end>")) == ["a[c<end>]"]
    assert first_epoch(str(rows), seed=1, packing=False) == ["a[c</s>]"]
    assert len(writes) == 5


@pytest.mark.parametrize("name", ["values", "ends", "lengths", "summary.json"])
@pytest.mark.parametrize("kind", damage.KINDS)
def test_a_damaged_cache_is_made_again(tmp_path, writes, capsys, name, kind):
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(5))
    expected = first_epoch(rows)
    damage.inflict(kind, next(tmp_path.glob(f"cache/data/*/{name}")), random.Random(1))
    assert first_epoch(rows) == expected
    assert len(writes) == 2
    assert "is tokenised again" in capsys.readouterr().err


def test_a_file_that_changes_while_it_is_tokenised_is_not_cached(tmp_path, writes, monkeypatch):
    file, write = tmp_path / "rows.jsonl", cache._write
    rows = tiny.write_rows(file, [{"text": "old"}])

    def rewriting(folder, chunks):
        tiny.write_rows(file, [{"text": "newer"}])
        write(folder, chunks)

    with monkeypatch.context() as patch, pytest.raises(UserError, match="changed while it was"):
        patch.setattr(cache, "_write", rewriting)
        first_epoch(rows)
    tiny.write_rows(file, [{"text": "old"}])
    assert first_epoch(rows) == ["[old</s>]"]


def test_old_and_surplus_entries_are_pruned_unless_in_use(tmp_path, writes, monkeypatch):
    def entry(text, days_unused=0):
        opened = corpus(tiny.write_rows(tmp_path / "rows.jsonl", [{"text": text * 1000}]))
        os.utime(folder := writes[-1].with_suffix(""), (0, time.time() - days_unused * 86400))
        return folder, opened

    (in_use, _reader), old, recent = entry("a", 40), entry("b", 31)[0], entry("c", 2)[0]
    newer = entry("d", 1)[0]
    assert [one.exists() for one in (in_use, old, recent, newer)] == [True, False, True, True]
    monkeypatch.setenv("DSTRAIN_CACHE_LIMIT", "20KB")
    entry("e")
    assert [one.exists() for one in (in_use, recent, newer)] == [True, False, True]
    monkeypatch.setenv("DSTRAIN_CACHE_LIMIT", "plenty")
    with pytest.raises(UserError, match="DSTRAIN_CACHE_LIMIT is plenty"):
        entry("f")


def test_several_processes_give_the_same_examples_and_errors(tmp_path, writes, monkeypatch):
    monkeypatch.setattr(parallel, "_CHUNK_ROWS", 3)
    rows = tiny.write_rows(tmp_path / "rows.jsonl", tiny.pairs(100))
    in_parallel = corpus(rows, dataset_num_proc=3).fingerprint
    monkeypatch.setenv("DSTRAIN_CACHE", str(tmp_path / "other"))
    assert corpus(rows, dataset_num_proc=1).fingerprint == in_parallel
    assert len(writes) == 2
    with pytest.raises(UserError, match="line 91: no known shape"):
        corpus(
            tiny.write_rows(tmp_path / "bad.jsonl", [*tiny.pairs(90), {}, {}]), dataset_num_proc=3
        )
