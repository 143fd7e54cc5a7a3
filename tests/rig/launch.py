"""Real launches, for what only they can show."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

from dstrain.core.distributed.supervisor import reserved_port
from tests.rig.runs import ROOT

TIMEOUT_SECONDS = 400
DSTRAIN = [sys.executable, "-m", "dstrain"]
_SCRIPT = str(ROOT / "launch/train.py")
_reservations = contextlib.ExitStack()


def free_port():
    """It stays reserved, since other tests open many sockets while these ranks start."""
    return _reservations.enter_context(reserved_port())


def launcher(name):
    """The start of a command that trains on two ranks, or with `python` on one."""
    tools = Path(sys.executable).parent
    return {
        "deepspeed": [
            tools / "deepspeed",
            "--num_gpus",
            "2",
            "--master_port",
            str(free_port()),
            _SCRIPT,
        ],
        "torchrun": [
            tools / "torchrun",
            "--nproc-per-node",
            "2",
            "--master-port",
            str(free_port()),
            _SCRIPT,
        ],
        "nproc": [tools / "dstrain", "train", "--nproc", "2"],
        "python": [sys.executable, _SCRIPT],
    }[name]


def flags(options):
    spelt = {name: json.dumps(v) if isinstance(v, dict) else str(v) for name, v in options.items()}
    return [
        word
        for name, value in spelt.items()
        if options[name] is not None
        for word in (f"--{name}", value)
    ]


def run(command, options, folder, variables=None):
    with start(command, options, folder, variables) as job:
        job.wait(TIMEOUT_SECONDS)
    output = ((folder / name).read_text() for name in ("stdout", "stderr"))
    return subprocess.CompletedProcess(command, job.returncode, *output)


@contextlib.contextmanager
def start(command, options, folder, variables=None):
    """Runs in `folder`, which gets its output. Whatever it started is killed on the way out."""
    with (folder / "stdout").open("w") as stdout, (folder / "stderr").open("w") as stderr:
        environment = os.environ | (variables or {})
        job = subprocess.Popen(
            [*command, *flags(options)],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
        )
    try:
        yield job
    finally:
        if job.poll() is None:
            for process in (*psutil.Process(job.pid).children(recursive=True), job):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            job.wait()


def ranks_of(job):
    children = psutil.Process(job.pid).children(recursive=True)
    ranks = {int(child.environ()["RANK"]): child for child in children if "RANK" in child.environ()}
    return [ranks[number] for number in sorted(ranks)]


def wait_until(condition):
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
