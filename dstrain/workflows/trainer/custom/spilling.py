"""Keep a large step's loaded batches on disk, so that memory does not grow with accumulation.

A step's loss is divided by a total over all its batches, so all are loaded before the first runs.
"""

import contextlib
import pickle
import tempfile
import weakref
from collections.abc import Callable
from typing import IO, Any

from dstrain.core.files import cache_folder
from dstrain.workflows.trainer.custom.batches import map_tensors

BYTES_IN_MEMORY = 2**28


class StepStore:
    def __init__(self) -> None:
        self._held_bytes = 0
        self._file: IO[bytes] | None = None

    def keep(self, batch: Any) -> Callable[[], Any]:
        """Return a function that gives the batch back."""
        if self._held_bytes >= BYTES_IN_MEMORY:
            # A batch that cannot be pickled, or that does not fit on the disk, stays in memory.
            with contextlib.suppress(Exception):
                return self._spill(batch)
        sizes: list[int] = []
        map_tensors(lambda tensor: sizes.append(tensor.numel() * tensor.element_size()), batch)
        self._held_bytes += sum(sizes)
        return lambda: batch

    def _spill(self, batch: Any) -> Callable[[], Any]:
        if self._file is None:  # It has no name, so nothing else writes to it and none is left.
            cache_folder().mkdir(parents=True, exist_ok=True)
            self._file = tempfile.TemporaryFile(dir=cache_folder())  # noqa: SIM115
            weakref.finalize(self, self._file.close)
        start = self._file.seek(0, 2)
        pickle.dump(batch, self._file)
        self._file.flush()

        def load() -> Any:
            assert self._file is not None
            self._file.seek(start)
            return pickle.load(self._file)

        return load
