"""Print the banner before a run's first step, and the summary after its last."""

import itertools
import os
import shlex
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path

import torch

from dstrain.checkpoint.store import BEST
from dstrain.core.distributed import xla
from dstrain.core.logs import capture, log_file
from dstrain.core.logs.messages import one_line, say
from dstrain.core.protocols import Progress
from dstrain.core.run_files import METRICS, read_log
from dstrain.loop.callbacks.best import Best
from dstrain.loop.callbacks.divergence import Divergence
from dstrain.models.description import describe_quantisation, describe_weights, layout_dependence
from dstrain.models.tasks.task_spec import task_named
from dstrain.workflows.build import monitored_metric
from dstrain.workflows.job import Job, Workload


def log_path(job: Job) -> Path:
    return job.folder.path / "logs" / f"rank-{job.ranks.rank}.log"


def announce(job: Job) -> None:
    """Print the banner. Every rank must call this, since each names its own device."""
    plan, ranks, host = job.plan, job.ranks, socket.gethostname()
    log_file.write(f"Rank {ranks.rank} of {ranks.size}: process {os.getpid()} on {host}")
    hosts, devices = zip(*ranks.gather([host, _describe(ranks.device)]), strict=True)
    kinds = ", ".join(f"{count} x {device}" for device, count in Counter(devices).items())
    machines = len(set(hosts))
    name = one_line(plan.options.run_name or str(job.folder.shown))
    row("Run", f"{name}: {job.subject.model_name}")
    row("Devices", f"{kinds} on {host if machines == 1 else f'{machines} machines'}")
    row("Layout", f"{plan.layout}, {ranks.size} rank(s) on {ranks.device.type}, {plan.precision}")
    row("Data", job.subject.data_summary)
    row("Batch", f"{plan.batch}; {plan.total_steps} steps")
    if checkpoint := job.start.checkpoint:
        row("Resuming", f"from {checkpoint.folder}, at step {checkpoint.step}")


def announce_models(job: Job, work: Workload) -> None:
    """Print the rows of the banner that need the loaded models."""
    models = [module.engine.model for module in work.modules.values()]
    lines = ([describe_weights(model), *describe_quantisation(model)] for model in models)
    row("Weights", *itertools.chain(*lines))
    row("Exception", *layout_dependence(models, job.plan.options))


def row(title: str, *lines: str) -> None:
    """Print the lines beside their title. Without lines, print nothing."""
    for number, line in enumerate(lines):
        say(f"{'' if number else title:11}{line}")


def _describe(device: torch.device) -> str:
    if device.type == "xla":
        return f"XLA device on a {xla.kind()}"
    if device.type != "cuda":
        return f"CPU with {torch.get_num_threads()} thread(s)"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} with {card.total_memory / 2**30:.0f} GiB"


def sum_up(
    job: Job,
    progress: Progress,
    last: Mapping[str, float],
    best: Best | None,
    divergence: Divergence,
    seconds: float,
) -> None:
    """Print the summary. `last` holds the last value that was logged of each metric."""
    if job.plan.options.fast_dev_run:
        return
    shown = [name for name in last if name == "loss" or name.startswith("eval_")]
    if values := [f"{one_line(name)} {last[name]:.4f}" for name in shown if last[name] is not None]:
        row("Last", "  ".join(values))
    if job.ranks.is_main:
        row("Best", *_best_evaluation(job, progress, best))
    warnings = [verdict] if (verdict := divergence.verdict()) else []
    if skips := last.get("skipped_updates"):
        warnings += [f"{skips:.0f} update(s) were skipped, because their gradient was not finite."]
    row("Warning", *warnings)
    if steps := progress.step - job.start.position.step:
        memory = last.get("peak_memory_bytes")
        peak = f", and at most {memory / 2**30:.1f} GiB on rank 0" if memory else ""
        row("Took", f"{timedelta(seconds=round(seconds))} for {steps} step(s){peak}")
    count = capture.warnings_logged
    log = job.folder.shown / log_path(job).relative_to(job.folder.path)
    row("Log", f"{log}{f', with {count} warning(s) from libraries' if count else ''}")
    row("Next", *_next_commands(job, progress, best))


def _best_evaluation(job: Job, progress: Progress, best: Best | None) -> Iterator[str]:
    """Name the best evaluation if it is not the last, and say how to get that model."""
    metric, greater_is_better = monitored_metric(job)
    lines = read_log(job.folder.path / METRICS)
    values = {line["step"]: line[metric] for line in lines if metric in line}
    if best and best.step:
        step, value = best.step, best.value
    elif finite := {step: value for step, value in values.items() if value is not None}:
        step = (max if greater_is_better else min)(reversed(finite), key=finite.__getitem__)
        value = finite[step]
    else:
        return
    if step == max(values, default=progress.step):
        return
    yield f"{one_line(metric)} {value:.4f}, of step {step}"
    folder = job.folder.shown
    if not step:
        yield "That is the model from before training."
    elif step not in job.folder.store.steps():
        yield "That model was not kept. Train in a new --output_dir with --load_best_model_at_end."
    elif not job.plan.options.load_best_model_at_end:
        places = (folder / f"checkpoint-{step}", folder / f"model-{step}")
        yield shlex.join(["dstrain", "export", *map(str, places)])
    elif not progress.interruption:
        yield "That is the model that was exported."


def _next_commands(job: Job, progress: Progress, best: Best | None) -> Iterator[str]:
    options, path = job.plan.options, job.folder.shown
    folder = shlex.quote(str(path))
    yield f"dstrain report {folder}"
    if "tensorboard" in options.report_to:
        yield f"tensorboard --logdir {shlex.quote(str(path / 'tensorboard'))}"
    if progress.interruption or not options.model_name_or_path:
        return
    rows = "" if job.plan_inputs.settings.evaluates else " --dataset ROWS"
    yield f"dstrain predict {folder}{rows} --output predictions.jsonl"
    if task_named(str(options.task)).is_decoder and (path / "chat_template.jinja").exists():
        yield f"dstrain chat {folder}"
    if (path / "adapter_config.json").exists():
        source = path / BEST if options.load_best_model_at_end and best and best.step else path
        yield shlex.join(["dstrain", "export", str(source), str(path / "merged"), "--merge"])
