"""Run examples/ray_train.py on a local Ray cluster, kill a worker, and compare the outcome.

python -m benchmarks.clusters.ray_train
"""

import json
import secrets
import sys

import psutil

from benchmarks.clusters import rig
from benchmarks.clusters.rig import ROOT, Node, expect
from benchmarks.faults import compare

NODE = Node("localhost", "127.0.0.1")
STEPS = 20
_VARIABLES = {
    "RAY_ADDRESS": f"{NODE.address}:6379",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
    "RAY_USAGE_STATS_ENABLED": "0",
}


def main() -> None:
    with rig.machines(NODE) as folder:
        run_file, logs = rig.write_run_file(folder, STEPS), (folder / "ray.log", folder / "job.log")
        head = (
            *("ray", "start", "--head", "--node-ip-address", NODE.address, "--num-cpus", 2),
            *("--include-dashboard", "false", "--disable-usage-stats", "--temp-dir", folder / "r"),
            *("--object-store-memory", 10**8),
        )
        NODE.run(logs[0], *head, variables=_VARIABLES)
        example = (sys.executable, ROOT / "examples/ray_train.py", run_file, "--workers", 2)
        job = NODE.start(logs[1], *example, variables=_VARIABLES)

        rig.wait_until(lambda: (folder / "out/latest").exists() or job.poll() is not None, *logs)
        own = NODE.processes()
        titles = {one: str(one.info) for one in psutil.process_iter(["cmdline"]) if one.pid in own}
        workers = [one for one, title in titles.items() if "RayTrainWorker" in title]
        expect(len(workers) == 2, "there are not two workers", *logs)
        workers[1].kill()
        rig.wait_until(lambda: job.poll() is not None, *logs)
        expect(job.returncode == 0, "the example failed", *logs)
        expect("Resuming" in logs[1].read_text(), "the workers did not resume", *logs)
        record = json.loads((folder / "out/run.json").read_text())
        print(f"Finished on {record['world_size']} workers with {record['backend']}, after a kill.")
        compare(folder / "out", rig.train_alone(NODE, run_file, "alone"), STEPS)


if __name__ == "__main__":
    main()
