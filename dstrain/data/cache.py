"""Tokenised examples on disk: made once, memory-mapped, and named after all that decides them."""

import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib.metadata import version
from pathlib import Path

import numpy as np
import xxhash
from filelock import FileLock
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from dstrain import messages
from dstrain.data.encoding import Encoded, Encoder
from dstrain.data.parallel import encode_in_parallel
from dstrain.data.rows import Example
from dstrain.data.sources import Source
from dstrain.errors import UserError
from dstrain.files import cache_folder, checksum, fingerprint, flush_to_disk, write_json

_ARRAYS = {"input_ids": np.int32, "labels": np.int32, "ends": np.int64}


@dataclass
class Summary:
    counts: Counter[str] = field(default_factory=Counter)
    longest: int = 0
    first_skipped: str | None = None
    fingerprint: str = ""  # of the examples themselves, so not of a file's name or encoding


class CachedExamples:
    def __init__(self, folder: Path) -> None:
        stored = json.loads((folder / "summary.json").read_text())
        self.summary = Summary(**stored | {"counts": Counter(stored["counts"])})
        counts = self.summary.counts
        sizes = {
            "input_ids": counts["tokens"],
            "labels": counts["tokens"],
            "ends": counts["examples"],
        }
        # Mapping raises if a file is shorter than the summary says.
        self._input_ids, self._labels, self._ends = (
            np.memmap(folder / name, dtype, "r", shape=sizes[name])
            if sizes[name]
            else np.zeros(0, dtype)
            for name, dtype in _ARRAYS.items()
        )

    def __len__(self) -> int:
        return len(self._ends)

    def __getitem__(self, index: int) -> Example:
        tokens = slice(self._ends[index - 1] if index else 0, self._ends[index])
        return Example(np.array(self._input_ids[tokens]), np.array(self._labels[tokens]))

    def lengths(self) -> NDArray[np.int64]:
        return np.diff(self._ends, prepend=0)


def cached_examples(source: Source, encoder: Encoder, workers: int) -> CachedExamples:
    root = cache_folder() / "data"
    key, is_reusable = _key(source, encoder)
    try:
        root.mkdir(parents=True, exist_ok=True)
        # Whoever loses the race for the lock finds the folder made.
        with FileLock(root / f"{key}.lock"):
            if is_reusable and (found := _open(root / key)) is not None:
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
            return CachedExamples(root / key)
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
    return fingerprint([content, encoder.fingerprint(), code, libraries, skipping]), all(content)


def _open(folder: Path) -> CachedExamples | None:
    try:
        return CachedExamples(folder)
    except (OSError, ValueError):
        return None


def _write(folder: Path, chunks: Iterable[Encoded]) -> None:
    summary, digest = Summary(), xxhash.xxh3_64()
    counts = summary.counts
    with ExitStack() as stack:
        files = {name: stack.enter_context((folder / name).open("wb")) for name in _ARRAYS}
        for chunk in chunks:
            counts.update(chunk.counts)
            summary.first_skipped = summary.first_skipped or chunk.first_skipped
            for example in chunk.examples:
                counts.update(examples=1, tokens=len(example), targets=example.num_targets)
                summary.longest = max(summary.longest, len(example))
                parts = (example.input_ids, example.labels, counts["tokens"])
                for (name, dtype), part in zip(_ARRAYS.items(), parts, strict=True):
                    content = np.asarray(part, dtype).tobytes()
                    files[name].write(content)
                    digest.update(content)
    for name in _ARRAYS:
        flush_to_disk(folder / name)
    summary.fingerprint = digest.hexdigest()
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
