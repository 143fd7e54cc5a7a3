"""A DeepSpeed config is read from a mapping, inline JSON, a file, or a shipped config."""

import functools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import hjson

from dstrain.config.ds.ds_config import AUTO, DSConfig, automatic
from dstrain.config.values import parse_scalar
from dstrain.core import limits
from dstrain.core.errors import UserError, suggest
from dstrain.core.files import read_config_text

_PACKAGE = Path(__file__).parents[2]
_COMMENT_KEYS = ("_", "#", "//", "$", "comment")


def shipped_configs() -> dict[str, Path]:
    # The folder is beside the package in a checkout, and inside it in a wheel.
    files = [*_PACKAGE.parent.glob("ds_configs/zero*.json"), *_PACKAGE.glob("ds_configs/*.json")]
    return {file.stem: file for file in sorted(files)}


def read_ds_config(source: str | Mapping[str, Any]) -> DSConfig:
    """Read a mapping, inline JSON, a file with any extension, a shipped config's name, or auto."""
    if isinstance(source, Mapping):
        name, tree = "ds_config", source
    elif source.strip().lower() == AUTO:
        return automatic()
    elif source.lstrip().startswith("{"):
        name, tree = "ds_config", _parse(source, "ds_config")
    else:
        path = _locate(source)
        name, tree = path.name, _parse(read_config_text(path), str(path))
    if not isinstance(tree, Mapping) or not tree:
        raise UserError(
            f'{name} holds no settings\nIt should look like {{"zero_optimization": ...}}.'
        )
    return DSConfig(name, _normalise(tree, name, depth=1))


def _locate(source: str) -> Path:
    if os.path.exists(source):  # noqa: PTH110 - Path.exists raises on a name that is too long
        return Path(source)
    shipped = shipped_configs()
    name = source.lower().removeprefix("ds_configs/").removesuffix(".json")
    if name in shipped:
        return shipped[name]
    raise UserError(
        f"the DeepSpeed config {source} does not exist\n"
        f"Check the path, or name a shipped config: {suggest(name, [*shipped, AUTO])}"
    )


def _parse(text: str, name: str) -> Any:
    if len(text) > limits.CONFIG_BYTES:
        raise UserError(f"{name} is over 1 MB, too large for a config\nCheck what was passed.")
    try:
        return hjson.loads(text, object_pairs_hook=functools.partial(_unique_keys, name=name))
    except hjson.HjsonDecodeError as error:
        problem = f", line {error.lineno}: {error.msg.splitlines()[0]}"
    except RecursionError:
        raise _too_deep(name) from None
    # hjson has no error of its own for some texts that end early, or for numbers out of range.
    except (IndexError, ValueError, OverflowError):
        problem = ": it ends early or holds a malformed value"
    raise UserError(f"{name}{problem}\nFix the file; it is read as JSON, with comments allowed.")


def _normalise(node: Any, name: str, depth: int) -> Any:
    """Return a copy with keys and "auto" in lower case, and without comment keys or nulls."""
    if isinstance(node, Mapping | list | tuple) and depth > limits.NESTING:
        raise _too_deep(name)
    if isinstance(node, Mapping):
        pairs = [(str(k).strip().lower(), _normalise(v, name, depth + 1)) for k, v in node.items()]
        items = _unique_keys(pairs, name).items()
        return {k: v for k, v in items if v is not None and not k.startswith(_COMMENT_KEYS)}
    if isinstance(node, list | tuple):
        return [_normalise(item, name, depth + 1) for item in node]
    if isinstance(node, str) and node.strip().lower() in (AUTO, "true", "false"):
        return parse_scalar(node.strip().lower())
    return node


def _unique_keys(pairs: list[tuple[str, Any]], name: str) -> dict[str, Any]:
    section: dict[str, Any] = {}
    for key, value in pairs:
        if key in section and not key.startswith(_COMMENT_KEYS):
            raise UserError(f"{name} gives the key {key} twice\nKeep one.")
        section[key] = value
    return section


def _too_deep(name: str) -> UserError:
    return UserError(f"{name} is nested more than {limits.NESTING} levels deep\nCheck the file.")
