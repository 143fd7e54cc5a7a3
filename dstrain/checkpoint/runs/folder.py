"""Manages a run's output folder, and keeps one run from overwriting another's results."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from importlib import metadata
from pathlib import Path
from typing import Any

from dstrain.checkpoint.exporter import holds_model
from dstrain.checkpoint.runs.claim import claim, writing
from dstrain.checkpoint.runs.identity import differences
from dstrain.checkpoint.runs.resume import Start
from dstrain.checkpoint.store import LATEST, CheckpointStore, is_hf_trainers
from dstrain.config.planning.run_plan import Plan
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.files import describe_file, write_json
from dstrain.core.logs.messages import notice
from dstrain.core.logs.redaction import redacted
from dstrain.core.run_files import (
    DS_CONFIG,
    LOGS,
    METRICS,
    RECORD,
    RUN_FORMAT_VERSION,
    STARTS,
    damaged_files,
    read_record,
    write_record,
)

_RESULTS = (
    *(RECORD, METRICS, DS_CONFIG, "checkpoint-*", "config.json", "*.safetensors"),
    *("pytorch_model*", "adapter_*", "tokenizer*.json", "chat_template.jinja"),
)
_LIBRARIES = (
    "dstrain",
    "torch",
    "deepspeed",
    "transformers",
    "tokenizers",
    "datasets",
    "peft",
    "bitsandbytes",
)


@dataclass(frozen=True)
class RunFolder:
    """Reads and writes a run's output folder. Only rank 0 may use it, except for `claimed`."""

    given: Path
    cwd: Path = field(default_factory=Path.cwd)  # the base of the run's relative paths
    mark: Path | None = None  # a marker file that exists while this run owns the folder

    @property
    def path(self) -> Path:
        return self.cwd / self.given

    @property
    def shown(self) -> Path:
        """Return the path as the user gave it, unless the working directory has changed since."""
        return self.given if self.given.absolute() == self.path else self.path

    @property
    def store(self) -> CheckpointStore:
        return CheckpointStore(self.path, self.mark)

    @contextlib.contextmanager
    def claimed(self, ranks: Ranks) -> Iterator["RunFolder"]:
        ranks.on_main(self._refuse_foreign_results)
        with claim(self.path, ranks) as mark:
            yield replace(self, mark=mark)

    def record(self) -> dict[str, Any]:
        return read_record(self.path)

    def identity(self) -> dict[str, Any]:
        """Return the identity of the folder's run, from run.json or else from a checkpoint."""
        return dict(self.record().get("identity") or self.store.newest_manifest().get("run", {}))

    def loss_of_record(self) -> str | None:
        """Return what is wrong with run.json, if a run has begun here and so must have one."""
        if self.record():
            return None
        if (self.path / RECORD).exists():
            return f"{self.shown / RECORD} is damaged"
        return f"{self.shown / RECORD} is missing" if (self.path / STARTS).exists() else None

    def check_same_run(self, identity: Mapping[str, Any], start: Start) -> None:
        """Refuse a folder that holds another run's results, or a run that cannot be resumed."""
        before, checkpoint = self.identity(), start.checkpoint
        has_metrics = (self.path / METRICS).exists() and (self.path / METRICS).stat().st_size
        has_model = holds_model(self.path)
        if not before or not (has_metrics or has_model or self.store.steps()):
            return
        if checkpoint and self.store.holds(checkpoint.folder):
            return
        if changes := differences(before, identity):
            raise UserError.listing(
                f"{self.shown} holds the results of a run with other options",
                changes.values(),
                "Give another --output_dir, or delete that folder.",
            )
        if checkpoint or (self.final_step() and before["total_steps"] == identity["total_steps"]):
            return
        if has_model or (self.path / LATEST).exists():
            raise UserError(
                f"{self.shown} holds a run, but no checkpoint to go on from\n"
                "Restore one, or start again in another --output_dir."
            )
        notice(f"the run in {self.shown} ended before its first save, so it starts at step 0")

    @writing()
    def prepare_to_start(self, start: Start, best_step: int | None) -> None:
        store = self.store
        store.sweep()
        for step, why in start.displaced.items():
            notice(f"{store.path(step)} {why}; moved to {store.set_aside(store.path(step))}")
        store.point(best_step)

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
            "ds_config": plan.ds.name if plan.ds else None,
        }
        record = {
            "dstrain_run_version": RUN_FORMAT_VERSION,
            "status": "unfinished",
            "backend": plan.backend,
            "world_size": plan.mesh.world_size,
            "total_steps": plan.total_steps,
            "data_fingerprint": identity["data_fingerprint"],
            "options": options,
            "tradeoffs": asdict(plan.tradeoffs),
            "memory": plan.memory and plan.memory.as_json(),
            "versions": {name: _version(name) for name in _LIBRARIES},
            "identity": identity,
        }
        if loss := self.loss_of_record():
            notice(f"{loss}, and is written again")
        self._write_record(redacted(record))
        if plan.ds_config:
            with writing():
                write_json(self.path / DS_CONFIG, redacted(plan.ds_config))

    def final_step(self) -> int | None:
        """Return the step at which the run finished, if it did and its model is still here."""
        return self.record().get("final_step") if holds_model(self.path) else None

    def damage_to_model(self) -> dict[str, str]:
        """Return what is wrong with each file of the final model that changed since the export."""
        record = self.record()
        return damaged_files(self.path, record, record.get("model_files", ()))

    @writing()
    def set_aside_model(self, damaged: Mapping[str, str]) -> None:
        """Move the altered files aside, since one may be the user's own edit."""
        for name, damage in damaged.items():
            file = self.path / name
            moved = f"; moved to {self.store.set_aside(file)}" if file.exists() else ""
            notice(f"{self.shown / name} {damage}{moved}. The model is exported again.")

    def mark_finished(self, step: int, model_files: Sequence[str] = ()) -> None:
        with writing():
            present = [name for name in (*model_files, *LOGS) if (self.path / name).is_file()]
            files = {name: describe_file(self.path / name) for name in present}
        end = {"status": "finished", "final_step": step, "model_files": model_files, "files": files}
        self._add_to_record(end)

    def record_memory(self, memory: Mapping[str, Any]) -> None:
        self._add_to_record({"memory": memory})

    def _add_to_record(self, more: dict[str, Any]) -> None:
        self.store.check_claim()
        if not (record := self.record()):
            raise UserError(
                f"{self.shown / RECORD} was removed or altered during the run\n"
                "Run the same command; it writes the file again, and loses no step."
            )
        self._write_record(record | more)

    @writing()
    def _write_record(self, record: dict[str, Any]) -> None:
        self.store.check_claim()
        write_record(self.path, record)

    def _refuse_foreign_results(self) -> None:
        if self.record() or any(self.path.glob("checkpoint-*/manifest.json")):
            return
        found = [file.name for pattern in _RESULTS for file in self.path.glob(pattern)]
        if found and (self.path / STARTS).exists():
            raise UserError(
                f"{self.loss_of_record()}, and no checkpoint says which run the folder holds\n"
                "Restore the file, or start again in another --output_dir."
            )
        if theirs := [step for step in self.store.steps() if is_hf_trainers(self.store.path(step))]:
            raise UserError(
                f"{self.shown} holds the checkpoints of a Hugging Face Trainer, which stay as they "
                "are\nGive another --output_dir, and to go on from the newest, "
                f"--resume_from_checkpoint {self.shown / self.store.path(theirs[0]).name}."
            )
        if found:
            raise UserError(
                f"{self.shown} holds {found[0]}, which no dstrain run wrote\n"
                "Give another --output_dir."
            )


@functools.cache
def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None
