"""Where rows come from: files, folders, globs, the hub, or `datasets` objects."""

import glob
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

from dstrain.data.formats.delimited import delimited_rows
from dstrain.data.formats.json_rows import json_rows
from dstrain.data.formats.lines import COMPRESSED, text_rows
from dstrain.data.formats.tables import arrow_rows, dataset_rows, parquet_rows
from dstrain.data.rows import Bookmark, Row
from dstrain.errors import UserError, first_line
from dstrain.files import checksum, sampled_checksum
from dstrain.messages import notice

_JSON, _DELIMITED, _TEXT = (
    (".jsonl", ".json", ".ndjson"),
    (".csv", ".tsv"),
    (".txt", ".text", ".md"),
)
_FORMATS = (*_JSON, *_DELIMITED, *_TEXT, ".parquet", ".arrow")
_HELD_OUT = "test|validation|valid|val|dev|eval"
_NOT_DATA = re.compile(r"(readme|license|licence|notice|dataset_infos?)\b", re.IGNORECASE)


class Shard(Protocol):
    def rows(self, start: Bookmark) -> Iterator[Row]: ...

    def fingerprint(self, thorough: bool) -> str | None:
        """Changes when the rows do; None if that cannot be known without reading them."""


@dataclass(frozen=True)
class Source:
    name: str
    shards: list[Shard]
    has_splits: bool = False
    has_configs: bool = False

    def rows(self) -> Iterator[Row]:
        for shard in self.shards:
            yield from shard.rows(Bookmark())


@dataclass(frozen=True)
class FileShard:
    path: Path
    is_row: Callable[[Any], bool]  # tells a header from a title, and a row from a wrapper

    def rows(self, start: Bookmark) -> Iterator[Row]:
        kind = _format_of(self.path)
        if kind in _JSON:
            return json_rows(self.path, start, self.is_row)
        if kind in _DELIMITED:
            return delimited_rows(self.path, start, self.is_row)
        reader = {".parquet": parquet_rows, ".arrow": arrow_rows}.get(kind, text_rows)
        return reader(self.path, start)

    def fingerprint(self, thorough: bool) -> str:
        try:
            content = checksum(self.path) if thorough else sampled_checksum(self.path, samples=4)
        except OSError as error:
            raise UserError(f"cannot read {self.path}: {error.strerror}\nCheck the file.") from None
        return _format_of(self.path) + content


@dataclass(frozen=True)
class DatasetShard:
    name: str
    dataset: Any

    def rows(self, start: Bookmark) -> Iterator[Row]:
        return dataset_rows(self.name, self.dataset, start)

    def fingerprint(self, thorough: bool) -> str | None:
        return getattr(self.dataset, "_fingerprint", None) if thorough else None


@dataclass(frozen=True)
class SourceOpener:
    config: str | None
    streaming: bool
    is_row: Callable[[Any], bool]

    def open(self, source: Any, split: str) -> Source:
        if not isinstance(source, str):
            return _from_datasets("the data set object", source, split)
        path = Path(source)
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            return _from_datasets(source, _call_datasets("load_from_disk", source), split)
        if path.is_dir():
            files = _files_of_split(path, split)
        elif path.exists():
            files = [path]
        elif glob.has_magic(source):
            files = _data_among(map(Path, glob.glob(source, recursive=True)))  # noqa: PTH207
        elif _format_of(path) not in _FORMATS and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source):
            where = {"name": self.config, "split": split, "streaming": self.streaming}
            shards = _shards_of(source, _call_datasets("load_dataset", source, **where))
            return Source(source, shards, has_splits=True, has_configs=True)
        else:
            raise UserError(f"the data set {source} does not exist\nCheck the path.")
        if not files or _format_of(files[0]) not in _FORMATS:
            raise UserError(
                f"{source} holds no data in a known format\n"
                f"A data file's name ends in {', '.join(_FORMATS)}, and then .gz or .zst if packed."
            )
        return Source(source, [FileShard(file, self.is_row) for file in files], path.is_dir())


def _format_of(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def _data_among(paths: Iterable[Path]) -> list[Path]:
    """Beside files of rows, a README or any Markdown is taken for a note."""
    files = [path for path in sorted(paths) if path.is_file() and _format_of(path) in _FORMATS]
    files = [file for file in files if not _NOT_DATA.match(file.name)]
    has_rows = any(_format_of(file) not in _TEXT for file in files)
    return [file for file in files if not (has_rows and _format_of(file) == ".md")]


def _files_of_split(folder: Path, split: str) -> list[Path]:
    """The files named after the split; failing that, those that are not of another."""
    names = [file.relative_to(folder).as_posix() for file in _data_among(folder.rglob("*"))]
    names = [name for name in names if "/." not in f"/{name}"]

    def named_after(words: str) -> list[str]:
        return [name for name in names if re.search(rf"(^|[/_.-])({words})[/_.\d-]", name, re.I)]

    chosen = named_after(re.escape(split))
    if not chosen and split == "train":
        held_out = named_after(_HELD_OUT)
        chosen = [name for name in names if name not in held_out]
    elif not chosen and split == "test" and not named_after("train"):
        chosen = named_after(_HELD_OUT) or names
    if names and not chosen:
        raise UserError(
            f"{folder} has data files, but none of {split}\n"
            "Name the files, or set --dataset_train_split or --dataset_test_split."
        )
    if len(chosen) < len(names):
        notice(f"{folder}: {len(chosen)} of {len(names)} files are read as the {split} split")
    return [folder / name for name in chosen]


def _call_datasets(function: str, source: str, **arguments: Any) -> Any:
    import datasets  # slow to import, and local files do without it

    try:
        return getattr(datasets, function)(source, **arguments)
    except Exception as error:  # its errors have no common base
        raise UserError(
            f"{source} is not a file, and cannot be loaded as a data set: {first_line(error)}\n"
            "Check the path or the hub name, --dataset_config, and --dataset_train_split."
        ) from None


def _from_datasets(name: str, dataset: Any, split: str) -> Source:
    if has_splits := isinstance(dataset, Mapping):
        if split not in dataset:
            raise UserError(
                f"{name} has no split {split}; it has {', '.join(dataset)}\n"
                "Set --dataset_train_split or --dataset_test_split."
            )
        dataset = dataset[split]
    return Source(name, _shards_of(name, dataset), has_splits)


def _shards_of(name: str, dataset: Any) -> list[Shard]:
    count = getattr(dataset, "num_shards", 1)
    parts = [dataset.shard(count, index) for index in range(count)] if count > 1 else [dataset]
    return [DatasetShard(name, part) for part in parts]
