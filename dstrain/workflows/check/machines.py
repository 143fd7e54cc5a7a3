"""Report what the ranks run on, and check that they reach each other."""

import os
import platform
import re
import shutil
import socket
import subprocess
import sys
import time
from collections import Counter
from importlib import metadata
from pathlib import Path

import torch
import torch.distributed as dist

from dstrain.core.distributed.ranks import Ranks
from dstrain.workflows.check.findings import Finding

_LIBRARIES = (
    "dstrain",
    "torch",
    "transformers",
    "tokenizers",
    "deepspeed",
    "peft",
    "datasets",
    "bitsandbytes",
)


def survey(ranks: Ranks) -> tuple[dict[str, str], list[Finding]]:
    own = {"host": socket.gethostname(), "device": _device(ranks.device), "versions": _versions()}
    everyone = ranks.gather(own)
    devices = Counter(f"{one['device']} on {one['host']}" for one in everyone)
    environment = {
        "Versions": ", ".join(map(" ".join, everyone[0]["versions"].items())),
        "Devices": ", ".join(f"{count} x {device}" for device, count in devices.items()),
        "Compilers": ranks.on_main(_compilers),
    }
    unlike = (
        f"{name} is {everyone[0]['versions'][name]} on rank 0, but {version} on rank {rank} "
        f"({one['host']}). Install the same versions on every machine."
        for rank, one in enumerate(everyone)
        for name, version in one["versions"].items()
        if version != everyone[0]["versions"].get(name)
    )
    if ranks.size == 1:
        return environment, [Finding("ranks", "n/a", "there is one rank")]
    versions = Finding.of("versions", "the same on every rank", next(unlike, None))
    return environment, [_judge_all_reduce(ranks), versions]


def _judge_all_reduce(ranks: Ranks) -> Finding:
    """Try an all-reduce on the process group and the device that gradients will use."""
    for _ in range(2):  # The first call makes the connections, so only the second is timed.
        marks, began = torch.zeros(ranks.size, device=ranks.device), time.perf_counter()
        marks[ranks.rank] = 1
        dist.all_reduce(marks)
        wrong = (marks != 1).nonzero().flatten().tolist()
    seconds = time.perf_counter() - began
    unheard = sorted({rank for theirs in ranks.gather(wrong) for rank in theirs})
    measured = f"all {ranks.size} answer over {dist.get_backend()}, in {seconds * 1000:.1f} ms"
    fault = f"an all-reduce garbles what rank(s) {unheard} send. Try NCCL_P2P_DISABLE=1."
    return Finding.of("ranks", measured, fault if unheard else None)


def _versions() -> dict[str, str]:
    versions = {"Python": platform.python_version()}
    for name in _LIBRARIES:
        try:
            versions[name] = metadata.version(name)
        except metadata.PackageNotFoundError:
            versions[name] = "absent"
    return versions


def _device(device: torch.device) -> str:
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} (CUDA {torch.version.cuda})"
    return f"CPU ({torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} thread(s))"


def _compilers() -> str:
    """Return the compilers' versions. Without them, torch's optimizers replace DeepSpeed's."""
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    folders = (Path(sys.executable).parent, cuda, os.environ.get("PATH", ""))
    path = os.pathsep.join(map(str, folders))
    tools = [*(os.environ.get("CXX") or "c++").split()[-1:], "ninja"]
    tools += ["nvcc"] * torch.cuda.is_available()
    return ", ".join(f"{tool} {_version_of(shutil.which(tool, path=path))}" for tool in tools)


def _version_of(program: str | None) -> str:
    if program is None:
        return "absent"
    try:
        banner = subprocess.check_output([program, "--version"], text=True, timeout=30)
    except (OSError, subprocess.SubprocessError):
        return "does not run"
    return next(iter(re.findall(r"\d+\.\d+(?:\.\d+)?", banner)), "of an unknown version")
