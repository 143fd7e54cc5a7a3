"""Failures that the user can fix."""

import difflib
from collections.abc import Iterable, Mapping

from dstrain.core.logs.redaction import printable, redact


class UserError(Exception):
    """A failure whose message names the cause and the fix. It is shown without a traceback."""

    def __str__(self) -> str:
        return printable(redact(super().__str__()))

    @classmethod
    def listing(cls, heading: str, problems: Iterable[str], fix: str = "") -> "UserError":
        """One message for several problems, so that one edit can fix them all."""
        return cls("\n".join([heading, *(f"  {problem}" for problem in problems), fix]).rstrip())


def nearest(name: str, known: Iterable[str]) -> str | None:
    """The known name that `name` is most likely a misspelling of."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: str, known: Iterable[str]) -> str:
    """A phrase that offers the nearest known name, or failing that all of them."""
    known = list(known)
    match = nearest(name, known)
    return f"did you mean {match}?" if match else f"choose from {', '.join(known) or 'nothing'}"


def metric_in(metrics: Mapping[str, float], name: str) -> float:
    if name not in metrics:
        raise UserError(
            f"the metric {name} never appears in an evaluation; {suggest(name, metrics)}"
        )
    return metrics[name]


def first_line(error: BaseException) -> str:
    """The gist of a library's exception, to quote in a message of our own."""
    return next(iter(redact(str(error)).strip().splitlines()), type(error).__name__)[:300]


class Unsupported(NotImplementedError):
    """This model cannot take a faster path. The message gives the reason in a user's words."""
