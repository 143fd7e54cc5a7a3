"""Translates the keys of one run file into options, by its dialect's table and rules."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from dstrain.config.dialects import accelerate
from dstrain.config.dialects.hints import describe_unknown
from dstrain.config.dialects.table import Dialect, NoEffect, Refused, Renamed, Table, look_up
from dstrain.config.dialects.unused import unused_options
from dstrain.config.spellings import reason_of
from dstrain.config.values import Words
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice

T = TypeVar("T")


@dataclass
class Translation:
    dialect: Dialect
    origin: Path | None  # It is None if the keys were all given as flags.
    written: dict[str, Any]
    overrides: Mapping[str, Any]  # These options of dstrain's own will be put on top.
    options: dict[str, Any] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    _ignored: list[str] = field(default_factory=list)
    _problems: list[str] = field(default_factory=list)

    def run(self) -> dict[str, Any]:
        """Return the options, or raise with everything that cannot be translated."""
        self.screen(self.written, self.dialect.keys)
        self.options["task"] = self.overrides.get("task") or self.dialect.task_of(self)
        self.rename(self._values, self.dialect.keys)
        for rule in self.dialect.rules:
            rule(self)
        if self._problems:
            heading = f"{self._name} cannot be run as {self.dialect.title} would run it"
            raise UserError.listing(heading, self._problems, "Change or remove those keys.")
        self.drop(*unused_options(self.options | dict(self.overrides)))
        return self.options

    def tell(self) -> None:
        if os.environ.get("RANK", "0") != "0":  # The ranks have not met yet.
            return
        defaults = ", ".join(self._defaults_used()) or "none"
        notice(
            f"{self._name} is read as {self.dialect.title}'s, for the task {self.task}. "
            f"Its defaults that differ from dstrain's: {defaults}"
        )
        for text in self.notes:
            notice(text)
        if self._ignored:
            keys = ", ".join(dict.fromkeys(self._ignored))
            notice(f"these keys do not change what is learnt, and are left out: {keys}")

    @property
    def task(self) -> str:
        return str(self.options["task"]).lower()

    def get(self, key: str, default: Any = None) -> Any:
        """Return a key's value as it is written, or else the trainer's default."""
        return self._values.get(key, default)

    def typed(self, key: str, kind: type[T], default: T) -> T:
        return self.checked(key, self.get(key, default), kind, default)

    def checked(self, place: str, value: Any, kind: Any, default: T) -> T:
        try:
            typed: T = TypeAdapter(kind).validate_python(value)
        except ValidationError as error:
            self.refuse(place, f"{value!r:.60} {reason_of(error.errors()[0]['msg'])}")
            return default
        return typed

    def words(self, key: str, value: Any = None) -> tuple[str, ...]:
        """Return the key's list, or that given for it, which may be written with commas."""
        empty: tuple[str, ...] = ()
        return self.checked(key, self.get(key, ()) if value is None else value, Words, empty)

    def is_on(self, key: str) -> bool:
        return self.typed(key, bool, False)

    def choice(self, key: str, meanings: Mapping[str, T], default: T, fix: str = "") -> T:
        """Return what the key's value means, and refuse a value that has no meaning here."""
        return self.meaning(key, self.get(key), meanings, default, fix)

    def meaning(
        self, place: str, value: Any, meanings: Mapping[str, T], default: T, fix: str = ""
    ) -> T:
        if value is None:
            return default
        if (word := str(value).lower()) not in meanings:
            self.refuse(place, f"dstrain has no {value}; {fix or 'it has ' + ', '.join(meanings)}")
        return meanings.get(word, default)

    def section(self, place: str, value: Any, keys: Table) -> dict[str, Any]:
        """Return a nested mapping without its empty keys, after screening it by its own table."""
        given: dict[str, Any] = self.checked(place, value or {}, dict[str, Any], {})
        given = {name: one for name, one in given.items() if one is not None}
        self.screen(given, keys, f"{place}.")
        return given

    def screen(self, values: Mapping[str, Any], keys: Table, prefix: str = "") -> None:
        for name, value in values.items():
            match look_up(keys, name):
                case None:
                    self.refuse(prefix + name, describe_unknown(name, keys, self.dialect.title))
                case NoEffect():
                    self.ignore(prefix + name)
                case Refused() as key if not key.allows(value):
                    self.refuse(prefix + name, key.why)

    def rename(self, values: Mapping[str, Any], keys: Table) -> None:
        for name, value in values.items():
            if not isinstance(key := keys.get(name), Renamed):
                continue
            if not key.tasks or self.task in key.tasks:
                self.options[key.option] = value
            elif name not in self.dialect.defaults or name in self.written:
                self.ignore(name)

    def set(self, **options: Any) -> None:
        self.options |= {name: value for name, value in options.items() if value is not None}

    def drop(self, *options: str) -> None:
        """Take options out again, and list the keys that gave them as having no effect."""
        for option in filter(self.options.__contains__, options):
            del self.options[option]
            for name in self.written:
                key = self.dialect.keys.get(name)
                if option == (key.option if isinstance(key, Renamed) else name):
                    self.ignore(name)

    def ignore(self, key: str) -> None:
        self._ignored.append(key)

    def refuse(self, key: str, why: str) -> None:
        self._problems.append(f"{key}: {why}")

    def find(self, relative: str) -> Path:
        """Resolve a path from the working directory, or else from a folder above the run file."""
        folders = self.origin.absolute().parents if self.origin else ()
        candidates = [Path(relative).expanduser(), *(folder / relative for folder in folders)]
        return next(filter(os.path.exists, candidates), candidates[0])

    @property
    def _values(self) -> dict[str, Any]:
        """Return the keys with the defaults. What `accelerate launch` sets comes between them."""
        launched = accelerate.launch_options().items()
        given = {name: value for name, value in launched if name in self.dialect.defaults}
        return {**self.dialect.defaults, **given, **self.written}

    @property
    def _name(self) -> str:
        return str(self.origin or "the command")

    def _defaults_used(self) -> Iterator[str]:
        for name, value in self.dialect.defaults.items():
            key = self.dialect.keys[name]
            option = key.option if isinstance(key, Renamed) else None
            is_used = self.options.get(str(option)) == value and option not in self.overrides
            if is_used and name not in self.written:
                yield f"{name} {str(value).lower()}"
