"""What a run says of itself before its first step."""

import os
import socket
from collections import Counter
from pathlib import Path

import torch

from dstrain.core.logs import log_file
from dstrain.core.logs.messages import one_line, say
from dstrain.models.description import describe_weights, layout_dependence
from dstrain.workflows.job import Job, Workload


def log_path(job: Job) -> Path:
    return job.folder.path / "logs" / f"rank-{job.ranks.rank}.log"


def announce(job: Job) -> None:
    """For every rank, since each names its own device."""
    plan, ranks, host = job.plan, job.ranks, socket.gethostname()
    log_file.write(f"Rank {ranks.rank} of {ranks.size}: process {os.getpid()} on {host}")
    hosts, devices = zip(*ranks.gather([host, _describe(ranks.device)]), strict=True)
    kinds = ", ".join(f"{count} x {device}" for device, count in Counter(devices).items())
    machines = len(set(hosts))
    row(
        "Run",
        f"{one_line(plan.options.run_name or str(job.folder.shown))}: {job.subject.model_name}",
    )
    row("Devices", f"{kinds} on {host if machines == 1 else f'{machines} machines'}")
    row("Layout", f"{plan.sharding}, {ranks.size} rank(s) on {ranks.device.type}, {plan.precision}")
    row("Data", job.subject.data_summary)
    row("Batch", f"{plan.batch}; {plan.total_steps} steps")
    if checkpoint := job.start.checkpoint:
        row("Resuming", f"from {checkpoint.folder}, at step {checkpoint.step}")


def announce_models(job: Job, work: Workload) -> None:
    """Say what only the loaded models show."""
    models = [module.engine.model for module in work.modules.values()]
    row("Weights", *map(describe_weights, models))
    row("Exception", *layout_dependence(models, job.plan.options.sync_batchnorm))


def row(title: str, *lines: str) -> None:
    """Print the lines beside their title. Without lines, print nothing."""
    for number, line in enumerate(lines):
        say(f"{'' if number else title:11}{line}")


def _describe(device: torch.device) -> str:
    if device.type != "cuda":
        return f"CPU with {torch.get_num_threads()} thread(s)"
    card = torch.cuda.get_device_properties(device)
    return f"{card.name} with {card.total_memory / 2**30:.0f} GiB"
