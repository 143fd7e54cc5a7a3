"""What a run says of itself before its first step, and after its last."""

import os
import shlex
import socket
from collections import Counter
from collections.abc import Iterator, Mapping
from datetime import timedelta
from pathlib import Path

import torch

from dstrain.build.job import Job
from dstrain.callbacks.best import Best
from dstrain.checkpoint.shelf import BEST
from dstrain.logs import chatter
from dstrain.logs import file as log_file
from dstrain.messages import one_line, say
from dstrain.protocols import Progress


def log_path(job: Job) -> Path:
    return job.folder.path / "logs" / f"rank-{job.ranks.rank}.log"


def announce(job: Job) -> None:
    """For every rank, since each names its own device."""
    plan, ranks, host = job.plan, job.ranks, socket.gethostname()
    log_file.write(f"Rank {ranks.rank} of {ranks.size}: process {os.getpid()} on {host}")
    hosts, devices = zip(*ranks.gather([host, _describe(ranks.device)]), strict=True)
    kinds = ", ".join(f"{count} x {device}" for device, count in Counter(devices).items())
    machines = len(set(hosts))
    _row("Run", f"{one_line(plan.options.run_name or str(job.folder.path))}: {job.model_name}")
    _row("Devices", f"{kinds} on {host if machines == 1 else f'{machines} machines'}")
    _row("Layout", f"{plan.layout}, {ranks.size} rank(s) on {ranks.device.type}, {plan.precision}")
    _row("Batch", f"{plan.batch}; {plan.total_steps} steps")
    if checkpoint := job.start.checkpoint:
        _row("Resuming", f"from {checkpoint.folder}, at step {checkpoint.step}")


def sum_up(
    job: Job, progress: Progress, last: Mapping[str, float], best: Best | None, seconds: float
) -> None:
    """`last` is the last value logged of each metric."""
    if job.plan.options.fast_dev_run:
        return
    shown = [name for name in last if name == "loss" or name.startswith("eval_")]
    if figures := [
        f"{one_line(name)} {last[name]:.4f}" for name in shown if last[name] is not None
    ]:
        _row("Last", "  ".join(figures))
    if best and best.step and best.step != progress.step:
        _row("Best", f"{one_line(best.metric)} {best.value:.4f}, of step {best.step}")
    if steps := progress.step - job.start.position.step:
        memory = last.get("peak_memory_bytes")
        peak = f", and at most {memory / 2**30:.1f} GiB on rank 0" if memory else ""
        _row("Took", f"{timedelta(seconds=round(seconds))} for {steps} step(s){peak}")
    count = chatter.warnings_logged
    _row("Log", f"{log_path(job)}{f', with {count} warning(s) from libraries' if count else ''}")
    for number, command in enumerate(_next_commands(job, progress, best)):
        _row("" if number else "Next", command)


def _next_commands(job: Job, progress: Progress, best: Best | None) -> Iterator[str]:
    options, path = job.plan.options, job.folder.path
    folder = shlex.quote(str(path))
    yield f"dstrain report {folder}"
    if "tensorboard" in options.report_to:
        yield f"tensorboard --logdir {shlex.quote(str(path / 'tensorboard'))}"
    if progress.interruption or not options.model_name_or_path:
        return
    rows = "" if job.metrics else " --dataset ROWS"  # by default, the run's evaluation rows
    yield f"dstrain predict {folder}{rows} --output predictions.jsonl"
    if options.task in ("causal_lm", "dpo") and (path / "chat_template.jinja").exists():
        yield f"dstrain chat {folder}"
    if (path / "adapter_config.json").exists():
        source = path / BEST if options.load_best_model_at_end and best and best.step else path
        yield shlex.join(["dstrain", "export", str(source), str(path / "merged"), "--merge"])


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"CPU with {torch.get_num_threads()} thread(s)"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} with {card.total_memory / 2**30:.0f} GiB"


def _row(title: str, text: str) -> None:
    say(f"{title:11}{text}")
