"""Read rows from Parquet files, Arrow files and `datasets` objects.

pyarrow is imported where it is used, since `make gpu-check` goes without its 60 MB wheel.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from dstrain.core.errors import UserError, first_line
from dstrain.data.formats.arrow_features import decoded, without_nulls
from dstrain.data.rows import BadRow, Bookmark, Row

_BATCH_ROWS = 1000


def parquet_rows(path: Path, start: Bookmark) -> Iterator[Row]:
    import pyarrow.parquet

    def records() -> Iterator[dict[str, Any] | BadRow]:
        file, to_skip = pyarrow.parquet.ParquetFile(path), start.line
        for group in range(file.num_row_groups):
            size = file.metadata.row_group(group).num_rows
            if to_skip < size:
                batches = file.iter_batches(_BATCH_ROWS, [group])
                yield from decoded(_from_batches(batches, to_skip), file.schema_arrow)
            to_skip = max(0, to_skip - size)

    return _numbered(str(path), records(), start)


def parquet_length(path: Path) -> int:
    import pyarrow.parquet

    with _reading(str(path)):
        return int(pyarrow.parquet.read_metadata(path).num_rows)


def arrow_rows(path: Path, start: Bookmark) -> Iterator[Row]:
    import pyarrow
    from pyarrow import ipc

    def records() -> Iterator[dict[str, Any] | BadRow]:
        source = pyarrow.memory_map(str(path))
        is_file_format = source.read_at(6, 0) == b"ARROW1"
        reader = (ipc.open_file if is_file_format else ipc.open_stream)(source)
        batches = reader.read_all().slice(start.line).to_batches(_BATCH_ROWS)
        yield from decoded(_from_batches(batches, 0), reader.schema)

    return _numbered(str(path), records(), start)


def dataset_rows(name: str, dataset: Any, start: Bookmark) -> Iterator[Row]:
    has_transform = getattr(dataset, "format", {}).get("type") == "custom"
    plain = dataset if has_transform else _with_media_undecoded(dataset.with_format(None))
    if hasattr(plain, "select"):
        rest = plain.select(range(start.line, len(plain))) if start.line < len(plain) else []
    else:
        plain.set_epoch(dataset.epoch)  # A stream's copies forget the epoch.
        rest = itertools.islice(plain, start.line, None)
    if dataset.features and not has_transform:
        records = decoded(rest, dataset.features.arrow_schema, has_json_text=False)
    else:
        records = ({key: without_nulls(row[key]) for key in row} for row in rest)
    return _numbered(name, records, start)


def _with_media_undecoded(dataset: Any) -> Any:
    """Turn media decoding off: images are kept as their files' bytes, and the rest is not read."""
    for column, feature in dict(dataset.features or {}).items():
        item = getattr(feature, "feature", feature)  # It may be a list of them.
        if type(item).__name__ in ("Image", "Audio", "Video", "Pdf") and item.decode:
            raw = dataclasses.replace(item, decode=False)
            raw = raw if item is feature else dataclasses.replace(feature, feature=raw)
            dataset = dataset.cast_column(column, raw)
    return dataset


def _from_batches(batches: Iterable[Any], skipped: int) -> Iterator[dict[str, Any]]:
    for batch in batches:
        yield from batch.slice(min(skipped, len(batch))).to_pylist()
        skipped = max(0, skipped - len(batch))


def _numbered(name: str, records: Iterable[Any], start: Bookmark) -> Iterator[Row]:
    with _reading(name):
        for number, fields in enumerate(records, start=start.line + 1):
            yield Row(f"{name}, row {number}", fields, Bookmark(number))


@contextlib.contextmanager
def _reading(name: str) -> Iterator[None]:
    import pyarrow

    try:
        yield
    except (OSError, pyarrow.ArrowException) as error:
        raise UserError(
            f"cannot read {name}: {first_line(error)}\nCheck that it is complete."
        ) from None
