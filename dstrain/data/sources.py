"""Open the sources of rows: files, folders, globs, hub data sets and `datasets` objects."""

import contextlib
import glob
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from dstrain.config.source_entry import SourceEntry
from dstrain.core.errors import UserError, first_line
from dstrain.core.logs.messages import notice
from dstrain.data.dataset_shards import dataset_shards, is_stream, join_datasets, slice_dataset
from dstrain.data.file_shards import FORMATS, count_rows, format_of, slice_shards
from dstrain.data.file_shards import FileShard as FileShard
from dstrain.data.folders import choose_config, data_among, files_of_split, no_such_split
from dstrain.data.mapping import MappedShard, RowMapping, unmapped
from dstrain.data.rows import Bookmark, Row
from dstrain.data.split_slices import SplitSlice, parse_split


class Shard(Protocol):
    def rows(self, start: Bookmark) -> Iterator[Row]: ...

    def fingerprint(self, thorough: bool) -> str | None:
        """Return a hash that changes with the rows, or None if that would need reading them."""


@dataclass(frozen=True)
class Source:
    name: str  # with the slice and the limit, if it has them
    shards: Sequence[Shard]
    has_splits: bool = False  # whether the split that was asked for had an effect
    has_configs: bool = False  # whether the config did

    @property
    def files(self) -> list[FileShard]:
        return [one for one in map(unmapped, self.shards) if isinstance(one, FileShard)]

    def rows(self) -> Iterator[Row]:
        for shard in self.shards:
            yield from shard.rows(Bookmark())

    def check_unchanged(self) -> None:
        """Raise if one of its files has been written to since the source was opened."""
        for file in self.files:
            file.check_unchanged()

    @contextlib.contextmanager
    def unchanging(self) -> Iterator[None]:
        """Raise afterwards if a file has changed, since that is the true cause of any error."""
        try:
            yield
        except UserError:
            self.check_unchanged()
            raise
        self.check_unchanged()


@dataclass(frozen=True)
class SourceOpener:
    config: str | None
    streaming: bool
    is_row: Callable[[Any], bool]
    max_rows: int | None = None  # of each source
    ignored: tuple[str, ...] = ()  # columns
    line_column: str | None = None  # if set, each line of plain text is a row with this column
    may_reorder: bool = False  # whether the rows will be shuffled, so that their order is free

    def open_all(self, sources: Iterable[Any], split: str) -> list[Source]:
        """Open a run's sources. If some have splits, `split` applies only to those."""
        sources = list(sources)
        some_have_splits = any(map(_has_splits, sources))
        opened = []
        for source in sources:
            applies = not some_have_splits or _has_splits(source)
            opened.append(self.open(source, split if applies else "train"))
            if not applies and "[" in split and not (type(source) is dict and "split" in source):
                notice(f"{opened[-1].name} has no splits, so {split} does not apply to it")
        return opened

    def open(self, source: Any, split: str) -> Source:
        if type(source) is dict:
            return self._from_entry(SourceEntry(**source), split)
        if not isinstance(source, str):
            return self._from_datasets("the data set object", source, split)
        path = Path(source)
        if (path / "state.json").is_file() or (path / "dataset_dict.json").is_file():
            return self._from_datasets(source, _call_datasets("load_from_disk", source), split)
        if _is_hub_name(source):
            return self._loaded(source, self.config, split)
        if path.is_dir():
            config = choose_config(path, self.config)
            if config and config.needs_datasets:
                opened = self._loaded(source, config.name, split)
            else:
                files_of = config.files if config else partial(files_of_split, path)
                opened = self._from_files(source, files_of, parse_split(split), split)
            has_config = config is not None and config.name == self.config
            return replace(opened, has_splits=True, has_configs=has_config)
        if path.exists():
            files = [path]
        elif glob.has_magic(source):
            files = data_among(map(Path, glob.glob(source, recursive=True)))  # noqa: PTH207
        else:
            raise UserError(f"the data set {source} does not exist\nCheck the path.")
        return self._from_files(source, lambda _: files, _slices_of_one_split(source, split), split)

    def _from_entry(self, entry: SourceEntry, split: str) -> Source:
        mapping = RowMapping.of(entry)
        opener = replace(
            self,
            config=entry.config or self.config,
            is_row=mapping.is_row if mapping and entry.columns else self.is_row,
            max_rows=min(filter(None, (entry.max_samples, self.max_rows)), default=None),
        )
        split = entry.split or split
        if entry.loading_arguments:
            opened = opener._loaded(entry.path, opener.config, split, **entry.loading_arguments)
        else:
            opened = opener.open(entry.path, split)
        if entry.config and not opened.has_configs:
            raise UserError(f"{entry.path} has no config {entry.config}\nTake it out of its entry.")
        shards = [MappedShard(one, mapping) for one in opened.shards] if mapping else opened.shards
        # The run's own split and config have no effect where the entry has them.
        has_splits = opened.has_splits and not entry.split
        return Source(opened.name, shards, has_splits, opened.has_configs and not entry.config)

    def _from_files(
        self, name: str, files_of: Callable[[str], list[Path]], slices: list[SplitSlice], split: str
    ) -> Source:
        shards = []
        for part in slices:
            files = files_of(part.split)
            if not files or format_of(files[0]) not in FORMATS:
                raise UserError(
                    f"{name} holds no data in a known format\nA data file's name ends in "
                    f"{', '.join(FORMATS)}, and then .gz or .zst if compressed."
                )
            # A stream opens its files again all through the run, in whatever working directory.
            files = [file.absolute() for file in files] if self.streaming else files
            full = [FileShard(file, self.is_row, self.ignored, self.line_column) for file in files]
            shards += slice_shards(full, *part.bounds(partial(count_rows, full)))
        shards = slice_shards(shards, 0, self.max_rows)
        return Source(self._named(name, split), shards, has_splits="[" in split)

    def _loaded(self, source: str, config: str | None, split: str, **more: Any) -> Source:
        """Open a data set with `load_dataset`, which slices a split unless it streams it."""
        load = partial(
            _call_datasets, "load_dataset", source, name=config, streaming=self.streaming, **more
        )
        if self.streaming and "[" in split:
            parts = []
            for part in parse_split(split):
                stream = load(split=part.split)
                count = partial(_length, source, stream, part.split)
                parts.append(slice_dataset(stream, *part.bounds(count)))
            dataset = join_datasets(source, parts)
        else:
            dataset = load(split=split)
        return replace(self._sharded(source, dataset, split), has_splits=True, has_configs=True)

    def _from_datasets(self, name: str, dataset: Any, split: str) -> Source:
        has_splits = isinstance(dataset, Mapping)
        parts = []
        for part in parse_split(split) if has_splits else _slices_of_one_split(name, split):
            if has_splits and part.split not in dataset:
                raise no_such_split(name, part.split, dataset)
            full = dataset[part.split] if has_splits else dataset
            parts.append(slice_dataset(full, *part.bounds(partial(_length, name, full))))
        opened = self._sharded(name, join_datasets(name, parts), split)
        return replace(opened, has_splits=has_splits or "[" in split)

    def _sharded(self, source: str, dataset: Any, split: str) -> Source:
        name, first = self._named(source, split), slice_dataset(dataset, 0, self.max_rows)
        return Source(name, dataset_shards(name, first, self.ignored, self.may_reorder))

    def _named(self, source: str, split: str) -> str:
        """Return a name that says which rows are read, since a resume identifies a stream by it."""
        notes = [split] if "[" in split else []
        if self.max_rows:
            notes.append(f"--max_samples {self.max_rows}")
        return f"{source} ({', '.join(notes)})" if notes else source


def _is_hub_name(source: str) -> bool:
    path = Path(source)
    is_a_name = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", source) is not None
    return is_a_name and format_of(path) not in FORMATS and not path.exists()


def _has_splits(source: Any) -> bool:
    if type(source) is dict:
        return "split" not in source and _has_splits(source["path"])
    if not isinstance(source, str):
        return isinstance(source, Mapping)
    path = Path(source)
    return _is_hub_name(source) or (path.is_dir() and not (path / "state.json").is_file())


def _slices_of_one_split(name: str, split: str) -> list[SplitSlice]:
    """Parse `split` for a file or a lone data set, which a slice may call train or test."""
    slices = parse_split(split)
    if all(part.is_whole for part in slices):
        return slices[:1]
    if {part.split for part in slices} not in ({"train"}, {"test"}):
        raise UserError(
            f"{name} is a single split, so it has no {split}\n"
            "Slice it under the name train, such as train[:90%]."
        )
    return slices


def _length(name: str, dataset: Any, hub_split: str | None = None) -> int:
    """Return the number of rows. For a stream, only the card of a hub data set can tell."""
    if not is_stream(dataset):
        return len(dataset)
    splits = (hub_split and dataset.info.splits) or {}
    if hub_split in splits and splits[hub_split].num_examples:
        return int(splits[hub_split].num_examples)
    raise UserError(
        f"{name} is a stream whose length is not known, so it cannot be sliced by percent or from "
        "its end\nGive rows from the start, such as train[:1000]."
    )


def _call_datasets(function: str, source: str, **arguments: Any) -> Any:
    import datasets  # It is slow to import, and local files do without it.

    try:
        return getattr(datasets, function)(source, **arguments)
    except Exception as error:  # Its errors have no common base class.
        raise UserError(
            f"{source} is not a file, and cannot be loaded as a data set: {first_line(error)}\n"
            "Check the path or the hub name, --dataset_config, and --dataset_train_split."
        ) from None
