"""Shows progress as a bar on a terminal, and as plain lines elsewhere and in the log file."""

import math
import shutil
import sys
import time
from datetime import timedelta
from typing import Self

import rich.console
import rich.progress
from rich.progress_bar import ProgressBar
from rich.text import Text

from dstrain.core.logs import log_file, terminal
from dstrain.core.logs.messages import is_speaking, one_line, say
from dstrain.core.protocols import Callback, Metrics, Progress

_SECONDS_BETWEEN_DRAWS = 0.1
_NARROWEST_BAR, _WIDEST_BAR = 5, 30
_METRIC_FORMATS = {
    "loss": "loss {:.4f}",
    "mean_token_accuracy": "token accuracy {:.1%}",
    "rewards/accuracies": "reward accuracy {:.1%}",
    "reward": "reward {:.3g}",
    "completions/mean_length": "length {:.3g}",
    "accuracy": "accuracy {:.3g}",  # which may be a user's metric, on any scale
    "grad_norm": "grad norm {:.3g}",
    "learning_rate": "lr {:.3g}",
}
_SECONDS_BETWEEN_LINES = 5


class Console(Callback):
    def __init__(self, unit: str, seconds_between_lines: float) -> None:
        self._unit, self._pause = unit, seconds_between_lines
        self._last_line = self._last_draw = -math.inf
        self._has_bar = is_speaking() and terminal.is_terminal()
        self._logged: Metrics = {}
        self._first_step, self._started = 0, time.monotonic()

    def on_start(self, progress: Progress) -> None:
        self._first_step, self._started = progress.step, time.monotonic()
        self._draw(progress)

    def on_log(self, progress: Progress, metrics: Metrics) -> None:
        self._logged = metrics
        is_last = progress.step == progress.total_steps
        if is_last or time.monotonic() - self._last_line >= self._pause:
            self._last_line = time.monotonic()
            write = log_file.write if self._has_bar and not is_last else say
            text = f"{self._format_metrics(progress)}  {self._format_speed(progress)}"
            write(f"step {progress.step}/{progress.total_steps}  {text}")

    def on_evaluate_start(self, progress: Progress) -> None:
        self._draw(progress, "evaluating")

    def on_evaluate(self, progress: Progress, metrics: Metrics) -> None:
        text = "  ".join(f"{one_line(name)} {value:.4f}" for name, value in metrics.items())
        say(f"step {progress.step}/{progress.total_steps}  {text}")
        self._draw(progress)
        if progress.step == 0:  # Keep the first evaluation out of the estimate of time left.
            self._started = time.monotonic()

    def on_step(self, progress: Progress) -> None:
        if self._has_bar and time.monotonic() - self._last_draw >= _SECONDS_BETWEEN_DRAWS:
            self._draw(progress)

    def on_save_start(self, progress: Progress) -> None:
        self._draw(progress, "saving")

    def on_save(self, progress: Progress) -> None:
        self._draw(progress)

    def on_end(self, progress: Progress) -> None:
        if self._has_bar:
            terminal.unpin()

    def _format_metrics(self, progress: Progress) -> str:
        logged = self._logged
        parts = [form.format(logged[key]) for key, form in _METRIC_FORMATS.items() if key in logged]
        return "  ".join([*parts, f"epoch {progress.epoch:.2f}"])

    def _format_speed(self, progress: Progress, activity: str = "") -> str:
        logged, parts = self._logged, []
        if logged:
            parts.append(f"{logged[f'{self._unit}_per_second']:,.0f} {self._unit}/s")
        if "utilisation" in logged:
            parts.append(f"{logged['utilisation']:.0%} MFU")
        if "peak_memory_bytes" in logged:
            parts.append(f"{logged['peak_memory_bytes'] / 2**30:.1f} GiB")
        if activity:
            parts.append(activity)
        elif done := progress.step - self._first_step:
            step_seconds = (time.monotonic() - self._started) / done
            left = timedelta(seconds=round(step_seconds * (progress.total_steps - progress.step)))
            parts.append(f"{left} left")
        return "  ".join(parts)

    def _draw(self, progress: Progress, activity: str = "") -> None:
        if not self._has_bar:
            return
        self._last_draw = time.monotonic()
        count = f"{progress.step}/{progress.total_steps}"
        status = self._format_speed(progress, activity)
        width = shutil.get_terminal_size().columns - 1  # A line that wraps cannot be erased.
        bar_width = min(_WIDEST_BAR, width - len(count) - len(status) - 2)
        canvas = rich.console.Console(width=width)
        line = Text.assemble((count, "bold"), " ")
        if bar_width >= _NARROWEST_BAR:
            bar = ProgressBar(progress.total_steps, progress.step, bar_width, complete_style="cyan")
            for part in canvas.render(bar):
                line.append(part.text, part.style)
            line.align("left", len(count) + bar_width + 2)
        with canvas.capture() as drawn:
            canvas.print(line.append(status), end="", no_wrap=True, overflow="crop")
        terminal.pin(f"{self._format_metrics(progress)[:width]}\n{drawn.get()}")


class ExampleCounter:
    def __init__(self, title: str, total: int) -> None:
        self._title, self._total, self._done = title, total, 0
        self._started = self._last_line = time.monotonic()
        console = rich.console.Console(stderr=True)
        self._has_bar = is_speaking() and sys.stderr.isatty() and not console.is_dumb_terminal
        self._bar = rich.progress.Progress(
            rich.progress.TextColumn(f"{title:10}"),
            rich.progress.BarColumn(),
            rich.progress.MofNCompleteColumn(),
            rich.progress.TimeRemainingColumn(),
            console=console,
            transient=True,
            redirect_stdout=False,
        )
        self._task = self._bar.add_task("", total=total)

    def __enter__(self) -> Self:
        if self._has_bar:
            self._bar.start()
        return self

    def advance(self, count: int) -> None:
        self.reach(self._done + count)

    def reach(self, done: int) -> None:
        self._done, now = min(done, self._total), time.monotonic()
        self._bar.update(self._task, completed=self._done)
        is_due = now - self._last_line >= _SECONDS_BETWEEN_LINES and 0 < self._done < self._total
        if is_due and not self._has_bar:
            self._last_line = now
            self._say((now - self._started) * (self._total / self._done - 1), "left")

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        if self._has_bar:
            self._bar.stop()
        if kind is None:
            self._say(time.monotonic() - self._started, "taken")

    def _say(self, seconds: float, word: str) -> None:
        duration = timedelta(seconds=round(seconds))
        say(f"{self._title:11}{self._done:,}/{self._total:,} examples  {duration} {word}")
