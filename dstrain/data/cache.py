"""Cache tokenised examples in memory-mapped files, keyed by everything that decides them."""

import json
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

from dstrain.core import files
from dstrain.core.errors import UserError
from dstrain.core.logs import messages
from dstrain.data.classes import MOST_CLASSES
from dstrain.data.counts import count_images
from dstrain.data.encoders.base import Encoded, Encoder
from dstrain.data.examples import Item, unpacked
from dstrain.data.images import references
from dstrain.data.images.rows import stamp_of
from dstrain.data.parallel import encode_in_parallel
from dstrain.data.pruning import mark_in_use, prune_cache
from dstrain.data.sources import Source

# The files hold all the arrays concatenated, the end offset of each, and each example's length.
# An example's last array refers to its images.
_FILES = {"values": np.int32, "ends": np.int64, "lengths": np.int32}
_VALUES_SCANNED_AT_ONCE = 2**23
_SUMMARY = "summary.json"
_IMAGE_FILES = "image_files"  # Each line has the path, the size and the time of an image's file.


@dataclass
class Summary:
    counts: Counter[str] = field(default_factory=Counter)
    longest: int = 0
    first_skipped: str | None = None
    fingerprint: str = ""  # It covers the examples, not a file's name or encoding.
    labels: list[str] = field(default_factory=list)
    files: dict[str, Any] = field(default_factory=dict)  # each one's size and checksum


class CachedExamples:
    def __init__(self, folder: Path, kind: type[Item]) -> None:
        """Open a cache entry and verify all of it. Raise OSError or ValueError if it is damaged."""
        stored = json.loads((folder / _SUMMARY).read_bytes())
        if not (isinstance(stored, dict) and files.is_intact(stored)):
            raise ValueError(f"{_SUMMARY} does not match its checksum")
        summary = stored["summary"]
        self.summary = Summary(**summary | {"counts": Counter(summary["counts"])})
        self._kind = kind
        self._values, self._ends, self._lengths = (
            _mapped(folder / name, dtype, self.summary.files[name])
            for name, dtype in _FILES.items()
        )
        with (folder / _IMAGE_FILES).open("rb") as lines:
            if damage := files.damage_to(folder / _IMAGE_FILES, self.summary.files[_IMAGE_FILES]):
                raise ValueError(f"{_IMAGE_FILES} {damage}")
            self.is_current = all(stamp_of(path) == was for path, was in map(json.loads, lines))

    def __len__(self) -> int:
        return len(self._lengths)

    def __getitem__(self, index: int) -> Any:
        if not 0 <= index < len(self):
            raise IndexError(index)
        parts = len(self._ends) // len(self)
        start = self._ends[index * parts - 1] if index else 0
        ends = np.array(self._ends[index * parts : (index + 1) * parts])
        values = np.array(self._values[start : ends[-1]])
        *arrays, images = np.split(values, ends[:-1] - start)
        example = self._kind.from_arrays(arrays)
        return example.with_images(references.from_array(images)) if len(images) else example

    def lengths(self) -> NDArray[Any]:
        return self._lengths

    def distinct_values(self, arrays: Sequence[int]) -> set[int]:
        """Return the values in these arrays of any example, without building the examples."""
        parts, found = len(self._ends) // len(self), set()
        block = parts * max(1, _VALUES_SCANNED_AT_ONCE * len(self) // len(self._values))
        for first in range(0, len(self._ends), block):
            start, ends = self._ends[first - 1] if first else 0, self._ends[first : first + block]
            is_wanted = np.isin(np.arange(len(ends)) % parts, arrays)
            values = self._values[start : ends[-1]][is_wanted.repeat(np.diff(ends, prepend=start))]
            found.update(np.flatnonzero(np.bincount(values[values >= 0])).tolist())
        return found


def _mapped(path: Path, dtype: Any, described: dict[str, Any]) -> NDArray[Any]:
    with path.open("rb") as file:
        mark_in_use(file)
        if damage := files.damage_to(path, described):
            raise ValueError(f"{path.name} {damage}")
        return np.memmap(file, dtype, "r") if described["bytes"] else np.zeros(0, dtype)


def cached_examples(source: Source, encoder: Encoder, workers: int) -> CachedExamples:
    key, is_reusable = _key(source, encoder)
    folder = files.cache_folder() / "data" / key
    # Try without the lock first, so that the ranks of a node verify the entry in parallel.
    if is_reusable and (found := _open(folder, encoder)) is not None and found.is_current:
        source.check_unchanged()
        return found
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        prune_cache()
        # A process that loses the race for the lock finds the entry already written.
        with FileLock(folder.with_suffix(".lock")):
            if is_reusable and folder.exists():
                if (found := _open(folder, encoder)) is not None and found.is_current:
                    return found
                why = f"its cache {folder} is damaged" if found is None else "an image has changed"
                messages.notice(f"{source.name} is tokenised again: {why}")
            _make(folder, source, encoder, workers)
            return CachedExamples(folder, encoder.kind)
    except OSError as error:
        raise UserError(
            f"cannot write the data cache in {folder.parent}: {error.strerror}\n"
            "Point DSTRAIN_CACHE at a folder with free space, or pass --streaming."
        ) from None


def _make(folder: Path, source: Source, encoder: Encoder, workers: int) -> None:
    partial = folder.with_suffix(".partial")
    files.remove(partial)
    partial.mkdir()
    try:
        with source.unchanging():
            _write(partial, _with_progress(encode_in_parallel(source.rows(), encoder, workers)))
        files.remove(folder)
        partial.rename(folder)
    finally:
        files.remove(partial)


def _key(source: Source, encoder: Encoder) -> tuple[str, bool]:
    content = [shard.fingerprint(thorough=True) for shard in source.shards]
    code = [files.checksum(file) for file in sorted(Path(__file__).parent.rglob("*.py"))]
    libraries = [version(name) for name in ("transformers", "tokenizers")]
    # A skipped row is reported by its file's name.
    skipping = encoder.options.skip_bad_rows and source.name
    reading = [type(encoder).__qualname__, encoder.is_predicting, encoder.fingerprint(), skipping]
    if encoder.processor:  # The same rows in another folder name other images.
        paths = [file.path for file in source.files] or [Path("rows")]
        reading += [encoder.processor.fingerprint(), [str(one.absolute().parent) for one in paths]]
    return files.fingerprint([content, reading, code, libraries]), all(content)


def _open(folder: Path, encoder: Encoder) -> CachedExamples | None:
    try:
        return CachedExamples(folder, encoder.kind)
    except (OSError, ValueError, RecursionError):
        return None


def _write(folder: Path, chunks: Iterable[Encoded]) -> None:
    summary, digest = Summary(), xxhash.xxh3_64()
    counts, end = summary.counts, 0
    labels: set[str] = set()
    names = (*_FILES, _IMAGE_FILES)
    with ExitStack() as stack:
        outputs = {name: stack.enter_context((folder / name).open("wb")) for name in names}
        for chunk in chunks:
            counts.update(chunk.counts)
            summary.first_skipped = summary.first_skipped or chunk.first_skipped
            for stamped in chunk.image_files.items():
                outputs[_IMAGE_FILES].write(json.dumps(stamped).encode() + b"\n")
            for example in chunk.examples:
                tokens = sum(map(len, unpacked([example])))
                counts.update(examples=1, tokens=tokens, targets=example.num_targets)
                summary.longest = max(summary.longest, len(example))
                if example.label and len(labels) <= MOST_CLASSES:
                    labels.add(example.label)
                count_images(example, counts)
                images = references.to_array(example.images)
                for array in (*example.to_arrays(), images):
                    outputs["values"].write(content := np.asarray(array, np.int32).tobytes())
                    if array is not images:  # The tokens have their content, without their paths.
                        digest.update(content)
                    outputs["ends"].write(np.int64(end := end + len(array)).tobytes())
                outputs["lengths"].write(np.int32(len(example)).tobytes())
                digest.update(np.int64(counts["tokens"]).tobytes())
    for name in names:
        files.flush_to_disk(folder / name)
        summary.files[name] = files.describe_file(folder / name)
    summary.fingerprint, summary.labels = digest.hexdigest(), sorted(labels)
    files.write_json(folder / _SUMMARY, files.sealed({"summary": vars(summary)}))


def _with_progress(chunks: Iterable[Encoded]) -> Iterator[Encoded]:
    columns = (TextColumn("Tokenising"), BarColumn(), TextColumn("{task.completed:,} rows"))
    is_shown = messages.is_speaking() and sys.stderr.isatty()
    with Progress(
        *columns,
        TimeElapsedColumn(),
        console=Console(stderr=True),
        transient=True,
        auto_refresh=False,  # No drawing thread may hold a lock when the workers are forked.
        disable=not is_shown,
    ) as bar:
        task = bar.add_task("", total=None)
        for chunk in chunks:
            bar.update(task, advance=chunk.counts["rows"], refresh=True)
            yield chunk
