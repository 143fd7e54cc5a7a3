"""Runs Python's full garbage collections at the same steps on every rank.

Left alone, each rank pauses for one at a step of its own, and all the others wait for it.
"""

import gc
from contextlib import ExitStack

from dstrain.core.protocols import Callback, Progress

_STEPS_BETWEEN_COLLECTIONS = 50
_NEVER = 2**30


class GarbageCollection(Callback):
    """Collections of the young generations stay automatic, since they are quick."""

    def __init__(self) -> None:
        self._undo = ExitStack()

    def on_start(self, progress: Progress) -> None:
        young, middle, old = gc.get_threshold()
        self._undo.callback(gc.set_threshold, young, middle, old)
        gc.set_threshold(young, middle, _NEVER)
        if not gc.get_freeze_count():  # A collection then skips the libraries and the model.
            self._undo.callback(gc.unfreeze)
            gc.freeze()

    def on_step(self, progress: Progress) -> None:
        if progress.step % _STEPS_BETWEEN_COLLECTIONS == 0 and gc.isenabled():
            gc.collect()

    def on_end(self, progress: Progress) -> None:
        self._undo.close()
