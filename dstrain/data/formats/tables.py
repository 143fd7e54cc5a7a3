"""Parquet files, Arrow files and `datasets` objects."""

import itertools
import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import pyarrow
import pyarrow.parquet

from dstrain.data.rows import Bookmark, Row
from dstrain.errors import UserError, first_line

_BATCH_ROWS = 1000


def parquet_rows(path: Path, start: Bookmark) -> Iterator[Row]:
    def records() -> Iterator[dict[str, Any]]:
        file, behind = pyarrow.parquet.ParquetFile(path), start.line
        for group in range(file.num_row_groups):
            size = file.metadata.row_group(group).num_rows
            if behind < size:
                batches = file.iter_batches(_BATCH_ROWS, [group])
                yield from _with_class_names(_from_batches(batches, behind), file.schema_arrow)
            behind = max(0, behind - size)

    return _numbered(str(path), records(), start)


def arrow_rows(path: Path, start: Bookmark) -> Iterator[Row]:
    def records() -> Iterator[dict[str, Any]]:
        source = pyarrow.memory_map(str(path))
        is_file_format = source.read_at(6, 0) == b"ARROW1"
        reader = (
            pyarrow.ipc.open_file(source) if is_file_format else pyarrow.ipc.open_stream(source)
        )
        batches = reader.read_all().slice(start.line).to_batches(_BATCH_ROWS)
        yield from _with_class_names(_from_batches(batches, 0), reader.schema)

    return _numbered(str(path), records(), start)


def dataset_rows(name: str, dataset: Any, start: Bookmark) -> Iterator[Row]:
    has_transform = getattr(dataset, "format", {}).get("type") == "custom"
    plain = dataset if has_transform else dataset.with_format(None)
    if hasattr(plain, "select"):
        rest = plain.select(range(start.line, len(plain))) if start.line < len(plain) else []
    else:
        rest = itertools.islice(plain, start.line, None)
    if dataset.features and not has_transform:
        rest = _with_class_names(rest, dataset.features.arrow_schema)
    return _numbered(name, rest, start)


def _with_class_names(records: Iterable[dict[str, Any]], schema: Any) -> Iterator[dict[str, Any]]:
    """`datasets` stores a class as its number, -1 if there is none, and the names in the schema."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    classes = {
        column: dict(enumerate(feature["names"]))
        for column, feature in described.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
    for record in records:
        yield record | {key: classes[key].get(record[key]) for key in classes.keys() & record}


def _from_batches(batches: Iterable[Any], skipped: int) -> Iterator[dict[str, Any]]:
    for batch in batches:
        yield from batch.slice(min(skipped, len(batch))).to_pylist()
        skipped = max(0, skipped - len(batch))


def _without_nulls(value: Any) -> Any:
    """Arrow gives an object every key that another row's has, as null, even in a tool call."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(_without_nulls, value))
    return value


def _numbered(name: str, records: Iterable[dict[str, Any]], start: Bookmark) -> Iterator[Row]:
    try:
        for number, fields in enumerate(records, start=start.line + 1):
            columns = {column: _without_nulls(value) for column, value in fields.items()}
            yield Row(f"{name}, row {number}", columns, Bookmark(number))
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(
            f"cannot read {name}: {first_line(error)}\nCheck that it is whole."
        ) from None
