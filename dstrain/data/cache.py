"""Tokenised examples on disk: made once, memory-mapped, and named after all that decides them."""

import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from dstrain import messages
from dstrain.data.classes import MOST_CLASSES
from dstrain.data.encoders.base import Encoded, Encoder
from dstrain.data.examples import Item, Labelled, unpacked
from dstrain.data.parallel import encode_in_parallel
from dstrain.data.sources import Source
from dstrain.errors import UserError
from dstrain.files import cache_folder, checksum, fingerprint, flush_to_disk, write_json

# Every example's arrays end to end; where each array ends; and each example's length.
_FILES = {"values": np.int32, "ends": np.int64, "lengths": np.int32}
_VALUES_SCANNED_AT_ONCE = 2**23


@dataclass
class Summary:
    counts: Counter[str] = field(default_factory=Counter)
    longest: int = 0
    first_skipped: str | None = None
    fingerprint: str = ""  # of the examples themselves, so not of a file's name or encoding
    labels: list[str] = field(default_factory=list)
    sizes: Counter[str] = field(default_factory=Counter)  # the numbers in each file


class CachedExamples:
    def __init__(self, folder: Path, kind: type[Item]) -> None:
        stored = json.loads((folder / "summary.json").read_text())
        counters = {name: Counter(stored[name]) for name in ("counts", "sizes")}
        self.summary, self._kind = Summary(**stored | counters), kind
        sizes = self.summary.sizes
        # Mapping raises if a file is shorter than the summary says.
        self._values, self._ends, self._lengths = (
            np.memmap(folder / name, dtype, "r", shape=sizes[name])
            if sizes[name]
            else np.zeros(0, dtype)
            for name, dtype in _FILES.items()
        )

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        parts = len(self._ends) // len(self)
        start = self._ends[index * parts - 1] if index else 0
        ends = np.array(self._ends[index * parts : (index + 1) * parts])
        values = np.array(self._values[start : ends[-1]])
        return self._kind.from_arrays(np.split(values, ends[:-1] - start))

    def lengths(self) -> NDArray[Any]:
        return self._lengths

    def distinct_values(self, arrays: Sequence[int]) -> set[int]:
        """Return what occurs in these arrays of any example, without building the examples."""
        parts, found = len(self._ends) // len(self), set()
        block = parts * max(1, _VALUES_SCANNED_AT_ONCE * len(self) // len(self._values))
        for first in range(0, len(self._ends), block):
            start, ends = self._ends[first - 1] if first else 0, self._ends[first : first + block]
            is_wanted = np.isin(np.arange(len(ends)) % parts, arrays)
            values = self._values[start : ends[-1]][is_wanted.repeat(np.diff(ends, prepend=start))]
            found.update(np.flatnonzero(np.bincount(values)).tolist())
        return found


def cached_examples(source: Source, encoder: Encoder, workers: int) -> CachedExamples:
    root = cache_folder() / "data"
    key, is_reusable = _key(source, encoder)
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Whoever loses the race for the lock finds the folder made.
        with FileLock(root / f"{key}.lock"):
            if is_reusable and (found := _open(root / key, encoder)) is not None:
                return found
            draft = root / f"{key}.partial"
            shutil.rmtree(draft, ignore_errors=True)
            draft.mkdir()
            try:
                _write(draft, _with_progress(encode_in_parallel(source.rows(), encoder, workers)))
                shutil.rmtree(root / key, ignore_errors=True)
                draft.rename(root / key)
            finally:
                shutil.rmtree(draft, ignore_errors=True)
            return CachedExamples(root / key, encoder.kind)
    except OSError as error:
        raise UserError(
            f"cannot write the data cache in {root}: {error.strerror}\n"
            "Point DSTRAIN_CACHE at a folder with room, or pass --streaming."
        ) from None


def _key(source: Source, encoder: Encoder) -> tuple[str, bool]:
    content = [shard.fingerprint(thorough=True) for shard in source.shards]
    code = [checksum(file) for file in sorted(Path(__file__).parent.rglob("*.py"))]
    libraries = [version(name) for name in ("transformers", "tokenizers")]
    # A skipped row is reported by its file's name.
    skipping = encoder.options.skip_bad_rows and source.name
    reading = [encoder.task, encoder.is_predicting, encoder.fingerprint(), skipping]
    return fingerprint([content, reading, code, libraries]), all(content)


def _open(folder: Path, encoder: Encoder) -> CachedExamples | None:
    try:
        return CachedExamples(folder, encoder.kind)
    except (OSError, ValueError):
        return None


def _write(folder: Path, chunks: Iterable[Encoded]) -> None:
    summary, digest = Summary(), xxhash.xxh3_64()
    counts, sizes = summary.counts, summary.sizes
    labels: set[str] = set()
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _FILES}
        for chunk in chunks:
            counts.update(chunk.counts)
            summary.first_skipped = summary.first_skipped or chunk.first_skipped
            for example in chunk.examples:
                tokens = sum(map(len, unpacked([example])))
                counts.update(examples=1, tokens=tokens, targets=example.num_targets)
                summary.longest = max(summary.longest, len(example))
                if isinstance(example, Labelled) and len(labels) <= MOST_CLASSES:
                    labels.add(example.label)
                for array in example.to_arrays():
                    files["values"].write(content := np.asarray(array, np.int32).tobytes())
                    digest.update(content)
                    sizes["values"] += len(array)
                    sizes["ends"] += 1
                    files["ends"].write(np.int64(sizes["values"]).tobytes())
                files["lengths"].write(np.int32(len(example)).tobytes())
                digest.update(np.int64(counts["tokens"]).tobytes())
    for name in _FILES:
        flush_to_disk(folder / name)
    sizes["lengths"] = counts["examples"]
    summary.fingerprint, summary.labels = digest.hexdigest(), sorted(labels)
    write_json(folder / "summary.json", vars(summary))


def _with_progress(chunks: Iterable[Encoded]) -> Iterator[Encoded]:
    columns = (TextColumn("Tokenising"), BarColumn(), TextColumn("{task.completed:,} rows"))
    is_shown = messages.is_speaking() and sys.stderr.isatty()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,  # no drawing thread may hold a lock when the workers are forked
        disable=not is_shown,
    ) as bar:
        task = bar.add_task("", total=None)
        for chunk in chunks:
            bar.update(task, advance=chunk.counts["rows"], refresh=True)
            yield chunk
