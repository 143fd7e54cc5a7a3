"""The callbacks that watch a run, and show or record it."""

from dstrain.build.job import Job, Workload
from dstrain.callbacks.console import Console
from dstrain.callbacks.diagnostics import EmptyCache, Histograms, PhaseTimers
from dstrain.callbacks.metrics_file import MetricsFile
from dstrain.callbacks.preemption import STOP_FILE, Preemption
from dstrain.callbacks.wandb import Wandb
from dstrain.distributed.environment import find_launcher
from dstrain.protocols import MODEL, Callback
from dstrain.runs.folder import HISTOGRAMS, METRICS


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
        diagnostics["histograms"] = Histograms(options.histogram_steps, names, path)
    return diagnostics


def build_observers(job: Job, unit: str) -> dict[str, Callback]:
    options, folder, is_main = job.plan.options, job.folder.path, job.ranks.is_main
    stop_file = folder / STOP_FILE if is_main else None
    observers: dict[str, Callback] = {
        "preemption": Preemption(stop_file, job.deadline, find_launcher())
    }
    if is_main:
        # A small module takes thousands of steps a second.
        console = Console(unit, seconds_between_lines=5 if unit == "examples" else 0)
        observers |= {"metrics": MetricsFile(folder / METRICS), "console": console}
    if is_main and "wandb" in options.report_to:
        config = options.as_json() | {"ds_config": job.plan.ds_config}
        observers["wandb"] = Wandb(folder, options.run_name or folder.name, config)
    return observers
