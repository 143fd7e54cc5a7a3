"""Sends what libraries print, log and warn of to the log file instead of the console.

Their errors stay on the console, and so does all that the user's own code causes. What native code
writes to the file descriptors is left alone, since that is how NCCL and a crash report. Nothing is
kept from the console while there is no file to put it in.
"""

import contextlib
import logging
import sys
import traceback
import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TextIO, cast

from dstrain.core.logs import log_file, terminal
from dstrain.core.logs.redaction import printable, redact

_LOGGERS = (
    "DeepSpeed",
    "torch",
    "transformers",
    "peft",
    "datasets",
    "huggingface_hub",
    "bitsandbytes",
)
_LIBRARIES = {*map(str.lower, _LOGGERS), "wandb", "tensorboard", "triton", "tqdm", "click"}
_USER_FACING_MODULES = (
    "dstrain.workflows.trainer.custom",
    "dstrain.core.logs.messages",
    "deepspeed.profiling",
)
_RELAY_MODULES = ("dstrain.core.logs", "wandb.sdk.lib.console_capture")

warnings_logged = 0
_is_redirecting = False


@contextlib.contextmanager
def redirected() -> Iterator[None]:
    """Capture libraries' output. Nest it to capture libraries that were imported meanwhile."""
    with contextlib.ExitStack() as stack:
        if not _is_redirecting:
            stack.enter_context(_streams_and_warnings_redirected())
        for logger in _library_loggers():
            stack.enter_context(_logger_redirected(logger))
        yield


class _StreamFilter:
    """Replaces stdout or stderr, and keeps libraries' own output off the console."""

    def __init__(self, stream: TextIO) -> None:
        self.unfiltered, self._unfinished = stream, ""

    def write(self, text: str) -> int:
        caller = _cause() if _is_redirecting else "dstrain.core.logs.messages"
        if caller is not None or not log_file.is_kept():
            terminal.write_above(text, self.unfiltered)
        if caller != "dstrain.core.logs.messages":  # That module writes to the log itself.
            lines, _, rest = (self._unfinished + text).rpartition("\n")
            self._unfinished = rest.rpartition("\r")[2]  # Keep a progress bar's last state only.
            if lines:
                log_file.write(lines)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.unfiltered, name)


class _ToLog(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        global warnings_logged
        try:
            text = f"{record.name}: {record.levelname.lower()}: {self.format(record)}"
        except Exception:
            self.handleError(record)
            return
        log_file.write(text)
        warnings_logged += record.levelno == logging.WARNING
        if record.levelno >= (logging.ERROR if log_file.is_kept() else logging.WARNING):
            with contextlib.suppress(OSError):
                stream = getattr(sys.stderr, "unfiltered", sys.stderr)
                terminal.write_above(f"{printable(redact(text))}\n", stream)


def _cause() -> str | None:
    """Return the module that caused this output, or None if a library wrote it unprompted."""
    is_from_library = False
    for frame, _ in traceback.walk_stack(sys._getframe()):
        module = str(frame.f_globals.get("__name__"))
        package = module.partition(".")[0]
        if module.startswith(_USER_FACING_MODULES):
            return module
        if package in sys.stdlib_module_names or module.startswith(_RELAY_MODULES):
            continue
        if package in _LIBRARIES:
            is_from_library = True
        elif package == "dstrain":
            break
        else:
            return module
    return None if is_from_library else "dstrain"


@contextlib.contextmanager
def _streams_and_warnings_redirected() -> Iterator[None]:
    global _is_redirecting, warnings_logged
    show = warnings.showwarning

    def show_or_log(message: Any, category: Any, filename: str, line: int, *rest: Any) -> None:
        global warnings_logged
        if log_file.is_kept() and _cause() is None:
            warnings_logged += 1
            log_file.write(warnings.formatwarning(message, category, filename, line))
        else:
            show(message, category, filename, line, *rest)

    _is_redirecting, warnings_logged = True, 0
    warnings.showwarning = cast(Any, show_or_log)
    try:
        with (
            log_file.held(),
            contextlib.redirect_stdout(cast(TextIO, _StreamFilter(sys.stdout))),
            contextlib.redirect_stderr(cast(TextIO, _StreamFilter(sys.stderr))),
        ):
            yield
    finally:
        _is_redirecting, warnings.showwarning = False, show


def _library_loggers() -> list[logging.Logger]:
    """Return each library's logger, and its descendants that do not propagate, such as torch's."""
    below = [
        logger
        for name, logger in list(logging.root.manager.loggerDict.items())
        if isinstance(logger, logging.Logger) and not logger.propagate
        if "." in name and name.partition(".")[0] in _LOGGERS
    ]
    return [*map(logging.getLogger, _LOGGERS), *below]


@contextlib.contextmanager
def _logger_redirected(logger: logging.Logger) -> Iterator[None]:
    to_console = [one for one in logger.handlers if type(one) in (logging.StreamHandler, _ToLog)]
    to_log, propagated = _ToLog(), logger.propagate
    was_silenced = log_file.is_kept() and logger.level == logging.ERROR
    logger.handlers = [*(one for one in logger.handlers if one not in to_console), to_log]
    logger.propagate = False
    if was_silenced:  # It was silenced only to keep the console clean.
        logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        added = [one for one in logger.handlers if one not in (to_log, *to_console)]
        logger.handlers = [*to_console, *added]
        logger.propagate = propagated
        if was_silenced:
            logger.setLevel(logging.ERROR)
