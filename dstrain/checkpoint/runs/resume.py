"""Chooses the checkpoint to resume from, without changing anything on disk."""

from dataclasses import dataclass, field
from pathlib import Path

from dstrain.checkpoint.manifest import Damaged
from dstrain.checkpoint.reader import Checkpoint, open_checkpoint
from dstrain.checkpoint.store import CheckpointStore, is_hf_trainers, locate
from dstrain.config.planning.facts import Position
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.logs.redaction import redact


@dataclass(frozen=True)
class Start:
    checkpoint: Checkpoint | None = None
    displaced: dict[int, str] = field(default_factory=dict)  # steps to set aside, with the reason

    @property
    def position(self) -> Position:
        return Position(**self.checkpoint.state("feed") or {}) if self.checkpoint else Position()

    @property
    def batch_size(self) -> int | None:
        return self.checkpoint.run["options"]["global_batch_size"] if self.checkpoint else None

    @property
    def tokens_per_step(self) -> int | None:
        return self.checkpoint.run["options"].get("tokens_per_step") if self.checkpoint else None


def find_start(
    store: CheckpointStore,
    asked: str | None,
    ranks: Ranks,
    cwd: Path = Path(),
    imports: bool = False,
) -> Start:
    """Return where the run starts. `asked` is --resume_from_checkpoint, relative to `cwd`."""
    steps: list[int] = ranks.on_main(store.steps)
    newest, damaged = None, {}
    for step in steps:
        try:
            newest = _open_on_all_ranks(store.path(step), ranks)
            break
        except Damaged as damage:
            damaged[step] = f"is damaged: {damage}"

    # Rerunning a command that named a checkpoint resumes from that command's own progress.
    if asked and not (newest and newest.run.get("resume_from_checkpoint") == redact(asked)):
        named = open_named(cwd / asked, ranks, imports)
        is_own = named.folder.resolve() == store.path(named.step).resolve()
        later = [step for step in steps if step > named.step or (step == named.step and not is_own)]
        return Start(named, dict.fromkeys(later, f"is not part of the run from {named.folder}"))
    if newest is None and damaged:
        raise UserError.listing(
            f"{store.folder} holds a run, but no whole checkpoint of it",
            (f"{store.path(step).name} {why}" for step, why in damaged.items()),
            "Restore a checkpoint, or start again in another --output_dir.",
        )
    return Start(newest, damaged)


def open_named(path: str | Path, ranks: Ranks, imports: bool = False) -> Checkpoint:
    """Open a checkpoint on every rank. With `imports`, it may be a Hugging Face Trainer's."""
    folder = Path(ranks.on_main(lambda: str(locate(Path(path)))))
    if not imports and ranks.on_main(lambda: is_hf_trainers(folder)):
        raise UserError(
            f"{folder} is a Hugging Face Trainer's checkpoint, which only `dstrain train "
            "--resume_from_checkpoint` takes\nMake a model of it with `dstrain export`."
        )
    try:
        return _open_on_all_ranks(folder, ranks)
    except Damaged as damage:
        raise UserError(f"{folder} is not a whole checkpoint: {damage}\nName another.") from None


def _open_on_all_ranks(folder: Path, ranks: Ranks) -> Checkpoint:
    """Open a checkpoint. Each rank verifies a share of the files, and all raise on any damage."""
    damage = None
    with ranks.sync_errors():
        try:
            checkpoint = open_checkpoint(folder)
            checkpoint.verify(ranks.rank, ranks.size)
        except Damaged as error:
            damage = str(error)
    if damages := list(filter(None, ranks.gather(damage))):
        raise Damaged(damages[0])
    return checkpoint
