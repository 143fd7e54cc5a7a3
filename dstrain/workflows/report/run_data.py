"""Reads a run's files for the report, while the run may still be writing them."""

import json
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from dstrain.core.errors import UserError
from dstrain.core.logs.messages import notice
from dstrain.core.logs.redaction import redacted
from dstrain.core.run_files import (
    DS_CONFIG,
    METRICS,
    RECORD,
    SAMPLES,
    STARTS,
    read_record,
    warn_of_altered_logs,
)


@dataclass(frozen=True)
class Run:
    name: str
    folder: Path
    record: dict[str, Any]  # run.json
    ds_config: dict[str, Any]
    series: dict[str, dict[float, float]]  # by metric and step; NaN where it was not finite
    starts: list[dict[str, Any]]
    samples: list[dict[str, Any]]

    @property
    def options(self) -> dict[str, Any]:
        options = self.record.get("options")
        return options if isinstance(options, dict) else {}

    @property
    def step(self) -> int:
        return int(max((max(values) for values in self.series.values()), default=0))

    @property
    def resumes(self) -> list[dict[str, Any]]:
        return [start for start in self.starts if start["step"]]

    def finite(self, metric: str) -> list[tuple[float, float]]:
        values = self.series.get(metric, {})
        return sorted(point for point in values.items() if math.isfinite(point[1]))


def read_runs(paths: Sequence[Path]) -> list[Run]:
    folders = {folder.resolve(): folder for path in paths for folder in _run_folders(path)}
    runs = list(map(_read_run, folders.values()))
    uses = Counter(run.name for run in runs)
    return [replace(run, name=_unique_name(run)) if uses[run.name] > 1 else run for run in runs]


def _unique_name(run: Run) -> str:
    name, folder = run.options.get("run_name"), redacted(str(run.folder))
    return f"{name} ({folder})" if name else str(folder)


def _run_folders(path: Path) -> list[Path]:
    """Return the runs that a path means: a run's folder, a file in it, or a folder of runs."""
    if not path.exists():
        raise UserError(f"{path} does not exist\nGive the --output_dir of a run.")
    if path.name in (RECORD, METRICS) and path.is_file():
        return [path.parent]
    for pattern in ("", "[!.]*/"):
        if files := [*path.glob(pattern + RECORD), *path.glob(pattern + METRICS)]:
            return sorted({file.parent for file in files})
    raise UserError(
        f"{path} holds neither {RECORD} nor {METRICS}\n"
        "Give the --output_dir of a run. One that is loading its model has not written them yet."
    )


def _read_run(folder: Path) -> Run:
    series: dict[str, dict[float, float]] = defaultdict(dict)
    for line in _read_lines(folder / METRICS):
        step = line.pop("step")
        for metric, value in line.items():
            if value is None or isinstance(value, float) or is_number(value):
                series[metric][step] = float(value) if is_number(value) else math.nan
    warn_of_altered_logs(folder, record := read_record(folder))
    if (folder / RECORD).exists() and not record:
        notice(f"{folder / RECORD} is damaged or not dstrain's, so its options may be wrong")
    samples = list(_read_lines(folder / SAMPLES))
    run = Run(
        name=redacted(folder.resolve().name),
        folder=folder,
        record=redacted(_parsed(_read_text(folder / RECORD))),
        ds_config=redacted(_parsed(_read_text(folder / DS_CONFIG))),
        series=dict(series),
        starts=list(_read_lines(folder / STARTS)),
        samples=redacted([line for line in samples if line["step"] == samples[-1]["step"]]),
    )
    return replace(run, name=str(run.options.get("run_name") or run.name))


def is_number(value: Any) -> bool:
    """Return whether a value is a finite number, small enough to draw an axis around."""
    return type(value) in (int, float) and abs(value) < sys.float_info.max / 100


def _read_lines(path: Path) -> Iterator[dict[str, Any]]:
    texts, damaged = _read_text(path).split("\n"), 0
    for number, text in enumerate(texts, start=1):
        if is_number((line := _parsed(text)).get("step")):
            yield line
        elif text.strip() and number < len(texts):  # The last line may be half written.
            damaged += 1
    if damaged:
        notice(f"{damaged} damaged line(s) of {path} are left out")


def _parsed(text: str) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return content if isinstance(content, dict) else {}


def _read_text(path: Path) -> str:
    try:
        content = path.read_bytes()
    except FileNotFoundError:
        return ""
    except OSError as error:
        raise UserError(f"cannot read {path}: {error.strerror}\nCheck the file.") from None
    return content.decode(json.detect_encoding(content), errors="replace")
