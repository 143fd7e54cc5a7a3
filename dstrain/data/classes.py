"""Interpret a classifier's labels, as the names of classes or as numbers to regress on."""

import functools
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

from dstrain.core.errors import UserError, nearest
from dstrain.core.logs.messages import notice
from dstrain.data.rows import BadRow, as_text

MOST_CLASSES = 100_000
_MANY_FOR_NUMBERS = 100


@dataclass(frozen=True)
class Classes:
    names: tuple[str, ...]  # empty for regression

    @classmethod
    def of_model(cls, config: Any) -> "Classes":
        names = [config.id2label[index] for index in range(config.num_labels)]
        return cls(tuple(map(str, names)) if len(names) > 1 else ())

    @classmethod
    def of_labels(
        cls, labels: Collection[str], problem_type: str | None, models_own: "Classes | None"
    ) -> "Classes":
        """Return the classes: the model's own if they cover every label, so its head is kept."""
        numbers = [_number(label) for label in labels]
        are_numbers = None not in numbers
        is_fractional = are_numbers and any(number % 1 for number in filter(None, numbers))
        is_own_usable = models_own and (models_own.names or not problem_type)
        if models_own and is_own_usable and models_own.takes(labels):
            return models_own
        if is_fractional and not problem_type:
            return REGRESSION
        _check_distinct(labels, are_numbers and not problem_type)
        return cls(tuple(sorted(labels, key=float) if are_numbers else sorted(labels)))

    @property
    def is_regression(self) -> bool:
        return not self.names

    def takes(self, labels: Collection[str]) -> bool:
        return all(self._find(label) is not None for label in labels)

    def target(self, label: str) -> float:
        """Return the index of a label's class, or its value in regression."""
        if (found := self._find(label)) is not None:
            return found
        if self.is_regression:
            raise BadRow(f"the label {label!r} is not a number, as regression needs\nFix the row.")
        match = nearest(label, self.names)
        raise BadRow(
            f"the label {label!r} is not one of the {len(self.names)} classes that are trained"
            + (f"; did you mean {match!r}?" if match else "")
            + "\nFix the row, or list every class in --class_names."
        )

    def as_config(self) -> dict[str, Any]:
        names = self.names or ("LABEL_0",)
        return {
            "id2label": dict(enumerate(names)),
            "label2id": {name: index for index, name in enumerate(names)},
            "problem_type": "regression" if self.is_regression else "single_label_classification",
        }

    def _find(self, label: str) -> float | None:
        if self.is_regression:
            return _number(label)
        return self._indices.get(label, self._indices.get(label.lower()))

    @functools.cached_property
    def _indices(self) -> dict[str, int]:
        """Map names, in any case, to indices. An index works too, unless names are numbers."""
        exact = {name: index for index, name in enumerate(self.names)}
        are_words = all(_number(name) is None for name in self.names)
        numbered = {str(index): index for index in exact.values() if are_words}
        return numbered | {name.lower(): index for name, index in exact.items()} | exact


REGRESSION = Classes(())


def as_label(value: Any, field: str) -> str:
    """Return a label as text, which is the same whether a file holds 1, "1" or 1.0."""
    if isinstance(value, list):
        raise BadRow(f"{field} is a list, but a row can have only one label\nFix the row.")
    text = (str(value) if isinstance(value, bool) else as_text(value, field)).strip()
    if not text or (isinstance(value, float) and not math.isfinite(value)):
        raise BadRow(f"{field} is empty\nFix the row.")
    if text.lower() in ("true", "false"):
        return text.lower()
    return re.sub(r"^(-?\d+)\.0+$", r"\1", text)


def _number(text: str) -> float | None:
    is_number = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", text)
    return float(text) if is_number else None


def _check_distinct(labels: Collection[str], may_be_values: bool) -> None:
    if len(labels) < 2:
        raise UserError(
            f"every training row has the label {next(iter(labels))!r}\n"
            "Check --label_column; a classifier needs two classes or more."
        )
    if len(labels) > MOST_CLASSES:
        raise UserError(
            f"the rows have over {MOST_CLASSES:,} different labels\n"
            "Check --label_column, or pass --problem_type regression."
        )
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        if (other := spellings.setdefault(label.lower(), label)) != label:
            raise UserError(
                f"the labels {other!r} and {label!r} differ only in letter case\n"
                "List the classes in --class_names: one of them to join the two, or both."
            )
    if all(re.fullmatch(r"-?\d+(,\d+)?", label) for label in labels) and "," in "".join(labels):
        raise UserError(
            "the labels look like numbers with a decimal comma\n"
            "Write them with a point, or list them in --class_names if they are classes."
        )
    if may_be_values and len(labels) > _MANY_FOR_NUMBERS:
        notice(
            f"the labels are {len(labels):,} whole numbers, taken as classes; if they are values, "
            "pass --problem_type regression"
        )
