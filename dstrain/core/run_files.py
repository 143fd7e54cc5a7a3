"""Names the files in a run's output folder, and reads and writes its logs and run.json."""

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from dstrain.core import files
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice

RECORD = "run.json"
DS_CONFIG = "ds_config.json"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
HISTOGRAMS = "histograms.jsonl"
STARTS = "starts.jsonl"
EPOCHS = "epochs.json"
REFERENCES = "references.cache"
LOGS = (METRICS, SAMPLES, HISTOGRAMS, STARTS, EPOCHS, DS_CONFIG)
RUN_FORMAT_VERSION = 1
_REQUIRED = {"dstrain_run_version": int, "total_steps": int, "options": dict, "identity": dict}
_OPTIONAL = {"final_step": int, "model_files": list, "files": dict}


def read_log(path: Path) -> Iterator[dict[str, Any]]:
    """Yield the records of a JSON Lines log, skipping damaged lines."""
    return filter(None, (_parsed(text, path.name) for text in _complete_lines(path)))


def forget_steps_after(step: int, path: Path) -> str:
    """Drop the steps that are about to be taken again, and damaged lines. Return what is left."""
    lines = [_parsed(text, path.name) for text in _complete_lines(path)]
    place = _write_target(path, is_log=any(lines))
    if (damaged := lines.count(None)) and (place != path or not path.is_symlink()):
        notice(f"{damaged} damaged line(s) of {path} are dropped")
    kept = (line for line in lines if line and step and line["step"] <= step)
    text = "".join(json.dumps(line) + "\n" for line in kept)
    try:
        files.write_atomically(place, text)
    except OSError as error:
        raise UserError(
            f"cannot write {place}: {error.strerror}\nFree some space or fix the permissions."
        ) from None
    return text


def _write_target(path: Path, is_log: bool) -> Path:
    """Follow a user's link, unless that would overwrite another run's log or some other file."""
    if not path.is_symlink():
        return path
    target = path.resolve()
    is_other_runs = target.parent != path.parent.resolve() and (target.parent / RECORD).exists()
    is_blank = not target.exists() or (target.is_file() and not target.stat().st_size)
    if not is_other_runs and (is_blank or is_log):
        return target
    notice(f"{path} leads to {target}, which is not this run's; a file takes the link's place")
    return path


def _complete_lines(path: Path) -> list[bytes]:
    """Return the lines that end in a newline. The last one may be only partly written."""
    try:
        return path.read_bytes().split(b"\n")[:-1] if path.is_file() else []
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}\nCheck its permissions.") from None


def _parsed(text: bytes, name: str) -> dict[str, Any] | None:
    try:
        line = json.loads(text)
    except (ValueError, RecursionError):
        return None
    if not isinstance(line, dict) or type(line.get("step")) is not int:
        return None
    are_numbers = all(value is None or isinstance(value, int | float) for value in line.values())
    return line if are_numbers or name != METRICS else None


def read_record(folder: Path) -> dict[str, Any]:
    """Return the folder's run.json, or an empty dict if it is missing, damaged or foreign."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        return record if isinstance(record, dict) and _is_valid(record) else {}
    except (OSError, ValueError, RecursionError):
        return {}


def write_record(folder: Path, record: dict[str, Any]) -> None:
    files.write_json(folder / RECORD, files.sealed(record))


def damaged_files(folder: Path, record: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """Return how each of these files differs from what the finished run recorded, if it does."""
    described = record.get("files", {})  # The first release recorded only names.

    def damage(name: str) -> str | None:
        if name in described:
            return files.damage_to(folder / name, described[name])
        return _visible_damage(folder / name) if name in record.get("model_files", ()) else None

    return {name: found for name in names if (found := damage(name))}


def warn_of_altered_logs(folder: Path, record: Mapping[str, Any]) -> None:
    for name, damage in damaged_files(folder, record, LOGS).items():
        notice(f"{folder / name} {damage}, so its numbers may be missing or wrong")


def _visible_damage(path: Path) -> str | None:
    if not path.is_file():
        return "is missing"
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".safetensors":
            safe_open(path, "np")
    except (OSError, ValueError, RecursionError, SafetensorError):
        return "cannot be read"
    return None


def _is_valid(record: dict[str, Any]) -> bool:
    if "checksum" in record and not files.is_intact(record):  # The first release wrote none.
        return False
    kinds = _REQUIRED | {key: _OPTIONAL[key] for key in _OPTIONAL.keys() & record.keys()}
    if not all(isinstance(record.get(key), kind) for key, kind in kinds.items()):
        return False
    names, described = record.get("model_files", []), record.get("files", {})
    return (
        is_identity(record["identity"])
        and all(isinstance(name, str) for name in names)
        and all(map(is_file_description, described.values()))
        and not files.first_unsafe_path([*names, *described])
    )


def is_identity(identity: Any) -> bool:
    """Return whether `identity` has the keys by which a resume tells one run from another."""
    keys = {"model_fingerprint", "data_fingerprint", "total_steps", "precision"}
    has_keys = isinstance(identity, dict) and identity.keys() >= keys
    return has_keys and isinstance(identity.get("options"), dict)


def is_file_description(described: Any) -> bool:
    return isinstance(described, dict) and described.keys() >= {"bytes", "xxh3_64"}
