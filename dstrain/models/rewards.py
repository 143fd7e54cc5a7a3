"""Functions that score generated text, with TRL's signature: rewards, and evaluation metrics."""

import contextlib
import importlib.util
import math
import numbers
import pkgutil
import re
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path
from typing import Any

from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError, first_line, suggest
from dstrain.core.files import fingerprint
from dstrain.data.prompts import Prompt

_ANSWER_COLUMNS = ("answer", "solution", "completion", "ground_truth", "output", "response")
_NUMBER = re.compile(r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")


@dataclass(frozen=True)
class Reply:
    prompt: Prompt
    tokens: Sequence[int]
    text: str

    @property
    def completion(self) -> Any:
        """Return the reply in the form of its prompt: as messages, or as a string."""
        is_chat = isinstance(self.prompt.fields["prompt"], list)
        return [{"role": "assistant", "content": self.text}] if is_chat else self.text


def exact_match(completions: Sequence[Any], **columns: Any) -> list[float | None]:
    """Score 1 if a completion is the row's answer, apart from space around them."""
    return _compared(completions, columns, str.strip)


def last_number(completions: Sequence[Any], **columns: Any) -> list[float | None]:
    """Score 1 if a completion's last number is the last one in the row's answer."""

    def read(text: str) -> Decimal | None:
        found = _NUMBER.findall(text)
        return Decimal(found[-1].replace(",", "")) if found else None

    return _compared(completions, columns, read)


def _compared(completions: Sequence[Any], columns: Any, read: Callable[[str], Any]) -> list[Any]:
    by_name = {name.strip().lower(): values for name, values in columns.items()}
    answers = next((by_name[name] for name in _ANSWER_COLUMNS if name in by_name), None)
    if answers is None:
        raise UserError(f"the rows have none of the columns {', '.join(_ANSWER_COLUMNS)}")

    def value(cell: Any) -> Any:
        is_chat = isinstance(cell, list) and cell and isinstance(cell[-1], dict)
        return None if cell is None else read(str(cell[-1]["content"] if is_chat else cell))

    both = zip(map(value, completions), map(value, answers), strict=True)
    return [None if wanted is None else float(said == wanted) for said, wanted in both]


_BUILT_IN: dict[str, Callable[..., Any]] = {"exact_match": exact_match, "last_number": last_number}


def is_model(given: Any) -> bool:
    """Return whether an entry of --reward_funcs names a reward model, and not a function."""
    return isinstance(given, str) and (Path(given).is_dir() or ("/" in given and ":" not in given))


def names_of(scorers: Sequence[Any]) -> list[str]:
    """Return the names that they are logged under. A repeated one is numbered."""
    names = [
        re.split("[:/]", one.rstrip("/"))[-1]
        if isinstance(one, str)
        else getattr(getattr(one, "func", one), "__name__", type(one).__name__)
        for one in scorers
    ]
    return [f"{one}_{at + 1}" if one in names[:at] else one for at, one in enumerate(names)]


@dataclass(frozen=True)
class TextScorer:
    name: str
    function: Callable[..., Any]
    seconds: float
    answer_column: str | None = None

    @classmethod
    def of(cls, given: Any, options: RunConfig) -> "TextScorer":
        function = given if callable(given) else _BUILT_IN.get(given) or _imported(given)
        column = options.completion_column if function in _BUILT_IN.values() else None
        return cls(names_of([given])[0], function, options.reward_timeout, column)

    def __call__(self, replies: Sequence[Reply]) -> list[float | None]:
        """Return each reply's score, or None where the function does not apply."""
        if not replies:
            return []
        try:
            scores = self._called(replies)
        except _TimedOut:
            raise UserError(
                f"{self.name} took more than {self.seconds:g} s for {len(replies)} replies, the "
                f"first to {_shown(replies[0])}\nFix the function, or raise --reward_timeout."
            ) from None
        except Exception as error:
            culprit = next((one for one in replies if self._fails(one)), replies[0])
            cause = f"{type(error).__name__}: " * (not isinstance(error, UserError))
            raise UserError(
                f"{self.name} failed on the reply to {_shown(culprit)}: {cause}{first_line(error)}"
                "\nFix the function or the row. It is called with prompts, completions, "
                "completion_ids and each column, so let it take **kwargs."
            ) from error
        if not isinstance(scores, list | tuple) or len(scores) != len(replies):
            got = f"{len(scores)} scores" if isinstance(scores, list | tuple) else repr(scores)[:40]
            raise UserError(
                f"{self.name} returned {got} for {len(replies)} replies, the first to "
                f"{_shown(replies[0])}\nReturn a list with a number for each."
            )
        for score, reply in zip(scores, replies, strict=True):
            if score is not None and not (isinstance(score, numbers.Real) and math.isfinite(score)):
                raise UserError(
                    f"{self.name} returned {score!r:.40} for the reply to {_shown(reply)}\n"
                    "Return a finite number, or None where it does not apply."
                )
        return [None if score is None else float(score) for score in scores]

    def _called(self, replies: Sequence[Reply]) -> Any:
        rows = [reply.prompt.fields for reply in replies]
        names = dict.fromkeys(name for row in rows for name in row)
        columns = {name: [row.get(name) for row in rows] for name in names}
        if self.answer_column:
            wanted = self.answer_column.strip().lower()
            found = [values for name, values in columns.items() if name.strip().lower() == wanted]
            columns = {"prompt": columns["prompt"]} | ({"answer": found[0]} if found else {})
        columns["prompts"] = columns.pop("prompt")
        columns["completions"] = [reply.completion for reply in replies]
        columns["completion_ids"] = [list(reply.tokens) for reply in replies]
        with _time_limit(self.seconds):
            scores = self.function(**columns)
        if isinstance(scores, list | tuple):
            return [one.item() if hasattr(one, "item") else one for one in scores]
        return scores.tolist() if hasattr(scores, "tolist") else scores

    def _fails(self, reply: Reply) -> bool:
        try:
            self._called([reply])
        except (Exception, _TimedOut):
            return True
        return False


def _shown(reply: Reply) -> str:
    prompt = reply.prompt.fields["prompt"]
    return repr(str(prompt[-1]["content"] if isinstance(prompt, list) else prompt)[:80])


def _imported(given: str) -> Any:
    place, _, name = given.rpartition(":")
    if not place:
        raise UserError(
            f"{given} is not a built-in way to score text; {suggest(given, _BUILT_IN)}\n"
            "Name your own as file.py:function, and a reward model by its folder or its hub name."
        )
    try:
        if not place.endswith(".py"):
            return pkgutil.resolve_name(given)
        path = Path(place).resolve()
        spec = importlib.util.spec_from_file_location(f"rewards_{fingerprint(str(path))}", path)
        assert spec and spec.loader
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        return getattr(module, name)
    except Exception as error:
        problem = f"{given} cannot be loaded: {type(error).__name__}: {first_line(error)}"
        raise UserError(f"{problem}\nName it as file.py:function.") from None


class _TimedOut(BaseException):
    """It is no Exception, so that the function's own handlers let it through."""


@contextlib.contextmanager
def _time_limit(seconds: float) -> Iterator[None]:
    """Interrupt even a blocking call. SIGALRM stays free, as math verifiers use it themselves."""
    if threading.current_thread() is not threading.main_thread():  # Only the watchdog can, then.
        yield
        return

    def interrupt(*_: Any) -> None:
        raise _TimedOut

    before = signal.signal(signal.SIGVTALRM, interrupt)
    timer = threading.Timer(seconds, signal.pthread_kill, [threading.get_ident(), signal.SIGVTALRM])
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
        timer.join()
        signal.signal(signal.SIGVTALRM, before)
