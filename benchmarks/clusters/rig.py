"""Machines made of namespaces, processes on them, and the run that they are all given."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil

from dstrain.workflows.finetune.demo import CHAT_FILE
from dstrain.workflows.finetune.demo.stand_in import make_stand_in

ROOT = Path(__file__).parents[2]
LINK = "link0"
_PATIENCE = 600  # seconds


@dataclass(frozen=True)
class Node:
    name: str
    address: str

    @property
    def namespace(self) -> str:
        return f"dstrain-{os.getpid()}-{self.name}"

    def ip(self, *arguments: str) -> None:
        subprocess.run(["ip", "-netns", self.namespace, *arguments], check=True)

    def command(self, *words: Any) -> list[str]:
        """With a network, a host name and mounts of its own. `ip netns exec` would hide /sys."""
        enter = ["nsenter", f"--net=/run/netns/{self.namespace}", "unshare", "--uts", "--mount"]
        return [*enter, "sh", "-c", 'hostname "$0" && exec "$@"', self.name, *map(str, words)]

    def start(
        self, log: Path, *words: Any, variables: Mapping[str, str] | None = None
    ) -> subprocess.Popen[bytes]:
        tools = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
        with log.open("w") as file:
            return subprocess.Popen(
                self.command(*words),
                cwd=log.parent,
                env={**os.environ, **tools, "CUDA_VISIBLE_DEVICES": "", **(variables or {})},
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
            )

    def run(self, log: Path, *words: Any, variables: Mapping[str, str] | None = None) -> str:
        status = self.start(log, *words, variables=variables).wait(_PATIENCE)
        expect(status == 0, f"{words[0]} ended with {status}", log)
        return log.read_text()

    def processes(self) -> list[int]:
        listed = subprocess.check_output(["ip", "netns", "pids", self.namespace])
        return list(map(int, listed.split()))


@contextlib.contextmanager
def machines(*nodes: Node) -> Iterator[Path]:
    """One with only loopback, or two joined by veth. Yields a folder that they share."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that they are removed
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        for node in nodes:
            subprocess.run(["ip", "netns", "add", node.namespace], check=True)
            stack.callback(_remove, node)
            node.ip("link", "set", "lo", "up")
        if len(nodes) == 2:
            far_end = ("peer", "name", LINK, "netns", nodes[1].namespace)
            nodes[0].ip("link", "add", LINK, "type", "veth", *far_end)
            for node in nodes:
                node.ip("address", "add", f"{node.address}/24", "dev", LINK)
                node.ip("link", "set", LINK, "up")
        yield folder


def _remove(node: Node) -> None:
    for process in node.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            psutil.Process(process).kill()
    subprocess.run(["ip", "netns", "delete", node.namespace], check=True)


def write_run_file(folder: Path, steps: int) -> Path:
    """ZeRO-3, with a model so small that it is sharded only without a persistence threshold."""
    zero = json.loads((ROOT / "ds_configs/zero3.json").read_text())
    zero["zero_optimization"]["stage3_param_persistence_threshold"] = 0
    (folder / "zero3.json").write_text(json.dumps(zero))
    options = {
        "model_name_or_path": str(make_stand_in(CHAT_FILE)),
        "dataset": str(CHAT_FILE),
        "ds_config": "zero3.json",
        "output_dir": "out",
        "precision": "fp32",
        "global_batch_size": 7,
        "max_steps": steps,
        "learning_rate": 1e-4,
        "save_steps": 5,
    }
    (folder / "run.json").write_text(json.dumps(options))
    return folder / "run.json"


def train_alone(node: Node, run_file: Path, name: str) -> Path:
    node.run(run_file.with_name(f"{name}.log"), "dstrain", "train", run_file, "--output_dir", name)
    return run_file.with_name(name)


def wait_until(condition: Callable[[], object], *logs: Path, every: float = 0.01) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not condition():
        expect(time.monotonic() < deadline, "timed out", *logs)
        time.sleep(every)


def expect(is_so: object, otherwise: str, *logs: Path) -> None:
    if not is_so:
        ends = [f"--- {log.name}\n{log.read_text()[-5000:]}" for log in logs if log.exists()]
        sys.exit("\n".join([*ends, otherwise]))
