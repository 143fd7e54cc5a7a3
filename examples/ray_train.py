"""Train on a Ray cluster, with the options of a run file.

    python examples/ray_train.py run.yaml --workers 4 --gpus

Ray starts the workers and their process group, which dstrain uses. If a worker is lost, Ray
starts them all again, and they resume from the checkpoint in output_dir.
"""

import argparse
import os
from pathlib import Path
from typing import Any

import ray.train
from ray.train.torch import TorchTrainer

import dstrain
from dstrain.config.run_file import read_run_file


def train_on_a_worker(job: dict[str, Any]) -> None:
    os.chdir(job["folder"])  # Ray starts a worker in a folder of its own.
    result = dstrain.train(**job["options"])
    ray.train.report(result.metrics)


parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("run_file", type=Path)
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--gpus", action="store_true", help="Give each worker a GPU.")
args = parser.parse_args()

options = read_run_file(args.run_file)
dstrain.RunConfig(**options)  # Catch a misspelt option before any worker starts.
here = Path.cwd()  # Every machine must have this folder.
TorchTrainer(
    train_on_a_worker,
    train_loop_config={"folder": here, "options": options},
    scaling_config=ray.train.ScalingConfig(num_workers=args.workers, use_gpu=args.gpus),
    run_config=ray.train.RunConfig(
        storage_path=str(here / "runs/ray"),
        failure_config=ray.train.FailureConfig(max_failures=3),
        # Ray leaves a machine's GPUs visible to a worker that was given none.
        worker_runtime_env=None if args.gpus else {"env_vars": {"CUDA_VISIBLE_DEVICES": ""}},
    ),
).fit()
