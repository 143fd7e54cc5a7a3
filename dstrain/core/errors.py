"""Defines the errors that the user can fix, and helps to word them."""

import difflib
from collections.abc import Iterable, Mapping

from dstrain.core.logs.redaction import printable, redact


class UserError(Exception):
    """A failure that the user can fix, such as a bad option or an unreadable file.

    Its one argument is a message that names the cause and the fix. `str(error)` masks secrets. The
    command line prints it without a traceback, and exits with status 2.

    Example:
        >>> try:
        ...     dstrain.train("missing.yaml")
        ... except dstrain.UserError as error:
        ...     print(error)
    """

    def __str__(self) -> str:
        return printable(redact(super().__str__()))

    @classmethod
    def listing(cls, heading: str, problems: Iterable[str], fix: str = "") -> "UserError":
        """Return one error with `heading`, an indented line for each of `problems`, and `fix`."""
        return cls("\n".join([heading, *(f"  {problem}" for problem in problems), fix]).rstrip())


def nearest(name: str, known: Iterable[str]) -> str | None:
    """Return the known name that `name` most likely misspells, if any is close."""
    by_lower_case = {candidate.lower(): candidate for candidate in known}
    matches = difflib.get_close_matches(name.lower(), by_lower_case, n=1)
    return by_lower_case[matches[0]] if matches else None


def suggest(name: str, known: Iterable[str]) -> str:
    """Return "did you mean" with the nearest known name, or else "choose from" with all."""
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
    """Return the first line of a library's exception, to quote in another message."""
    return next(iter(redact(str(error)).strip().splitlines()), type(error).__name__)[:300]


class Unsupported(NotImplementedError):
    """This model cannot take a faster path. The message gives the reason in a user's words."""
