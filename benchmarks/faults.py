"""SIGKILL a real run at random moments, on another layout each time, and compare the outcome.

python -m benchmarks.faults
"""

import argparse
import contextlib
import itertools
import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

from safetensors.torch import load_file

from dstrain import cli
from dstrain.demo import CHAT_FILE
from dstrain.demo.stand_in import make_stand_in
from dstrain.distributed.supervisor import reserved_port
from dstrain.run_logs import read_log

TOLERANCE = 1e-5
STEPS_PER_LIFE = 5  # at most, so that the run cannot finish before its last kill
LAYOUTS = [
    *((ranks, "zero0") for ranks in (1, 2, 3)),
    *((2, name) for name in ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")),
    (3, "zero3"),
]

# Ranks are forked from a process that has done the imports, which would take most of each life.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    ["dstrain.finetune", "deepspeed", "transformers.models.llama.modeling_llama"]
)


class Life:
    """One start of the same command."""

    def __init__(self, arguments: list[str], folder: Path, ranks: int, ds_config: str) -> None:
        self.folder = folder
        self._log = folder.with_suffix(".log")
        self._log.write_text("")
        arguments = [*arguments, "--output_dir", str(folder), "--ds_config", ds_config]
        self._reservation = contextlib.ExitStack()
        group = {
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(self._reservation.enter_context(reserved_port())),
            "WORLD_SIZE": str(ranks),
        }
        self._ranks = [
            _context.Process(
                target=run_rank, args=(arguments, group | {"RANK": str(rank)}, self._log)
            )
            for rank in range(ranks)
        ]
        for rank in self._ranks:
            rank.start()

    def wait_for(self, text: str, count: int = 1) -> None:
        while self._log.read_text().count(text) < count:
            if any(rank.exitcode is not None for rank in self._ranks):
                self.kill()
                sys.exit(f"the run ended by itself:\n{self._log.read_text()}")
            time.sleep(0.001)

    def kill(self) -> None:
        for rank in self._ranks:
            rank.kill()
        self._join()

    def finish(self) -> None:
        self._join()
        if any(rank.exitcode for rank in self._ranks):
            sys.exit(f"the run failed:\n{self._log.read_text()}")

    def _join(self) -> None:
        for rank in self._ranks:
            rank.join()
        self._reservation.close()


def run_rank(arguments: list[str], variables: dict[str, str], log: Path) -> None:
    os.environ.update(variables)
    with log.open("a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.exit(cli.main(["train", *arguments]))


def kill_at_random(life: Life, draw: random.Random) -> str:
    """Kill it, and say what it was doing."""
    if draw.random() < 0.1:
        life.wait_for("Optimizer")
        time.sleep(draw.uniform(0, 0.05))
    else:
        life.wait_for("tokens/s", draw.randint(1, STEPS_PER_LIFE - 2))
        time.sleep(draw.uniform(0, 0.06))
    life.kill()
    return "in a save" if any(life.folder.glob(".checkpoint-*.partial")) else "elsewhere"


def compare(killed: Path, whole: Path, steps: int) -> None:
    lines, expected = (list(read_log(folder / "metrics.jsonl")) for folder in (killed, whole))
    if [line["step"] for line in lines] != list(range(1, steps + 1)):
        sys.exit("metrics.jsonl does not have each step once")
    weights, reference = (load_file(folder / "model.safetensors") for folder in (killed, whole))
    worst = {
        key: max(abs(line[key] - other[key]) for line, other in zip(lines, expected, strict=True))
        for key in ("loss", "grad_norm", "num_tokens")
    }
    worst["weights"] = max(
        float((weights[name] - reference[name]).abs().max()) for name in reference
    )
    print(f"Each of {steps} steps is logged once. Largest differences: {json.dumps(worst)}")
    if max(worst.values()) > TOLERANCE:
        sys.exit(f"that is more than {TOLERANCE}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA cannot be forked, and three ranks need no GPUs
    draw, steps = random.Random(args.seed), STEPS_PER_LIFE * args.kills + 20
    arguments = [
        *("--model_name_or_path", str(make_stand_in(CHAT_FILE)), "--dataset", str(CHAT_FILE)),
        *("--global_batch_size", "7", "--max_steps", str(steps), "--precision", "fp32"),
        *("--learning_rate", "1e-4", "--weight_decay", "0.1", "--save_steps", "1"),
    ]
    layouts = itertools.cycle(draw.sample(LAYOUTS, len(LAYOUTS)))
    with tempfile.TemporaryDirectory() as scratch:
        killed, whole = Path(scratch, "killed"), Path(scratch, "whole")
        Life(arguments, whole, 1, "zero0").finish()
        moments = [
            kill_at_random(Life(arguments, killed, *next(layouts)), draw) for _ in range(args.kills)
        ]
        Life(arguments, killed, *next(layouts)).finish()
        print(f"{len(moments)} kills, {moments.count('in a save')} of them in a save.")
        compare(killed, whole, steps)


if __name__ == "__main__":
    main()
