"""Run files hold a run's options, as YAML or JSON."""

import contextlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from dstrain.config.bounded_yaml import load_yaml
from dstrain.config.consistency import SAMPLING, asks_to_sample
from dstrain.config.options import RunConfig
from dstrain.config.spellings import MASK_SWITCHES, PRECISION_SWITCHES, usual_spelling
from dstrain.core.errors import UserError
from dstrain.core.files import read_config_text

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
    return usual_spelling(options)


def as_config(config: Described, options: Mapping[str, Any]) -> RunConfig:
    """Return a RunConfig, or the run file at a path, with these options on top."""
    if isinstance(config, str | os.PathLike):
        return overlay(read_run_file(Path(config).expanduser()), options)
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
