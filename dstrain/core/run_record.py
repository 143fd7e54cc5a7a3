"""run.json: what a run was given, and the checksums of what it left when it finished."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from dstrain.core.files import damage_to, is_intact, leading_outside, sealed, write_json
from dstrain.core.logs.messages import notice
from dstrain.core.run_files import LOGS, RECORD

RUN_FORMAT_VERSION = 1
_REQUIRED = {"dstrain_run_version": int, "total_steps": int, "options": dict, "identity": dict}
_OPTIONAL = {"final_step": int, "model_files": list, "files": dict}


def read_record(folder: Path) -> dict[str, Any]:
    """Return the folder's run.json, or an empty dict if it has no whole one of dstrain's."""
    try:
        record = json.loads((folder / RECORD).read_bytes())
        return record if isinstance(record, dict) and _is_whole(record) else {}
    except (OSError, ValueError, RecursionError):
        return {}


def write_record(folder: Path, record: dict[str, Any]) -> None:
    write_json(folder / RECORD, sealed(record))


def damaged_files(folder: Path, record: Mapping[str, Any], names: Iterable[str]) -> dict[str, str]:
    """Return those of these files that are not as the finished run left them, each with how."""
    described = record.get("files", {})  # the first release recorded only names

    def damage(name: str) -> str | None:
        if name in described:
            return damage_to(folder / name, described[name])
        return _visible_damage(folder / name) if name in record.get("model_files", ()) else None

    return {name: found for name in names if (found := damage(name))}


def tell_of_altered_logs(folder: Path, record: Mapping[str, Any]) -> None:
    for name, damage in damaged_files(folder, record, LOGS).items():
        notice(f"{folder / name} {damage}, so its figures may be missing or wrong")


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


def _is_whole(record: dict[str, Any]) -> bool:
    if "checksum" in record and not is_intact(record):  # the first release wrote none
        return False
    kinds = _REQUIRED | {key: _OPTIONAL[key] for key in _OPTIONAL.keys() & record.keys()}
    if not all(isinstance(record.get(key), kind) for key, kind in kinds.items()):
        return False
    names, files = record.get("model_files", []), record.get("files", {})
    return (
        is_identity(record["identity"])
        and all(isinstance(name, str) for name in names)
        and all(map(is_file_description, files.values()))
        and not leading_outside([*names, *files])
    )


def is_identity(identity: Any) -> bool:
    """Return whether it has the parts by which a resume tells one run from another."""
    keys = {"model_fingerprint", "data_fingerprint", "total_steps", "precision"}
    has_keys = isinstance(identity, dict) and identity.keys() >= keys
    return has_keys and isinstance(identity.get("options"), dict)


def is_file_description(described: Any) -> bool:
    return isinstance(described, dict) and described.keys() >= {"bytes", "xxh3_64"}
