"""The command-line flags, which are generated from RunConfig."""

import argparse
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NoReturn, get_args, get_origin

from dstrain.config.dialects.recognising import DIALECTS
from dstrain.config.options import TASK_NAMES, RunConfig, declared
from dstrain.config.run_file import overlay, read_with_flags
from dstrain.config.spellings import ALIASES, MASK_SWITCHES, PRECISION_SWITCHES, usual_name
from dstrain.core.errors import UserError

_POINTERS = ("latest", "best")  # files that name a checkpoint
_SWITCH: dict[str, Any] = {"nargs": "?", "const": "true", "metavar": "true|false"}


class Parser(argparse.ArgumentParser):
    """This parser raises UserError on a mistake, and accepts --max-steps for --max_steps."""

    def __init__(self, command: str, description: str | None, takes_folder: bool = False) -> None:
        """With `takes_folder`, the folder of a run or a model may stand in for a run file."""
        super().__init__(f"dstrain {command}", description=description, allow_abbrev=False)
        self.command, self.takes_folder = command, takes_folder

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}\nSee `{self.prog} --help`.")

    def add_run_options(self) -> None:
        self.usage = "%(prog)s [RUN_FILE] [--option VALUE ...]"
        folder = ", or a run's folder or checkpoint" if self.takes_folder else ""
        text = f"YAML or JSON{folder}; flags win."
        self.add_argument("run_file", nargs="?", type=Path, metavar="RUN_FILE", help=text)
        self.add_argument("--config", type=Path, metavar="FILE", help="A run file of TRL.")
        dialects = "|".join([*DIALECTS, "dstrain"])
        self.add_argument("--dialect", metavar=dialects, help="Default: what the keys suggest.")
        self.add_argument("--local_rank", help=argparse.SUPPRESS)
        self.add_options(RunConfig.model_fields)

    def add_options(self, wanted: Collection[str], helps: Mapping[str, str] | None = None) -> None:
        """Add a flag for each wanted option of RunConfig. `helps` overrides help texts."""
        groups: dict[str, Any] = {}
        for name in filter(wanted.__contains__, RunConfig.model_fields):
            title, kind = declared(name, "group"), RunConfig.model_fields[name].annotation
            if title not in groups:
                groups[title] = self.add_argument_group(title)
            names = [name, *(alias for alias, meant in ALIASES.items() if meant == name)]
            choices = TASK_NAMES if name == "task" else _choices(kind)
            is_switch = kind is bool or bool in get_args(kind)
            style = _SWITCH if is_switch else {"metavar": "|".join(choices) or "VALUE"}
            text = (helps or {}).get(name, describe(name)).replace("%", "%%")
            groups[title].add_argument(*(f"--{name}" for name in names), help=text, **style)
        for name in PRECISION_SWITCHES:
            groups["Layout"].add_argument(f"--{name}", help=f"--precision {name}.", **_SWITCH)
        if "train_on" in wanted:
            for name in MASK_SWITCHES:
                text = "false is --train_on all."
                groups["Examples"].add_argument(f"--{name}", help=text, **_SWITCH)

    def parse_options(self, arguments: Sequence[str]) -> tuple[dict[str, Any], argparse.Namespace]:
        """Return the options that flags give, and the namespace with the command's own flags."""
        flags, unknown, parsed = self._parse(arguments)
        RunConfig(**unknown)  # It raises, and says how dstrain spells each.
        return flags, parsed

    def parse_run(
        self, arguments: Sequence[str], prefers_trl: bool = False
    ) -> tuple[RunConfig, argparse.Namespace]:
        """Return the run's options. The namespace's `flags` are those that the flags alone give."""
        flags, unknown, parsed = self._parse(arguments)
        if parsed.run_file and parsed.config:
            self.error(f"{parsed.run_file} and --config both name the run file")
        file = parsed.run_file = parsed.run_file or parsed.config
        dialect = parsed.dialect or (parsed.config and "trl")
        parsed.flags = flags | unknown | ({"dialect": dialect} if dialect else {})
        if file and self.takes_folder and (file.is_dir() or file.name in _POINTERS):
            return overlay({}, parsed.flags), parsed
        return overlay(*read_with_flags(file, parsed.flags, prefers_trl)), parsed

    def _parse(
        self, arguments: Sequence[str]
    ) -> tuple[dict[str, Any], dict[str, Any], argparse.Namespace]:
        """Return the flags that are options, those that may be another trainer's, and the rest."""
        own: list[str] = []
        unknown: dict[str, Any] = {}
        words = list(map(_usual_flag, arguments))
        while words:
            flag, equals, value = (word := words.pop(0)).partition("=")
            if not flag.startswith("--") or flag == "--" or flag in self._option_string_actions:
                own.append(word)
                continue
            if flag[2:] in RunConfig.model_fields:
                self.error(f"{self.command} has no use for {flag}")
            has_value = not equals and words and not words[0].startswith("--")
            unknown[flag[2:]] = words.pop(0) if has_value else value or "true"
        parsed, extras = self.parse_known_args(own)
        if extras:
            self.error(f"{extras[0]} belongs to no option; separate several values with commas")
        names = (*RunConfig.model_fields, *PRECISION_SWITCHES, *MASK_SWITCHES)
        flags = {name: getattr(parsed, name, None) for name in names}
        return {name: value for name, value in flags.items() if value is not None}, unknown, parsed


def describe(name: str) -> str:
    field = RunConfig.model_fields[name]
    if field.default in (None, (), {}) or field.default is False:
        return str(field.description)
    default = ",".join(field.default) if isinstance(field.default, tuple) else field.default
    return f"{field.description} Default: {str(default).lower()}."


def _usual_flag(word: str) -> str:
    if not word.startswith("--"):
        return word
    name, equals, value = word[2:].partition("=")
    return f"--{usual_name(name)}{equals}{value}"


def _choices(annotation: Any) -> list[str]:
    if get_origin(annotation) is Literal:
        return list(get_args(annotation))
    return [choice for part in get_args(annotation) for choice in _choices(part)]


def count_up_to(most: int) -> Callable[[str], int]:
    """Return an argparse type for a whole number from 1 to `most`."""

    def count(text: str) -> int:
        if not text.isdecimal() or not 1 <= int(text) <= most:
            problem = f"{text!r} should be a whole number from 1 to {most:,}"
            raise argparse.ArgumentTypeError(problem)
        return int(text)

    return count
