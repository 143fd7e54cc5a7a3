"""Reads what a run has left in its folder: its training options and its model."""

import contextlib
import json
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from filelock import FileLock

from dstrain.checkpoint.exporter import holds_model, open_verified, write_model
from dstrain.checkpoint.manifest import MANIFEST, Damaged, read_manifest
from dstrain.checkpoint.runs.folder import RunFolder
from dstrain.checkpoint.runs.resume import find_start
from dstrain.checkpoint.store import BEST, LATEST, CheckpointStore, locate
from dstrain.config.options import RunConfig
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.files import cache_folder
from dstrain.core.logs.messages import notice
from dstrain.core.run_files import RECORD, STARTS, damaged_files, read_record

# A record has only the class name of rows that were given as a `datasets` object.
_DATASET_OBJECT = re.compile(r'"(Iterable)?Dataset(Dict)?"')


@dataclass(frozen=True)
class RecordedRun:
    """Describes a run that has begun, and may have finished."""

    folder: Path
    record: dict[str, Any]

    @classmethod
    def find(cls, folder: Path) -> "RecordedRun | None":
        run = RunFolder(folder)
        if record := run.record():
            return cls(folder, record)
        if not ((loss := run.loss_of_record()) and (folder / STARTS).exists()):
            return None
        raise UserError(
            f"{loss}, so it is not known how the run was trained\n"
            "Run the training command again, which restores the file from a checkpoint."
        )

    @classmethod
    def of_model(cls, model: Path) -> "RecordedRun | None":
        """Return the run whose folder holds this export or checkpoint."""
        return cls.find(model) or (cls.find(model.parent) if is_checkpoint(model) else None)

    @property
    def options(self) -> dict[str, Any]:
        """Return every option that is set, as JSON. Those that decide the result are as given."""
        options = self.record["options"] | self.record["identity"]["options"]
        return {
            name: value
            for name, value in options.items()
            if value is not None and not _DATASET_OBJECT.search(json.dumps(value))
        }

    def starts_from(self, model: str | None) -> bool:
        start = self.options.get("model_name_or_path")
        return bool(model and start) and Path(str(model)).resolve() == Path(str(start)).resolve()

    def trained_on(self, options: RunConfig) -> bool:
        """Return whether the options are known to name the run's training data."""
        return "dataset" in self.options and self.options["dataset"] == options.as_json()["dataset"]

    def holds(self, model: str | None) -> bool:
        """Return whether this is the run's folder, or something in it, such as a checkpoint."""
        return bool(model) and Path(str(model)).resolve().is_relative_to(self.folder.resolve())

    def result(self, ranks: Ranks) -> tuple[str, str]:
        """Return the path of the run's export or checkpoint, and a label. All ranks call this."""
        if "model_name_or_path" not in self.options:
            raise UserError(
                f"the run in {self.folder} trained a module of your own\n"
                "Use the Trainer's evaluate and predict, with load_weights_from."
            )
        folder, store = RunFolder(self.folder), CheckpointStore(self.folder)
        if step := ranks.on_main(folder.final_step):
            if not (damaged := ranks.on_main(folder.damage_to_model)):
                return str(self.folder), f"the result of the run, which finished at step {step}"
            if not folder.store.steps():
                raise model_is_lost(self.folder, damaged)
            name, damage = next(iter(damaged.items()))
            notice(f"{self.folder / name} {damage}, so the run's checkpoint is used instead")
        checkpoint = find_start(store, None, ranks).checkpoint
        if checkpoint is None:
            raise UserError(
                f"the run in {self.folder} has saved no model or checkpoint yet\n"
                "Train it first, or name another model with --model_name_or_path."
            )
        steps = f"step {checkpoint.step} of {self.record['total_steps']}"
        best = (checkpoint.state("best") or {}).get("step")
        if self.options.get("load_best_model_at_end") and best in folder.store.steps():
            return str(store.path(best)), f"the run's best checkpoint, as of {steps}"
        return str(checkpoint.folder), f"the run's newest checkpoint, at {steps}"


def model_is_lost(folder: Path, damaged: Mapping[str, str]) -> UserError:
    return UserError.listing(
        f"the model in {folder} is damaged, and no checkpoint is left to export it from",
        (f"{name} {damage}" for name, damage in damaged.items()),
        "Restore the files, or train again in another --output_dir.",
    )


def check_weights(folder: Path) -> None:
    """Refuse a run's result as a model if its weights are not those that the run exported."""
    record = read_record(folder)
    weights = [name for name in record.get("model_files", ()) if name.endswith(".safetensors")]
    for name, damage in damaged_files(folder, record, weights).items():
        raise UserError(
            f"{folder / name} {damage}, so it is not what the run exported\n"
            "Run the training command again to restore it. If you changed it yourself, copy the "
            f"model to a folder without {RECORD}."
        )


def is_checkpoint(path: Path) -> bool:
    """Return whether it is a checkpoint, a pointer to one, or a folder with only checkpoints."""
    if path.is_file():
        return path.name in (LATEST, BEST)
    has_checkpoints = (path / MANIFEST).exists() or RunFolder(path).store.steps()
    return bool(has_checkpoints) and not holds_model(path)


def trained_with(model: str) -> dict[str, Any]:
    """Return the options of the run that made a model or an intact checkpoint, if known."""
    if is_checkpoint(Path(model)):
        with contextlib.suppress(Damaged):  # Loading it reports the damage.
            return dict(read_manifest(locate(Path(model)))["run"]["options"])
        return {}
    run = RecordedRun.find(Path(model))
    return run.options if run else {}


@contextlib.contextmanager
def loadable(model: str, ranks: Ranks) -> Iterator[str]:
    """Yield a name that `from_pretrained` takes. A checkpoint is exported to the cache for that."""
    if not ranks.on_main(lambda: is_checkpoint(Path(model))):
        yield model
        return
    scratch = cache_folder() / "exports" / ranks.on_main(lambda: secrets.token_hex(8))
    folder = scratch / "model"

    def export() -> None:
        with FileLock(scratch / "lock"):  # Machines may share the cache.
            if not holds_model(folder):
                write_model(open_verified(Path(model)), folder)

    try:
        ranks.one_first(export)
        yield str(folder)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
