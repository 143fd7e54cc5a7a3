"""Decide which model and which rows `eval`, `predict` and `chat` use.

Options that describe a run mean its result: the model that it trained, and the rows that it was
evaluated on. What is named on top of a run file wins, and a model and rows that are given with
nothing else of a run are taken as they are.
"""

import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

from dstrain.checkpoint.runs.trained import RecordedRun, check_weights, is_checkpoint, loadable
from dstrain.config.consistency import check_sampling, warn_of_unread
from dstrain.config.options import RunConfig, given_options, options_in, options_with
from dstrain.config.run_file import Described, overlay, read_with_flags
from dstrain.config.spellings import usual_spelling
from dstrain.config.traits import Trait
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice, one_line, say
from dstrain.models.tasks.task_spec import task_named
from dstrain.workflows.finetune.held_out import Split
from dstrain.workflows.finetune.inputs import output_dir_of

_EVALUATION_ROWS = ("eval_dataset", "validation_split")
# Never trust_remote_code, which a folder from elsewhere must not be able to turn on.
_TAKEN_FROM_THE_RECORD = (
    *options_with(Trait.RESULT),
    *options_in("Generation"),
    *("eval_dataset", "dataset_test_split", "skip_bad_rows", "precision"),
)
_SELDOM_FOR_TRAINING = ("model_name_or_path", "dataset", "max_samples", "seed", "ds_config")


@dataclass(frozen=True)
class Asked:
    """What the user gave: a description, which may be a run's, and options on top of it."""

    options: RunConfig  # This is `described` with `named` on top.
    described: dict[str, Any]
    named: dict[str, Any]
    form: Literal["file", "run", "options"]  # A run file, a run's folder, or options alone.

    @classmethod
    def of(cls, config: Described, options: Mapping[str, Any]) -> "Asked":
        named = usual_spelling(options)
        if config is None:
            return cls(RunConfig(**named), named, {}, "options")
        if isinstance(config, RunConfig):
            return cls(config.with_options(named), given_options(config), named, "options")
        path = Path(config).expanduser()
        if not (path.is_dir() or is_checkpoint(path)):
            described, options = read_with_flags(path, options)
            return cls(overlay(described, options), described, usual_spelling(options), "file")
        folder = path
        if not RecordedRun.find(path):  # It is a model or a checkpoint.
            named = with_model(named, str(path))
            if not (run := RecordedRun.of_model(path)):
                return cls.of(None, named)
            folder = run.folder
        described = {"output_dir": str(folder)}
        return cls(RunConfig(**described | named), described, named, "run")


@dataclass(frozen=True)
class Selection:
    options: RunConfig  # Only those that the command reads, with a model that can be loaded.
    model: str  # This is the name to show to the user.
    run: RecordedRun | None
    split: Split | None  # It is set if the rows include those that --validation_split holds out.
    for_these_rows: RunConfig  # It omits the options that a run has for its other sources.


def with_model(options: Mapping[str, Any], model: str) -> dict[str, Any]:
    if "model_name_or_path" in options:
        raise UserError(f"{model} and --model_name_or_path both name the model\nKeep one.")
    return {**options, "model_name_or_path": model}


@contextlib.contextmanager
def selected(command: str, asked: Asked, ranks: Ranks) -> Iterator[Selection]:
    """Settle the model and the rows, and say which model it is. Every rank must call this."""
    with ranks.sync_errors():
        run, is_run = _find_run(command, asked)
    given = given_options(asked.options)
    options = given_options(overlay(_recorded(run, given), given)) if run and is_run else given
    check_sampling(RunConfig(**options))
    if run and is_run and not _names_model(asked, run):
        model, remark = run.result(ranks)
    else:
        model = options.get("model_name_or_path", "")
        remark = "which the run starts from" if run and run.starts_from(model) else ""
        ranks.on_main(lambda: check_weights(Path(model)) if model else None)
    if not model:
        raise UserError(
            f"{command} needs a model\nGive a run file, a run's folder, or --model_name_or_path."
        )
    rows, holds_out = _rows(command, asked, options, run, is_run)
    _tell_of_unused(command, asked, run if is_run else None, [*rows, *holds_out])

    kept = {name: options[name] for name in options.keys() & _read_by(command)}
    for name in _not_for(model, asked, run) - asked.named.keys():
        kept.pop(name, None)
    with loadable(model, ranks) as name:
        split = _split(asked, options, run, model, name) if holds_out else None
        say(f"Model      {one_line(model)}{remark and ', '}{remark}")
        chosen = RunConfig(**kept | rows | {"model_name_or_path": name})
        is_direct = asked.form == "options" and not is_run
        own = {name: kept[name] for name in kept if is_direct or name in asked.named}
        yield Selection(chosen, model, run, split, RunConfig(**own))


def _find_run(command: str, asked: Asked) -> tuple[RecordedRun | None, bool]:
    """Return the run that the options belong to, and whether they stand for its result."""
    options, model = asked.options, asked.options.model_name_or_path
    folders = list(_possible_folders(command, asked))
    run = next(filter(None, map(RecordedRun.find, folders)), None)
    is_named = "model_name_or_path" in asked.named
    describes_run = asked.form != "options" or _has_training_options(command, options)
    if run:
        start = asked.described.get("model_name_or_path")
        if asked.form == "options" and start and not run.starts_from(start):
            return run, False
        if not (describes_run or is_named):
            notice(f"this is not the model that these options trained, which is in {run.folder}")
        return run, describes_run
    if not model:
        if options.output_dir:
            raise UserError(
                f"{options.output_dir} holds no run\n"
                "Name a run's output folder, or give a model as --model_name_or_path."
            )
        return None, False

    # The model may be a run's result, and then that run knows the rows.
    run = RecordedRun.of_model(Path(model))
    if run and options.dataset is None and options.eval_dataset is None:
        return run, True
    run = run if run and run.trained_on(options) else None
    if folders and describes_run and not is_named and (asked.form == "file" or not run):
        notice(
            f"there is no run in {folders[0]} yet, so this is the model that it would start from, "
            f"{model}. If the run is elsewhere, give its --output_dir."
        )
    return run, False


def _possible_folders(command: str, asked: Asked) -> Iterator[Path]:
    """Yield each folder that may hold the run: a flag may or may not date from training."""
    if asked.options.output_dir:
        yield Path(asked.options.output_dir)
        return
    for for_now in ((), _SELDOM_FOR_TRAINING, (*_read_by(command), "dataset")):
        flags = {name: value for name, value in asked.named.items() if name not in for_now}
        options = overlay(asked.described, flags)
        if options.model_name_or_path and options.dataset is not None:
            with contextlib.suppress(UserError):  # Options that `train` refuses have no run.
                yield Path(output_dir_of(options))


def _has_training_options(command: str, options: RunConfig) -> bool:
    own_rows = "dataset" if command == "predict" else "eval_dataset"
    return any(map(options.is_changed, options.model_fields_set - {own_rows, *_read_by(command)}))


def _recorded(run: RecordedRun, given: Mapping[str, Any]) -> dict[str, Any]:
    """Return what the run was trained with, for the options that are not given now."""
    names = run.options.keys() & _TAKEN_FROM_THE_RECORD
    if given.keys() & _EVALUATION_ROWS:
        names -= set(_EVALUATION_ROWS)
    if "ds_config" in given:  # It may name a precision of its own.
        names -= {"precision"}
    recorded = RunConfig(**{name: run.options[name] for name in names})
    # An option that a task has its own default for may have been set back to the usual one.
    own = task_named(recorded.task).defaults if recorded.task else {}
    return {n: getattr(recorded, n) for n in names if recorded.is_changed(n) or n in own}


def _names_model(asked: Asked, run: RecordedRun) -> bool:
    """Return whether the model is one to take as it is, and not just where the run starts."""
    model = asked.options.model_name_or_path
    if "model_name_or_path" in asked.named or (run.holds(model) and not run.starts_from(model)):
        return True
    if model and not run.starts_from(model):
        start = run.options.get("model_name_or_path")
        notice(f"the run in {run.folder} started from {start}, and not from {model}")
    return False


def _not_for(model: str, asked: Asked, run: RecordedRun | None) -> set[str]:
    """Return the options that were meant for another model or other rows than are used now."""
    names: set[str] = set()
    if run and run.holds(model) and not run.starts_from(model):
        # Given beside this very model, they are meant for it.
        is_described = asked.described.get("model_name_or_path") == model
        names |= set(options_with(Trait.EXPORTED)) - set(asked.described if is_described else ())
    elif run and not run.starts_from(model) and "model_name_or_path" in asked.named:
        names |= {"model_revision", *options_in("Quantisation")}
    if asked.named.keys() & {"dataset", "eval_dataset"} and (run or "dataset" in asked.described):
        names |= {"max_samples", "dataset_train_split"}
    return names


def _rows(
    command: str, asked: Asked, options: dict[str, Any], run: RecordedRun | None, is_run: bool
) -> tuple[dict[str, Any], tuple[str, ...]]:
    """Return the option that names the rows, and those that decide the held-out rows, if any."""
    if command == "chat":
        return {}, ()
    tests = {name: options[name] for name in options.keys() & {"eval_dataset"}}
    holds_out = "validation_split" in options and ("dataset" in options or not tests)
    if "eval_dataset" in asked.named and "validation_split" not in asked.named:
        holds_out = False
    if command == "predict" and "dataset" in options:
        is_named = _names_dataset(asked, run, is_run)
        if is_named or not (tests or holds_out):
            if is_run and not is_named:
                notice(
                    "the run has no evaluation rows, so these are its training rows; name others "
                    "with --dataset"
                )
            return {"dataset": options["dataset"]}, ()
    if not (tests or holds_out):
        option = "--dataset" if command == "predict" else "--eval_dataset"
        why = f", and the run in {run.folder} names none to evaluate on" if run and is_run else ""
        raise UserError(f"{command} needs rows{why}\nGive {option}.")
    return tests, ("dataset", "validation_split") if holds_out else ()


def _names_dataset(asked: Asked, run: RecordedRun | None, is_run: bool) -> bool:
    """Return whether `dataset` names rows to predict for, and not those that a run trains on."""
    if "dataset" in asked.named or asked.form != "options":
        return "dataset" in asked.named
    return not (run and is_run and (asked.options.dataset is None or run.trained_on(asked.options)))


def _split(
    asked: Asked, options: dict[str, Any], run: RecordedRun | None, model: str, loaded_from: str
) -> Split:
    if "dataset" not in options:
        raise UserError("--validation_split holds out rows of --dataset\nGive that too.")
    if run is None:
        start = asked.described.get("model_name_or_path")
        start = loaded_from if start in (None, model) else start
        return Split(RunConfig(**options | {"model_name_or_path": start}), start == loaded_from)
    if (share := run.options.get("validation_split")) != options["validation_split"]:
        raise UserError(
            f"the run in {run.folder} held out {share or 'none'} of its rows, but "
            f"--validation_split is {options['validation_split']}\n"
            "Leave it out, or name rows with --eval_dataset."
        )
    trained = {name: run.options[name] for name in run.options.keys() & _TAKEN_FROM_THE_RECORD}
    now = ("dataset", "trust_remote_code", "dataset_num_proc")  # The data may have moved.
    trained |= {name: options[name] for name in options.keys() & now}
    split = Split(RunConfig(**trained), run.starts_from(model), run.record["data_fingerprint"])
    if run.starts_from(model) or not run.holds(model):
        return split
    in_export = {*options_with(Trait.EXPORTED), "from_scratch"}
    exported = {name: trained[name] for name in trained.keys() - in_export}
    with_export = RunConfig(**exported | {"model_name_or_path": loaded_from})
    return replace(split, has_runs_tokenizer=True, with_export=with_export)


def _tell_of_unused(command: str, asked: Asked, run: RecordedRun | None, used: list[str]) -> None:
    """Warn of unused options, except those that served to find the run."""
    unused = asked.options.model_fields_set - {*_read_by(command), *used}
    if run:
        written = asked.options.as_json()
        stated = asked.described.keys() if asked.form == "options" else set()
        unused &= {*asked.named, *stated} - {"output_dir"}
        unused = {name for name in unused if written[name] != run.options.get(name)}
    warn_of_unread(command, asked.options, unused)


def _read_by(command: str) -> list[str]:
    return options_with(Trait[command.upper()])
