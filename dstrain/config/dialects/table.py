"""The kinds of key in another trainer's run file, and the table that a dialect makes of them."""

import fnmatch
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from dstrain.config.values import parse_scalar

if TYPE_CHECKING:
    from dstrain.config.dialects.translation import Translation

_OFF: tuple[Any, ...] = (None, False, "no", "", [], {})


@dataclass(frozen=True)
class Renamed:
    """The key's value is that of one option."""

    option: str
    tasks: tuple[str, ...] = ()  # With any other task, the key has no effect.


@dataclass(frozen=True)
class Ruled:
    """One of the dialect's rules translates the key."""

    becomes: str


@dataclass(frozen=True)
class NoEffect:
    """The key does not change what is learnt."""

    topic: str


@dataclass(frozen=True)
class Refused:
    """The key changes what is learnt in a way that dstrain cannot follow, unless it is off."""

    why: str
    harmless: tuple[Any, ...] = _OFF

    def allows(self, value: Any) -> bool:
        return parse_scalar(value) in self.harmless


Key = Renamed | Ruled | NoEffect | Refused
Table = dict[str, Key]


def same(names: str, tasks: str = "") -> Table:
    return renamed(tasks, **{name: name for name in names.split()})


def renamed(tasks: str = "", /, **options: str) -> Table:
    return {name: Renamed(option, tuple(tasks.split())) for name, option in options.items()}


def ruled(names: str, becomes: str) -> Table:
    return dict.fromkeys(names.split(), Ruled(becomes))


def no_effect(topic: str, names: str) -> Table:
    return dict.fromkeys(names.split(), NoEffect(topic))


def refused(why: str, names: str = "", **harmless: Any) -> Table:
    """Refuse the named keys unless they are off, and the keywords unless they have that value."""
    table: Table = dict.fromkeys(names.split(), Refused(why))
    return table | {name: Refused(why, (value,)) for name, value in harmless.items()}


def look_up(table: Table, name: str) -> Key | None:
    """Return the key's entry. A name with `*` in a table stands for a family of keys."""
    patterns = (key for pattern, key in table.items() if fnmatch.fnmatchcase(name, pattern))
    return table.get(name) or next(patterns, None)


@dataclass(frozen=True)
class Dialect:
    title: str
    keys: Table
    defaults: Mapping[str, Any]  # by the trainer's own keys, where they differ from dstrain's
    task_of: Callable[["Translation"], str]
    rules: Sequence[Callable[["Translation"], None]]
    data_keys: tuple[str, ...]  # --dataset takes the place of these.
