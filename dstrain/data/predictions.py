"""Write the output of `dstrain predict`: each row as it was read, with its prediction."""

import base64
import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.data.sources import FileShard, Source


class PredictionFile:
    """Every rank calls this writer, and one writes. The file appears only once it is complete."""

    def __init__(
        self, path: Path, sources: Sequence[Source], data: Sequence[Source], ranks: Ranks
    ) -> None:
        """Prepare to write the rows of `sources`. They come from `data`, which stays untouched."""
        self._path, self._ranks = path, ranks
        self._partial = path.with_name(f"{path.name}.partial")
        self._data = data
        self._rows = (row for source in sources for row in source.rows())
        shards = [shard for source in data for shard in source.shards]
        self._inputs = [shard.path for shard in shards if isinstance(shard, FileShard)]

    def __enter__(self) -> Self:
        self._ranks.on_main(self._begin)
        return self

    def add(self, predictions: Sequence[dict[str, Any]]) -> None:
        self._ranks.on_main(lambda: self._append(predictions))

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if kind is None:
            self._ranks.on_main(self._publish)
        elif self._ranks.is_main and not self._partial.stat().st_size:
            self._partial.unlink()

    def _begin(self) -> None:
        if self._path.is_dir() or self._path.resolve() in map(Path.resolve, self._inputs):
            raise UserError(f"--output {self._path} is a folder or the data\nName another file.")
        with self._writing():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._partial.unlink(missing_ok=True)
            self._partial.touch()

    def _append(self, predictions: Sequence[dict[str, Any]]) -> None:
        with (
            self._writing(),
            self._partial.open("a", encoding="utf-8", errors="backslashreplace") as file,
        ):
            for prediction, row in zip(predictions, self._rows, strict=False):
                if not isinstance(row.fields, dict):  # Bad rows were refused beforehand.
                    raise UserError(f"{row.place} changed while it was being read\nRun it again.")
                own = {f"input_{k}" if k in prediction else k: v for k, v in row.fields.items()}
                file.write(
                    json.dumps(own | prediction, ensure_ascii=False, default=_as_text) + "\n"
                )

    def _publish(self) -> None:
        for source in self._data:
            source.check_unchanged()
        with self._writing():
            self._partial.replace(self._path)

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UserError(
                f"cannot write {self._path}: {error.strerror}\nFree some space, or fix --output."
            ) from None


def _as_text(value: Any) -> str:
    """Write an image's bytes as a data: URL, which a row may have too."""
    is_binary = isinstance(value, bytes)
    return f"data:;base64,{base64.b64encode(value).decode()}" if is_binary else str(value)
