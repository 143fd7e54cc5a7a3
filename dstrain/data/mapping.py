"""Rename and reformat the columns and messages of one source, as its entry asks."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn, TypeGuard

import jinja2
from jinja2 import meta, nodes
from jinja2.sandbox import SandboxedEnvironment

from dstrain.config.source_entry import SourceEntry
from dstrain.config.values import is_template
from dstrain.core.errors import UserError, first_line
from dstrain.core.files import fingerprint
from dstrain.data.rows import BadColumns, BadRow, Bookmark, Fields, Row, folded, from_json

# A source may lack the column for one of these. Any other is a mistake in its entry.
_OPTIONAL = {"system", "tools", "images", "history", "input", "chat_template_kwargs"}
_MAPPINGS = {"columns", "message_keys", "roles", "image_folder"}


class _Absent(jinja2.Undefined):
    """A template may test a column that the row lacks, but not write it."""

    def __str__(self) -> NoReturn:
        self._fail_with_undefined_error()


class _Environment(SandboxedEnvironment):
    def getitem(self, obj: Any, argument: Any) -> Any:
        """Look a column up by its name alone, where Jinja would take `items` for a method."""
        if isinstance(obj, dict) and argument not in obj:
            return self.undefined(obj=obj, name=argument)
        return super().getitem(obj, argument)


_JINJA = _Environment(undefined=_Absent, keep_trailing_newline=True)
_compiled = functools.cache(_JINJA.from_string)


def _is_key(node: Any) -> TypeGuard[nodes.Const]:
    return isinstance(node, nodes.Const) and isinstance(node.value, str)


@dataclass(frozen=True)
class RowMapping:
    entry: SourceEntry

    @classmethod
    def of(cls, entry: SourceEntry) -> "RowMapping | None":
        for name, text in entry.columns.items():
            try:
                _compiled(text if is_template(text) else "")
            except jinja2.TemplateSyntaxError as error:
                raise UserError(
                    f"{entry.path}: the template of the column {name} is not valid Jinja: "
                    f"{error.message}\nFix it."
                ) from None
        return cls(entry) if any(getattr(entry, key) for key in _MAPPINGS) else None

    def is_row(self, fields: Any) -> bool:
        """Return whether these are the source's columns, and not a title or a wrapper."""
        return not self._columns_read.isdisjoint(folded(fields))

    @functools.cached_property
    def _columns_read(self) -> set[str]:
        names: set[str] = set()
        for text in self.entry.columns.values():
            if not is_template(text):
                names.add(text)
                continue
            tree = _JINJA.parse(text)
            names |= meta.find_undeclared_variables(tree)
            names |= {one.arg.value for one in tree.find_all(nodes.Getitem) if _is_key(one.arg)}
        return {name.strip().lower() for name in names}

    def __call__(self, row: Row) -> Row:
        if isinstance(row.fields, BadRow):
            return row
        try:
            fields = self._selected(row.fields) if self.entry.columns else row.fields
        except BadRow as problem:
            return replace(row, fields=problem)
        if self.entry.message_keys or self.entry.roles:
            fields = {name: self._with_usual_messages(cell) for name, cell in fields.items()}
        return replace(row, fields=fields, folder=Path(self.entry.image_folder or row.folder))

    def _selected(self, written: Fields) -> Fields:
        present, names = folded(written), folded(dict.fromkeys(written, ""))
        fields: Fields = {}
        for name, text in self.entry.columns.items():
            if is_template(text):
                given = {str(key): cell for key, cell in written.items() if cell is not None}
                fields[name] = _rendered(name, text, present | given)
            elif (column := text.strip().lower()) in names:
                fields[name] = present.get(column)
            elif name not in _OPTIONAL:
                raise BadColumns(
                    f"the row has no column {text}; its columns are {', '.join(map(str, written))}"
                    f"\nFix the column that the source's entry names for {name}."
                )
        return fields

    def _with_usual_messages(self, cell: Any) -> Any:
        value = from_json(cell) if isinstance(cell, str) and cell[:1] in "[{" else cell
        messages = value if isinstance(value, list) else [value]
        speaker = {self.entry.message_keys.get("role", "role"), "from"}
        if not messages or not all(isinstance(m, dict) and speaker & m.keys() for m in messages):
            return cell
        messages = list(map(self._usual_message, messages))
        return messages if isinstance(value, list) else messages[0]

    def _usual_message(self, written: Fields) -> Fields:
        keys = {own: usual for usual, own in self.entry.message_keys.items() if own in written}
        message = {key: value for key, value in written.items() if key not in keys}
        message |= {usual: written[own] for own, usual in keys.items()}
        key = "role" if "role" in message else "from"
        for usual, own in self.entry.roles.items():
            if message[key] in ([own] if isinstance(own, str) else own):
                return message | {key: usual}
        return message


def _rendered(name: str, template: str, fields: Fields) -> str:
    try:
        return _compiled(template).render(fields | {"row": fields})
    except Exception as error:  # A template can fail as any Python expression can.
        raise BadRow(
            f"the template of the column {name} fails: {first_line(error)}\n"
            "Fix the row, or the source's entry."
        ) from None


@dataclass(frozen=True)
class MappedShard:
    shard: Any
    mapping: RowMapping

    def rows(self, start: Bookmark) -> Iterator[Row]:
        return map(self.mapping, self.shard.rows(start))

    def fingerprint(self, thorough: bool) -> str | None:
        content = self.shard.fingerprint(thorough)
        return content and content + fingerprint(self.mapping.entry.model_dump(include=_MAPPINGS))


def unmapped(shard: Any) -> Any:
    return shard.shard if isinstance(shard, MappedShard) else shard
