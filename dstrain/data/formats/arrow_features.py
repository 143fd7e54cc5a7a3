"""Turn what Arrow stores back into the rows that were written, as its schema describes them."""

import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from dstrain.data.rows import BadRow

Decoder = Callable[[Any], Any]


def decoded(
    records: Iterable[dict[str, Any]], schema: Any, has_json_text: bool = True
) -> Iterator[dict[str, Any] | BadRow]:
    """Parse JSON features, name the classes, and drop the nulls that Arrow filled in.

    `datasets` has parsed the JSON in the rows that it gives, so they have no JSON text.
    """
    decoders = _field_decoders(schema, has_json_text) | _class_decoders(schema)
    for record in records:
        try:
            values = {
                column: decode(record[column])
                for column, decode in decoders.items()
                if record.get(column) is not None
            }
        except (ValueError, RecursionError):
            yield BadRow("a column of the type JSON holds something that is not\nFix the row.")
        else:
            yield record | values


def without_nulls(value: Any) -> Any:
    """Drop every null in an object, for rows with no schema to tell which nulls Arrow added."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | list):
        return list(map(without_nulls, value))
    return value


def _field_decoders(fields: Iterable[Any], has_json_text: bool) -> dict[str, Decoder]:
    decoders = {field.name: _decoder(field.type, has_json_text) for field in fields}
    return {name: decode for name, decode in decoders.items() if decode}


def _decoder(kind: Any, has_json_text: bool) -> Decoder | None:
    """Return the function that decodes a value of this Arrow type, or None if it needs none."""
    if getattr(kind, "extension_name", None) == "arrow.json":
        return json.loads if has_json_text else None  # A null in it is the author's, and stays.
    import pyarrow

    if pyarrow.types.is_struct(kind):
        # Arrow gives an object every key that another row's has, as null, even in a tool call.
        inner = _field_decoders(kind, has_json_text)
        return lambda value: {
            key: inner[key](item) if key in inner else item
            for key, item in value.items()
            if item is not None
        }
    if pyarrow.types.is_map(kind):
        return dict
    if hasattr(kind, "value_field") and (decode := _decoder(kind.value_type, has_json_text)):
        return lambda items: [None if item is None else decode(item) for item in items]
    return None


def _class_decoders(schema: Any) -> dict[str, Decoder]:
    """Map class indices to names. `datasets` keeps the names in the schema, and -1 for no class."""
    described = json.loads((schema.metadata or {}).get(b"huggingface", "{}"))
    return {
        column: dict(enumerate(feature["names"])).get
        for column, feature in described.get("info", {}).get("features", {}).items()
        if isinstance(feature, dict) and feature.get("_type") == "ClassLabel"
    }
