"""Run files hold a run's options, as YAML or JSON, in dstrain's words or another trainer's."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from dstrain.config.bounded_yaml import load_yaml
from dstrain.config.consistency import SAMPLING, asks_to_sample
from dstrain.config.dialects.recognising import dialect_named, is_option, may_be_trls, recognise
from dstrain.config.dialects.table import Dialect
from dstrain.config.dialects.translation import Translation
from dstrain.config.dialects.trl import TRL
from dstrain.config.options import RunConfig, given_options
from dstrain.config.spellings import (
    MASK_SWITCHES,
    PRECISION_SWITCHES,
    folded_name,
    usual_name,
    usual_spelling,
)
from dstrain.config.values import parse_scalar
from dstrain.core.errors import UserError
from dstrain.core.files import read_config_text
from dstrain.core.logs.messages import notice

Described = RunConfig | str | os.PathLike[str] | None


class _TextLoader(yaml.BaseLoader):
    """Leave scalars as text for RunConfig to type, as YAML reads `no` as false and `007` as 7."""

    def construct_scalar(self, node: Any) -> Any:
        text = super().construct_scalar(node)
        return None if node.style is None and text.lower() in ("", "~", "null") else text

    def construct_mapping(self, node: Any, deep: bool = False) -> Any:
        seen = set()
        for key, _ in node.value:
            if (name := str(key.value)) in seen:
                problem = f"{name} is given twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(name)
        return super().construct_mapping(node, deep)


def read_run_file(path: Path) -> dict[str, Any]:
    """Return the options in a YAML or JSON run file, as RunConfig takes them."""
    return read_with_flags(path, {})[0]


def read_with_flags(
    path: Path | None, flags: Mapping[str, Any], prefers_trl: bool = False
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return a run file's options and the flags to put on top, both in dstrain's words.

    With `prefers_trl`, a file that both TRL and dstrain can read is taken to be TRL's.
    """
    keys, flags = _read_keys(path) if path else {}, dict(flags)
    folded = {folded_name(name): value for name, value in keys.items()}
    dialect, named = recognise(folded), flags.pop("dialect", None)
    if named:
        dialect = dialect_named(named)
    elif not dialect and may_be_trls(folded) and prefers_trl:
        dialect = TRL
    elif not dialect and may_be_trls(folded) and os.environ.get("RANK", "0") == "0":
        notice(f"{path} is read with dstrain's defaults; for those of TRL, add --dialect trl")
    return _translated(dialect, path, folded, flags) if dialect else (usual_spelling(keys), flags)


def _translated(
    dialect: Dialect, path: Path | None, keys: dict[str, Any], flags: Mapping[str, Any]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Translate the file together with those flags that are keys of its trainer too."""
    flags = {folded_name(name): value for name, value in flags.items() if value is not None}
    if "dataset" in flags:
        keys = {name: value for name, value in keys.items() if name not in dialect.data_keys}
    written, own = {}, {}
    for name, value in (keys | flags).items():
        if value is None:
            continue
        if is_option(name) and name not in dialect.keys:
            own[name] = value
        else:
            written[name] = value
    own = usual_spelling(own)
    translation = Translation(dialect, path, written, own)
    options = usual_spelling(translation.run())
    in_file = {name: own[name] for name in own.keys() - set(map(usual_name, flags))}
    described = given_options(overlay(options, in_file))
    translation.tell()
    named = {name: described[name] for name in flags.keys() & described.keys()}
    return described, named | {name: own[name] for name in own.keys() - in_file.keys()}


def _read_keys(path: Path) -> dict[str, Any]:
    text = read_config_text(path)
    with contextlib.suppress(ValueError, RecursionError):
        json.loads(text)
        text = text.replace("\t", " ")  # JSON is valid YAML, except for tab indents.
    try:
        options = load_yaml(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UserError(
            f"{path}{line}: {error.problem}\nFix the file; it is read as YAML."
        ) from None
    except yaml.YAMLError:
        options = None
    if not isinstance(options, dict) or not all(isinstance(name, str) for name in options):
        raise UserError(f"{path} is not a run file\nWrite one `option: value` on each line.")
    if "zero_optimization" in options:
        raise UserError(f"{path} is a DeepSpeed config, not a run file\nPass it as --ds_config.")
    if "distributed_type" in options:
        raise UserError(
            f"{path} is a config of accelerate, not a run file\n"
            f"Start with `accelerate launch --config_file {path} -m dstrain train RUN_FILE`."
        )
    return options


def as_config(config: Described, options: Mapping[str, Any]) -> RunConfig:
    """Return a RunConfig, or the run file at a path, with these options on top."""
    if isinstance(config, str | os.PathLike):
        return overlay(*read_with_flags(Path(config).expanduser(), options))
    if not isinstance(config, RunConfig | None):
        raise UserError(
            f"the config is a {type(config).__name__}\nGive a RunConfig or the path of a run file."
        )
    return (config or RunConfig()).with_options(options)


def overlay(from_file: Mapping[str, Any], flags: Mapping[str, Any]) -> RunConfig:
    """Return a run file's options with the flags on top."""
    given = {name: value for name, value in flags.items() if value is not None}
    # A flag also overrides the file's other way of saying the same thing.
    alternatives = [
        {"precision", *PRECISION_SWITCHES},
        {"train_on", *MASK_SWITCHES},
        {"max_steps", "num_train_epochs"},
        {"warmup_steps", "warmup_ratio"},
    ]
    overridden = {name for names in alternatives if names & given.keys() for name in names}
    split = {"per_device_train_batch_size", "gradient_accumulation_steps"}
    if "global_batch_size" in given or split <= given.keys():
        overridden |= {"tokens_per_step", "tokens_per_rank"}
    if "tokens_per_step" in given:
        overridden |= {"global_batch_size", "tokens_per_rank"}
    if given.keys() & {"global_batch_size", "tokens_per_step"} and split <= from_file.keys():
        overridden.add("gradient_accumulation_steps")
    if parse_scalar(given.get("push_to_hub")) is False:
        overridden |= {"hub_model_id", "hub_private_repo"}
    # The file's dataset_config goes with the data sets that it was written for.
    if (sources := from_file.keys() & {"dataset", "eval_dataset"}) and sources <= given.keys():
        overridden.add("dataset_config")
    # Flags that turn sampling on or off override the file's opposite choice.
    if {_asks_to_sample(from_file), _asks_to_sample(given)} == {True, False}:
        overridden.update(SAMPLING)
    kept = {name: from_file[name] for name in from_file.keys() - overridden}
    return RunConfig(**kept | usual_spelling(given))


def _asks_to_sample(options: Mapping[str, Any]) -> bool | None:
    return asks_to_sample(RunConfig(**{name: options.get(name) for name in SAMPLING}))
