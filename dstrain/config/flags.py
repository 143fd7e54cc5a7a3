"""Command-line flags, made from RunConfig."""

import argparse
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from dstrain.config.options import RunConfig, declared
from dstrain.config.run_file import read_run_file
from dstrain.config.spellings import ALIASES, MASK_SWITCHES, PRECISION_SWITCHES, usual_name
from dstrain.errors import UserError

_SWITCH: dict[str, Any] = {"nargs": "?", "const": "true", "metavar": "true|false"}


class Parser(argparse.ArgumentParser):
    """Reports a mistake like any other, and takes --max-steps for --max_steps."""

    def __init__(self, command: str, description: str | None) -> None:
        super().__init__(f"dstrain {command}", description=description, allow_abbrev=False)
        self.command = command

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\nSee `{self.prog} --help`.")

    def add_run_options(self) -> None:
        self.usage = "%(prog)s [RUN_FILE] [--option VALUE ...]"
        self.add_argument(
            "run_file", nargs="?", type=Path, metavar="RUN_FILE", help="YAML or JSON; flags win."
        )
        self.add_argument("--local_rank", help=argparse.SUPPRESS)
        groups: dict[str, Any] = {}
        for name, field in RunConfig.model_fields.items():
            title = declared(name, "group")
            if title not in groups:
                groups[title] = self.add_argument_group(title)
            names = [name, *(alias for alias, meant in ALIASES.items() if meant == name)]
            style = (
                _SWITCH if _is_switch(field.annotation) else {"metavar": _hint(field.annotation)}
            )
            groups[title].add_argument(
                *(f"--{name}" for name in names), help=describe(name).replace("%", "%%"), **style
            )
        for name in PRECISION_SWITCHES:
            groups["Layout"].add_argument(f"--{name}", help=f"--precision {name}.", **_SWITCH)
        for name in MASK_SWITCHES:
            groups["Examples"].add_argument(f"--{name}", help="false is --train_on all.", **_SWITCH)

    def parse_run(self, arguments: Sequence[str]) -> tuple[RunConfig, argparse.Namespace]:
        """The run's options, and the namespace that holds the command's own flags."""
        parsed, strays = self.parse_known_args([_usual_flag(word) for word in arguments])
        if unknown := [word[2:].partition("=")[0] for word in strays if word.startswith("--")]:
            RunConfig(**dict.fromkeys(unknown, ""))  # raises, with the nearest real option
        if strays:
            self.error(f"{strays[0]} belongs to no option; separate several values with commas")
        names = (*RunConfig.model_fields, *PRECISION_SWITCHES, *MASK_SWITCHES)
        from_file = read_run_file(parsed.run_file) if parsed.run_file else {}
        return _overlay(from_file, {name: getattr(parsed, name) for name in names}), parsed


def describe(name: str) -> str:
    field = RunConfig.model_fields[name]
    if field.default in (None, (), {}) or field.default is False:
        return str(field.description)
    default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    return f"{field.description} Default: {str(default).lower()}."


def _overlay(from_file: dict[str, Any], flags: dict[str, Any]) -> RunConfig:
    given = {name: value for name, value in flags.items() if value is not None}
    # A flag also displaces the file's other way of saying the same thing.
    rivals = [
        {"precision", *PRECISION_SWITCHES},
        {"train_on", *MASK_SWITCHES},
        {"max_steps", "num_train_epochs"},
        {"warmup_steps", "warmup_ratio"},
    ]
    displaced = {name for names in rivals if names & given.keys() for name in names}
    # The file's dataset_config goes with the data sets that it was written for.
    if (sources := from_file.keys() & {"dataset", "eval_dataset"}) and sources <= given.keys():
        displaced.add("dataset_config")
    return RunConfig(**{name: from_file[name] for name in from_file.keys() - displaced} | given)


def _usual_flag(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{usual_name(name)}{equals}{value}"


def _is_switch(annotation: Any) -> bool:
    return annotation is bool or bool in get_args(annotation)


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def _hint(annotation: Any) -> str:
    return "|".join(_choices(annotation)) or "VALUE"


def positive_integer(text: str) -> int:
    if not text.isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number, 1 or more")
    return int(text)
