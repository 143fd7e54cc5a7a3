"""A run's output folder: held by one live run at a time, and never another run's to overwrite."""

import contextlib
import errno
import fcntl
import functools
import json
import os
import secrets
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from importlib import metadata
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from dstrain.checkpoint.export import holds_model
from dstrain.checkpoint.shelf import LATEST, Shelf
from dstrain.distributed.ranks import Ranks
from dstrain.distributed.watch import name_ranks
from dstrain.errors import UserError
from dstrain.files import write_json
from dstrain.messages import notice
from dstrain.planning.plan import Plan
from dstrain.redaction import redacted
from dstrain.run_files import DS_CONFIG, METRICS, RECORD
from dstrain.runs.identity import differences
from dstrain.runs.resume import Start

RUN_FORMAT_VERSION = 1
_RESULTS = (
    *(RECORD, METRICS, DS_CONFIG, "checkpoint-*", "config.json", "*.safetensors"),
    *("pytorch_model*", "adapter_*", "tokenizer*.json", "chat_template.jinja"),
)
_LIBRARIES = ("dstrain", "torch", "deepspeed", "transformers", "tokenizers", "datasets", "peft")
_LOCK_WAIT_SECONDS = 3
# NFS remembers for up to a minute that a folder lacked a name.
_SECONDS_TO_APPEAR = 65


@contextlib.contextmanager
def _writing() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UserError(
            f"cannot write {error.filename or 'to --output_dir'}: {error.strerror}\n"
            "Free some space or mend the permissions, or give another --output_dir."
        ) from None


@dataclass(frozen=True)
class RunFolder:
    """Apart from `claimed`, its methods are for rank 0."""

    path: Path

    @property
    def shelf(self) -> Shelf:
        return Shelf(self.path)

    @contextlib.contextmanager
    def claimed(self, ranks: Ranks) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            ranks.on_main(lambda: stack.enter_context(self._locked()))
            if ranks.size > 1:
                self._check_shared(ranks)
            yield

    def record(self) -> dict[str, Any]:
        """run.json; empty if there is none of dstrain's."""
        try:
            record = json.loads((self.path / RECORD).read_bytes())
        except (OSError, ValueError):
            return {}
        return record if isinstance(record, dict) and "dstrain_run_version" in record else {}

    def check_not_anothers(self, identity: Mapping[str, Any], start: Start) -> None:
        """Covers whatever is here besides the checkpoint that is resumed."""
        record = self.record()
        has_metrics = (self.path / METRICS).exists() and (self.path / METRICS).stat().st_size
        has_model = holds_model(self.path)
        if not record or not (has_metrics or has_model or self.shelf.steps()):
            return
        checkpoint = start.checkpoint
        if checkpoint and checkpoint.folder.resolve().parent == self.path.resolve():
            return
        if changes := differences(record["identity"], identity):
            raise UserError.listing(
                f"{self.path} holds the results of a run with other options",
                changes.values(),
                "Give another --output_dir, or delete that folder.",
            )
        if checkpoint or (self.final_step() and record["total_steps"] == identity["total_steps"]):
            return
        if has_model or (self.path / LATEST).exists():
            raise UserError(
                f"{self.path} holds a run, but no checkpoint to go on from\n"
                "Restore one, or start again in another --output_dir."
            )
        notice(f"the run in {self.path} ended before its first save, so it starts at step 0")

    @_writing()
    def clear_the_way(self, start: Start, best_step: int | None) -> None:
        self.shelf.sweep()
        for step, why in start.displaced.items():
            notice(f"{self.shelf.path(step)} {why}; moved to {self.shelf.set_aside(step)}")
        self.shelf.point(best_step)

    @_writing()
    def describe(self, plan: Plan, identity: Mapping[str, Any], max_length: int | None) -> None:
        batch = plan.batch
        options = plan.options.as_json() | {
            "backend": plan.backend,
            "precision": plan.precision,
            "max_length": max_length,
            "global_batch_size": batch.global_size,
            "per_device_train_batch_size": batch.micro_size,
            "gradient_accumulation_steps": batch.accumulation,
            "warmup_steps": plan.warmup_steps,
            "ds_config": plan.document.name if plan.document else None,
        }
        record = {
            "dstrain_run_version": RUN_FORMAT_VERSION,
            "status": "unfinished",
            "backend": plan.backend,
            "world_size": batch.world_size,
            "total_steps": plan.total_steps,
            "data_fingerprint": identity["data_fingerprint"],
            "options": options,
            "tradeoffs": asdict(plan.tradeoffs),
            "memory": plan.memory and plan.memory.as_json(),
            "versions": {name: _version(name) for name in _LIBRARIES},
            "identity": identity,
        }
        write_json(self.path / RECORD, redacted(record))
        if plan.ds_config:
            write_json(self.path / DS_CONFIG, redacted(plan.ds_config))

    def final_step(self) -> int | None:
        """Where the run finished, if it did and its model is still here."""
        return self.record().get("final_step") if holds_model(self.path) else None

    @_writing()
    def mark_finished(self, step: int, model_files: Sequence[str] = ()) -> None:
        end = {"status": "finished", "final_step": step, "model_files": model_files}
        write_json(self.path / RECORD, self.record() | end)

    @_writing()
    def note_memory(self, figures: Mapping[str, Any]) -> None:
        write_json(self.path / RECORD, self.record() | {"memory": figures})

    def _check_shared(self, ranks: Ranks) -> None:
        """Each rank writes its own part of a checkpoint, so all must see the same folder."""
        mark = self.path / f".shared-{ranks.on_main(secrets.token_hex)[:16]}"
        ranks.on_main(_writing()(mark.touch))
        try:
            seen = ranks.gather(_appears(mark, min(_SECONDS_TO_APPEAR, ranks.watch.timeout / 4)))
        finally:
            if ranks.is_main:
                mark.unlink(missing_ok=True)
        if blind := [rank for rank, has_seen in enumerate(seen) if not has_seen]:
            raise UserError(
                f"{self.path} is not shared: {name_ranks(blind, ranks.watch.hosts)} cannot see "
                f"what rank 0 on {ranks.watch.hosts[0]} writes there\n"
                "Give an --output_dir that is on a shared file system, by the same path everywhere."
            )

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        self._refuse_foreign_results()
        made = [folder for folder in (self.path, *self.path.parents) if not folder.exists()]
        lock = FileLock(self.path / ".lock", timeout=_LOCK_WAIT_SECONDS)
        with _writing():
            self.path.mkdir(parents=True, exist_ok=True)
            try:
                if _has_locks(self.path / ".lock"):
                    lock.acquire()
                else:
                    notice(f"the file system of {self.path} has no locks; keep other runs out.")
            except Timeout:
                raise UserError(
                    f"another live run is using {self.path}\n"
                    "Wait for it to end, or give another --output_dir."
                ) from None
        try:
            yield
        finally:
            lock.release()
            if made and not self.record():  # refused before it began: leave no empty folder
                with contextlib.suppress(OSError):
                    (self.path / ".lock").unlink(missing_ok=True)
                    for folder in made:
                        folder.rmdir()

    def _refuse_foreign_results(self) -> None:
        is_ours = self.record() or any(self.path.glob("checkpoint-*/manifest.json"))
        found = [file.name for pattern in _RESULTS for file in self.path.glob(pattern)]
        if found and not is_ours:
            raise UserError(
                f"{self.path} holds {found[0]}, which no dstrain run wrote\n"
                "Give another --output_dir."
            )


def _has_locks(file: Path) -> bool:
    """Without them filelock would leave a marker, which a killed run never takes away."""
    with file.open("a") as opened:
        try:
            fcntl.flock(opened, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            return error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
    return True


def _appears(file: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not os.access(file, os.F_OK) and time.monotonic() < deadline:
        time.sleep(0.2)
    return os.access(file, os.F_OK)


@functools.cache
def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
