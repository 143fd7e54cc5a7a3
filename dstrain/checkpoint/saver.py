"""Saves checkpoints in the background. The loop waits only for the copy to host memory."""

import os
import shutil
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dstrain.checkpoint.manifest import (
    ASSETS,
    AVERAGE,
    TENSOR,
    Damaged,
    merge,
    optimizer_of,
    read_manifest,
    write_manifest,
)
from dstrain.checkpoint.store import CheckpointStore
from dstrain.checkpoint.stored import FROZEN
from dstrain.checkpoint.writer import PartWriter
from dstrain.core.distributed.hardware import free_host_memory
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.files import remove
from dstrain.core.logs.messages import notice
from dstrain.core.protocols import Callback, Engine, Entry, Progress, Stateful

_WRITTEN_ONCE = ("pinned", "adapter", "base", "source")


@dataclass(frozen=True)
class Contents:
    """Holds what goes into every checkpoint of a run."""

    engines: Mapping[str, Engine]
    statefuls: Mapping[str, Stateful]
    run: dict[str, Any]
    assets: Mapping[str, bytes]
    frozen: Mapping[str, Callable[[], Iterable[Entry]]]  # written once, then hard-linked


@dataclass
class Saver(Callback):
    contents: Contents
    store: CheckpointStore
    ranks: Ranks
    limit: int
    best_step: Callable[[], int | None]
    previous: Path | None  # the run's last checkpoint
    seconds_until_killed: float | None  # the launcher's grace period after a signal
    in_background: bool = True  # False if host memory cannot hold a copy of the state.
    _longest_step: float = 0.0  # It includes evaluation, since a signal may wait that long.
    _step_began: float = 0.0
    _pending: Future[None] | None = None

    def __post_init__(self) -> None:
        self._thread = ThreadPoolExecutor(1, "dstrain-save")
        # A new process group needs the launcher's store, which may be gone by the first save.
        self._writers = self.ranks.for_background

    def __call__(self, progress: Progress) -> None:
        self.wait()
        started = time.monotonic()
        if not self.ranks.on_main(self._can_link_to_previous):
            self.previous = None
        must_wait = progress.stop_requested or progress.interruption or not self.in_background
        budget = 0 if must_wait else free_host_memory() // (2 * self.ranks.local.local_size)
        step, contents, store = progress.step, self.contents, self.store
        writer = PartWriter(store.draft(step), self.ranks.rank, budget, lambda: store.is_claimed)
        writer.add(engine_entries(contents.engines))
        writer.add((("state", name), one.state_dict()) for name, one in contents.statefuls.items())
        if self.previous is None:
            writer.add(entries_of(contents.frozen), FROZEN)
        self._pending = self._thread.submit(self._finish, writer, step, self.best_step(), started)
        if must_wait:
            self.wait()

    def wait(self) -> None:
        """Wait until the pending save is published. If it failed, raise on every rank."""
        pending, self._pending = self._pending, None
        if pending:
            pending.result()

    def wait_for_pending(self) -> None:
        """Give the pending save time to finish, before a failure breaks the process group."""
        if self._pending:
            wait([self._pending], self.ranks.watchdog.timeout / 2)

    def on_start(self, progress: Progress) -> None:
        # Fail now on a state that cannot be stored, rather than at the first save.
        for name, one in self.contents.statefuls.items():
            PartWriter(self.store.folder, 0, max_held_bytes=2**62).add(
                [((name,), one.state_dict())]
            )
        self._step_began = time.monotonic()

    def on_step(self, progress: Progress) -> None:
        self._longest_step = max(self._longest_step, time.monotonic() - self._step_began)
        self._step_began = time.monotonic()
        # Ranks may see a failure at different steps. A save request makes them raise together.
        if self._pending and self._pending.done() and self._pending.exception():
            progress.save_requested = True

    def on_end(self, progress: Progress) -> None:
        self._thread.shutdown()  # Even a failed run finishes its pending save.

    def _can_link_to_previous(self) -> bool:
        """Return whether the last checkpoint's frozen files are still there, at full size."""
        self.store.check_claim()
        if (previous := self.previous) is None:
            return False
        try:
            files = _frozen_files(read_manifest(previous))
            return all((previous / name).stat().st_size == files[name]["bytes"] for name in files)
        except (Damaged, OSError):
            return False

    def _finish(self, writer: PartWriter, step: int, best: int | None, started: float) -> None:
        writer.write_held()
        if self.ranks.is_main:
            for name, content in self.contents.assets.items():
                writer.add_file(f"{ASSETS}/{name}", content)
        parts = self._writers.gather_to_main([writer.tree, writer.files, writer.failure])
        self._writers.on_main(lambda: self._publish(parts, step, best))
        self.previous = self.store.path(step)
        seconds = self._longest_step + time.monotonic() - started
        if self.seconds_until_killed and seconds > self.seconds_until_killed:
            notice(
                f"finishing a step and saving takes up to {seconds:.0f} s, but this launcher kills "
                f"ranks {self.seconds_until_killed:.0f} s after a signal, so a save on preemption "
                "would be lost. Use --max_time, or send a rank SIGUSR1 ahead of the limit."
            )
            self.seconds_until_killed = None

    def _publish(self, parts: list[Any], step: int, best: int | None) -> None:
        self.store.check_claim()
        draft = self.store.draft(step)
        failure = next((failure for _, _, failure in parts if failure), None)
        if failure is None:
            try:
                write_manifest(draft, self._manifest(parts, step))
                self.store.publish(step)
                self.store.point(best)
                self.store.prune(self.limit, best)
                return
            except OSError as error:
                failure = f"{error.filename or draft}: {error.strerror}"
            except Damaged as damage:
                failure = f"{self.previous} was damaged meanwhile: {damage}"
        self.store.check_claim()
        remove(draft)
        raise UserError(
            f"saving {self.store.path(step)} failed: {failure}\nEarlier checkpoints are whole. "
            "Free some space or fix the folder's permissions, then run the same command."
        )

    def _manifest(self, parts: list[Any], step: int) -> dict[str, Any]:
        manifest: dict[str, Any] = {"step": step, "run": self.contents.run, "files": {}}
        for tree, files, _ in parts:
            merge(manifest, tree | {"files": files})
        if self.previous:
            merge(manifest, _link_frozen(self.previous, self.store.draft(step)))
        if not all((self.store.draft(step) / name).exists() for name in manifest["files"]):
            raise UserError(
                f"{self.store.folder} is not the same folder on every machine\n"
                "Put --output_dir on a shared file system."
            )
        return manifest


def engine_entries(engines: Mapping[str, Engine]) -> Iterator[Entry]:
    return entries_of({name: engine.state for name, engine in engines.items()})


def entries_of(models: Mapping[str, Callable[[], Iterable[Entry]]]) -> Iterator[Entry]:
    """Yield each model's entries under their paths in the checkpoint's sections."""
    for name, entries in models.items():
        sections = {
            "model": ("models", name),
            "average": ("models", name + AVERAGE),
            "optimizer": ("optimizers", optimizer_of(name)),
        }
        yield from (((*sections[first], *rest), value) for (first, *rest), value in entries())


def _frozen_files(manifest: dict[str, Any]) -> dict[str, Any]:
    return {name: facts for name, facts in manifest["files"].items() if name.startswith(FROZEN)}


def _link_frozen(previous: Path, draft: Path) -> dict[str, Any]:
    """Hard-link the frozen weights, which keeps each checkpoint complete at no cost in space."""
    manifest = read_manifest(previous)
    files = _frozen_files(manifest)
    for name in files:
        try:
            os.link(previous / name, draft / name)
        except OSError:
            shutil.copyfile(previous / name, draft / name)
    frozen = {}
    for name, model in manifest["models"].items():
        frozen[name] = {key: model[key] for key in model.keys() & _WRITTEN_ONCE}
        frozen[name]["parameters"] = {
            key: tensor
            for key, tensor in model["parameters"].items()
            if any(file in files for file, *_ in tensor[TENSOR]["slices"])
        }
    return {"files": files, "models": frozen}
