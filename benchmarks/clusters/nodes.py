"""Train ZeRO-3 on two nodes, cut the link between them, and finish on one.

python -m benchmarks.clusters.nodes deepspeed
python -m benchmarks.clusters.nodes torchrun
"""

import argparse
import subprocess
import time
from dataclasses import dataclass
from pathlib import Path

from benchmarks.clusters import rig
from benchmarks.clusters.rig import LINK, ROOT, Node, expect
from benchmarks.faults import compare

NODES = Node("node1", "10.99.0.1"), Node("node2", "10.99.0.2")
STEPS, TIMEOUT = 20, 120
_ON_ITS_OWN_DISK = ("sh", "-c", 'mount -t tmpfs local disk && exec "$@"', "sh")


@dataclass
class Job:
    launchers: list[subprocess.Popen[bytes]]
    logs: list[Path]

    @classmethod
    def start(cls, launcher: str, run_file: Path, output_dir: str) -> "Job":
        master, job = NODES[0].address, cls([], [])
        hostfile = run_file.with_name("hostfile")
        hostfile.write_text((ROOT / "launch/hostfile").read_text().replace("slots=8", "slots=1"))
        for index, node in enumerate(NODES):
            place = {
                "deepspeed": ("--hostfile", hostfile, "--no_ssh"),
                "torchrun": ("--nnodes", len(NODES), "--nproc_per_node", 1),
            }[launcher]
            job.logs.append(log := run_file.with_name(f"{node.name}.log"))
            words = (
                *(*_ON_ITS_OWN_DISK, launcher, *place, "--node_rank", index),
                *("--master_addr", master, ROOT / "launch/train.py", run_file),
                *("--output_dir", output_dir, "--ddp_timeout", TIMEOUT),
            )
            variables = {"GLOO_SOCKET_IFNAME": LINK, "OMP_NUM_THREADS": "1"}
            job.launchers.append(node.start(log, *words, variables=variables))
        return job

    def end(self) -> list[int]:
        rig.wait_until(lambda: None not in [one.poll() for one in self.launchers], *self.logs)
        return [one.returncode for one in self.launchers]

    def error(self, node: int) -> str:
        lines = [line for line in self.logs[node].read_text().splitlines() if "error: " in line]
        expect(lines, "there is no message", *self.logs)
        return lines[0]


def train_together(launcher: str, run_file: Path, reference: Path) -> None:
    job = Job.start(launcher, run_file, "together")
    expect(job.end() == [0, 0], "the run failed", *job.logs)
    compare(run_file.with_name("together"), reference, STEPS)


def cut_the_link(launcher: str, run_file: Path, reference: Path) -> None:
    job = Job.start(launcher, run_file, "cut")
    rig.wait_until((run_file.with_name("cut") / "latest").exists, *job.logs)
    NODES[1].ip("link", "set", LINK, "down")
    cut_at = time.monotonic()
    statuses, seconds = job.end(), time.monotonic() - cut_at
    print(f"Both launchers ended {seconds:.1f} s after the cut, of {TIMEOUT} s, with {statuses}:")
    for node, other in ((0, 1), (1, 0)):
        print(f"  {NODES[node].name}: {job.error(node)}")
        expect(f"rank {other} on {NODES[other].name}" in job.error(node), "it is not named")
    expect(all(statuses) and seconds < TIMEOUT, "they did not fail in time", *job.logs)
    expect(not any(node.processes() for node in NODES), "a process is left")
    NODES[1].ip("link", "set", LINK, "up")
    compare(rig.train_alone(NODES[0], run_file, "cut"), reference, STEPS)


def write_to_local_disks(launcher: str, run_file: Path, _reference: Path) -> None:
    job = Job.start(launcher, run_file, "disk/out")
    expect(all(job.end()) and "not shared" in job.error(0), "it was not refused", *job.logs)
    print(job.error(0))


TRIALS = {"together": train_together, "cut": cut_the_link, "unshared": write_to_local_disks}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("launcher", choices=("deepspeed", "torchrun"))
    parser.add_argument("--trials", nargs="+", choices=TRIALS, default=TRIALS)
    args = parser.parse_args()
    with rig.machines(*NODES) as folder:
        (folder / "disk").mkdir()
        run_file = rig.write_run_file(folder, STEPS)
        reference = rig.train_alone(NODES[0], run_file, "alone")
        for trial in args.trials:
            TRIALS[trial](args.launcher, run_file, reference)


if __name__ == "__main__":
    main()
