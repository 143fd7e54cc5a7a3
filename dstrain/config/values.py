"""The pydantic types of options, which accept the ways that a shell or an editor spells them."""

import glob
import itertools
import json
import os
import re
from decimal import Decimal
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field

from dstrain.config.source_entry import SourceEntry, checked_entry
from dstrain.core import limits


def parse_scalar(value: Any) -> Any:
    """Return the number, boolean, null or list that a string spells, or else the value itself."""
    if isinstance(value, list | tuple):
        return [parse_scalar(item) for item in value]
    if not isinstance(value, str):
        return value
    word = value.strip().lower()
    for parse in (_json, float):
        try:
            return parse("null" if word == "none" else word)
        except ValueError:
            continue
    return value


def _number(value: Any) -> Any:
    number = parse_scalar(value)
    if isinstance(number, bool):
        raise ValueError("should be a number")
    return number


def _expand_home(text: str) -> str:
    return os.path.expanduser(text)  # noqa: PTH111 - Path would rewrite "./x" and URLs


def _json(text: str) -> Any:
    depths = itertools.accumulate((c in "[{") - (c in "]}") for c in text)
    if max(depths, default=0) > limits.NESTING:
        raise ValueError(f"is nested more than {limits.NESTING} levels deep")
    return json.loads(text)


def is_template(text: str) -> bool:
    """Return whether the text is Jinja, where it could also be a name or a path."""
    return "{{" in text or "{%" in text


def _words(value: Any) -> Any:
    if isinstance(value, int | float) and not isinstance(value, bool):
        return [value]
    if not isinstance(value, str):
        return [value] if callable(value) else value
    if re.match(r'\s*\[\s*["\d\]{]', value):  # a JSON list, unlike the token [PAD]
        return _json(value)
    return [word.strip() for word in value.split(",") if word.strip()]


def _keywords(value: Any) -> Any:
    value = _pairs(value)
    if isinstance(value, dict):
        return {name: parse_scalar(item) for name, item in value.items()}
    return value


def _pairs(value: Any) -> Any:
    if isinstance(value, str) and value.lstrip().startswith("{"):
        value = _json(value)
    elif isinstance(value, str):
        pairs = [word.partition("=") for word in re.split(r",(?![^\[]*\])", value) if word.strip()]
        if not all(equals for _, equals, _ in pairs):
            raise ValueError("should be JSON or name=value,name=value")
        value = {name.strip(): text.strip() for name, _, text in pairs}
    return value


def _seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    text = value.lower().replace(" ", "")
    part = r"(\d++(?:\.\d++)?)(d|h|min|m|s|$)"
    if not re.fullmatch(f"(?:{part})+", text):
        raise ValueError("should be a duration such as 90s, 15m or 3h50m")
    unit_seconds = {"d": 86400, "h": 3600, "min": 60, "m": 60, "s": 1, "": 1}
    return sum(float(amount) * unit_seconds[unit] for amount, unit in re.findall(part, text))


def _bytes(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    size = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgt])(ib|b|i|)|(\d+)b?", value.lower().replace(" ", ""))
    if not size:
        raise ValueError("should be a size such as 6GiB or 500MB")
    amount, prefix, unit, plain = size.groups()
    base = 1000 if unit == "b" else 1024  # a bare 6G is binary, as it is to SLURM and Docker
    return int(plain or Decimal(amount) * base ** (1 + "kmgt".index(prefix)))


def _sources(value: Any) -> Any:
    """Parse one data source, a list of them, or a mapping of them by name."""
    if isinstance(value, str) and not _names_files(_expand_home(value)):
        words = _words(value)
        if words and all(re.match(r"\w+=", str(word)) for word in words):
            value = dict(word.split("=", 1) for word in words)
        elif len(words) > 1 or any(isinstance(word, dict) for word in words):
            value = words
    if type(value) is dict and "path" in value and value.keys() <= SourceEntry.model_fields.keys():
        value = [value] if len(value) > 1 else value  # Alone, `path` is the name of a source.
    if type(value) is dict:
        return {str(name): _source(source) for name, source in value.items()}
    return list(map(_source, value)) if isinstance(value, list | tuple) else _source(value)


def _names_files(text: str) -> bool:
    """Commas and equals signs separate sources, unless they are part of a real path."""
    return os.path.exists(text) or any(glob.iglob(text, recursive=True))  # noqa: PTH110, PTH207


def _source(value: Any) -> Any:
    if isinstance(value, str | os.PathLike) and os.fspath(value):
        return _expand_home(os.fspath(value))
    if type(value).__module__.startswith("datasets."):
        return value
    if type(value) is dict:
        return (entry := checked_entry(value)) | {"path": _expand_home(entry["path"])}
    raise ValueError("should be a path, a hub name or a `datasets` object")


def _count_or_share(value: Any) -> Any:
    number = _number(value)
    if isinstance(number, int | float) and 0 < number < 2**63 and (number < 1 or number % 1 == 0):
        return number if number < 1 else int(number)
    raise ValueError("should be a whole number from 1, or a share between 0 and 1")


Sources = Annotated[Any, BeforeValidator(_sources)]
FoldCase = BeforeValidator(lambda value: value.lower() if isinstance(value, str) else value)
Natural = Annotated[int, Field(ge=0, lt=2**63), BeforeValidator(_number)]
Count = Annotated[int, Field(ge=1, lt=2**63), BeforeValidator(_number)]
CountOrShare = Annotated[int | float, BeforeValidator(_count_or_share)]
BatchSize = Annotated[Count, Field(le=limits.BATCH_SIZE)]
Length = Annotated[Count, Field(le=limits.TOKENS)]
Seed = Annotated[int, Field(ge=0, lt=2**32), BeforeValidator(_number)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_number)]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), BeforeValidator(_number)]
Fraction = Annotated[float, Field(ge=0, le=1), BeforeValidator(_number)]
Beta = Annotated[float, Field(ge=0, lt=1), BeforeValidator(_number)]
Seconds = Annotated[float, Field(gt=0, le=limits.SECONDS), BeforeValidator(_seconds)]
Bytes = Annotated[int, Field(gt=0, lt=2**63), BeforeValidator(_bytes)]
_PathAsText = BeforeValidator(lambda x: os.fspath(x) if isinstance(x, os.PathLike) else x)
Location = Annotated[str, Field(min_length=1), _PathAsText, AfterValidator(_expand_home)]
Commas = BeforeValidator(_words)
Words = Annotated[tuple[str, ...], Commas]
Pairs = BeforeValidator(_pairs)
Keywords = Annotated[dict[str, Any], BeforeValidator(_keywords)]
