"""Renders the report page: a summary row for each run, the charts, and the options."""

import json
import statistics
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime
from typing import Any

import jinja2

from dstrain.config.options import RunConfig
from dstrain.workflows.report.charts import Chart, Curve, draw, short
from dstrain.workflows.report.run_data import Run, is_number

_MEMORY = "peak_memory_bytes"
# Each metric's title, unit and scale factor, in the page's order.
_KNOWN = {
    "loss": ("Training loss", "", 1.0),
    "eval_loss": ("Evaluation loss", "", 1.0),
    "eval_accuracy": ("Evaluation accuracy", "%", 100.0),
    "learning_rate": ("Learning rate", "", 1.0),
    "grad_norm": ("Gradient norm", "before clipping", 1.0),
    "tokens_per_second": ("Throughput", "tokens a second", 1.0),
    "examples_per_second": ("Throughput", "examples a second", 1.0),
    _MEMORY: ("Peak memory", "GiB on rank 0", 2.0**-30),
    "utilisation": ("Model FLOPs utilisation (MFU)", "%", 100.0),
    "model_flops_per_second": ("Model FLOPs", "a second", 1.0),
}
_NOT_PLOTTED = ("epoch", "num_tokens", "num_examples")
_NOT_COMPARED = ("output_dir", "run_name")
_LARGE, _SMALL = (560, 250), (360, 180)


def render(runs: Sequence[Run]) -> str:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("dstrain.workflows", "report"),
        autoescape=True,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return templates.get_template("page.html").render(
        runs=runs,
        rows=list(map(_row, runs)),
        charts=list(_charts(runs)),
        options=_differing(runs) if len(runs) > 1 else _not_default(runs[0]),
        made=datetime.now().astimezone().strftime("%-d %B %Y, %H:%M %Z"),
    )


def _row(run: Run) -> dict[str, Any]:
    def last(metric: str, factor: float = 1) -> str:
        points = run.finite(metric)
        return short(points[-1][1] * factor) if points else ""

    total = run.record.get("total_steps")
    unit = "examples" if "examples_per_second" in run.series else "tokens"
    speeds = [value for _, value in run.finite(f"{unit}_per_second")]
    evaluated = list(filter(_is_evaluation_loss, run.series))
    peak = max((value for _, value in run.finite(_MEMORY)), default=None)
    return {
        "model": run.options.get("model_name_or_path"),
        "layout": run.starts[-1].get("layout") if run.starts else run.record.get("backend"),
        "status": run.record.get("status"),
        "steps": f"{run.step:,} of {total:,}" if is_number(total) else f"{run.step:,}",
        "percent": min(100, round(100 * run.step / total)) if total and is_number(total) else 0,
        "metrics": [
            last("loss"),
            last(min(evaluated, key=len)) if evaluated else "",
            f"{statistics.median(speeds):,.0f} {unit}/s" if speeds else "",
            f"{peak / 2**30:.2f} GiB" if peak else "",
        ],
    }


def _charts(runs: Sequence[Run]) -> Iterator[Chart]:
    found = {metric for run in runs for metric in run.series if metric not in _NOT_PLOTTED}
    evaluations = sorted(filter(_is_evaluation_loss, found))
    order = dict.fromkeys(["loss", "eval_loss", *evaluations, *_KNOWN, *sorted(found)])
    last_step = max(run.step for run in runs)
    for index, metric in enumerate(metric for metric in order if metric in found):
        title, unit, factor = _KNOWN.get(metric, (metric, "", 1.0))
        curves, lost = [], 0
        for number, run in enumerate(runs):
            points = [(step, value * factor) for step, value in run.finite(metric)]
            lost += len(run.series.get(metric, ())) - len(points)
            if points:
                curves.append(Curve(number, points, [start["step"] for start in run.resumes]))
        note = ", ".join(filter(None, [unit, f"{lost:,} not finite" if lost else ""]))
        yield draw(metric, title, note, curves, last_step, _LARGE if index < 2 else _SMALL)


def _is_evaluation_loss(metric: str) -> bool:
    return metric.startswith("eval_") and metric.endswith("loss")


def _differing(runs: Sequence[Run]) -> dict[str, list[str]]:
    defaults, settings = RunConfig().as_json(), []
    for run in runs:  # An option that is newer than a run counts as its default.
        options = defaults | run.options if run.options else {}
        facts = {name: run.record.get(name) for name in ("world_size", "data_fingerprint")}
        settings.append(options | facts | dict(_leaves({"version": run.record.get("versions")})))
    if all(run.ds_config for run in runs):  # Otherwise `ds_config` and `backend` say it all.
        for run, own in zip(runs, settings, strict=True):
            own.update(_leaves({"ds_config": run.ds_config}))
    names = dict.fromkeys(name for own in settings for name in own if name not in _NOT_COMPARED)
    table = {name: [_as_text(own.get(name)) for own in settings] for name in names}
    return {name: values for name, values in table.items() if len(set(values)) > 1}


def _not_default(run: Run) -> dict[str, list[str]]:
    defaults = RunConfig().as_json()
    return {name: [_as_text(x)] for name, x in run.options.items() if x != defaults.get(name)}


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def _as_text(value: Any) -> str:
    if value is None or value in ([], {}):
        return ""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
