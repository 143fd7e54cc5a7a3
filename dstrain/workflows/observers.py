"""The callbacks that watch a run, and show or record it."""

from collections.abc import Iterator
from functools import partial
from typing import Any

from dstrain.config.options import RunConfig
from dstrain.core.distributed.environment import find_launcher
from dstrain.core.distributed.ray_train import preemption_check
from dstrain.core.errors import UserError
from dstrain.core.logs.redaction import redacted
from dstrain.core.protocols import MODEL, Callback
from dstrain.core.run_files import HISTOGRAMS, METRICS, SAMPLES, STARTS
from dstrain.loop.callbacks.console import Console
from dstrain.loop.callbacks.diagnostics import EmptyCache, Histograms, PeakMemory, PhaseTimers
from dstrain.loop.callbacks.metrics_file import MetricsFile
from dstrain.loop.callbacks.preemption import STOP_FILE, Preemption
from dstrain.loop.callbacks.starts import Starts
from dstrain.loop.trackers.relay import Relay, Tracker
from dstrain.loop.trackers.tensorboard import TensorBoard
from dstrain.loop.trackers.wandb import Wandb
from dstrain.workflows.finetune.inputs import is_installed
from dstrain.workflows.job import Job, Workload


def build_diagnostics(job: Job, work: Workload) -> dict[str, Callback]:
    options, ranks = job.plan.options, job.ranks
    diagnostics: dict[str, Callback] = {}
    if options.phase_timers:
        diagnostics["timers"] = PhaseTimers(ranks.device)
    if options.torch_empty_cache_steps:
        diagnostics["empty_cache"] = EmptyCache(options.torch_empty_cache_steps)
    if options.histogram_steps:
        names = {
            model: [
                name if model == MODEL else f"{model}.{name}" for name in trainee.engine.trained
            ]
            for model, trainee in work.trainees.items()
        }
        path = job.folder.path / HISTOGRAMS if ranks.is_main else None
        diagnostics["histograms"] = Histograms(
            options.histogram_steps, names, path, job.folder.store.check_claim
        )
    return diagnostics


def build_observers(job: Job, unit: str) -> dict[str, Callback]:
    plan, folder, ranks = job.plan, job.folder.path, job.ranks
    stop_file = folder / STOP_FILE if ranks.is_main else None
    observers: dict[str, Callback] = {
        "preemption": Preemption(
            stop_file,
            job.deadline,
            find_launcher(),
            preemption_check(ranks.size),
            job.folder.store.check_claim,
        ),
        "memory": PeakMemory(),
    }
    if not ranks.is_main:  # its lines go to its log file alone
        return observers | {"console": Console(unit, seconds_between_lines=30)}
    layout = f"{plan.layout}, {ranks.size} rank(s), {plan.precision}"
    files = [folder / name for name in (METRICS, HISTOGRAMS, SAMPLES)]
    seconds_to_open = min(20, plan.options.ddp_timeout / 4)  # the other ranks wait meanwhile
    return observers | {
        "metrics": MetricsFile(folder / METRICS),
        "starts": Starts(folder / STARTS, layout),
        # A small module takes thousands of steps a second.
        "console": Console(unit, seconds_between_lines=5 if unit == "examples" else 0),
        **{one.name: Relay(one, files, seconds_to_open) for one in _trackers(job)},
    }


def check_trackers(options: RunConfig) -> None:
    if "tensorboard" in options.report_to and not is_installed("tensorboard"):
        raise UserError(
            "--report_to tensorboard needs TensorBoard, which is not installed\n"
            "Install it with `pip install tensorboard`, or as dstrain's tensorboard extra."
        )


def _trackers(job: Job) -> Iterator[Tracker]:
    options, folder = job.plan.options, job.folder.path
    if "wandb" in options.report_to:
        yield Wandb(folder, options, partial(_resolved_config, job))
    if "tensorboard" in options.report_to:
        yield TensorBoard(folder / "tensorboard", partial(_resolved_config, job))


def _resolved_config(job: Job) -> dict[str, Any]:
    """As run.json has it, once training starts."""
    record = job.folder.record()
    facts = {name: record[name] for name in ("world_size", "total_steps", "versions")}
    return dict(redacted(record["options"] | facts | {"ds_config": job.plan.ds_config}))
