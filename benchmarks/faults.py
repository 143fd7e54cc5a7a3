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
import shutil
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path

import psutil
from safetensors.torch import load_file

from dstrain import cli
from dstrain.checkpoint.store import CheckpointStore
from dstrain.core.distributed.supervisor import reserved_port
from dstrain.core.files import cache_folder
from dstrain.core.run_files import read_log
from dstrain.workflows.finetune.demo import CHAT_FILE
from dstrain.workflows.finetune.demo.stand_in import make_stand_in

TOLERANCE = 1e-5
ENDLESS = 10**6
AIMS = ("steps", "tokenising", "steps", "export", "steps", "start", "save")
LAYOUTS = [
    *((ranks, "zero0") for ranks in (1, 2, 3)),
    *((2, name) for name in ("zero1", "zero2", "zero3", "zero2_offload", "zero3_offload")),
    (3, "zero3"),
]

# Ranks are forked from a process that has done the imports, which would take most of each life.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(["benchmarks.warm_start"])


class Life:
    """One start of the same command."""

    def __init__(self, arguments: list[str], folder: Path, ranks: int, ds_config: str) -> None:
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

    def output(self) -> str:
        return self._log.read_text()

    def wait_until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            if any(rank.exitcode is not None for rank in self._ranks) and not condition():
                self.kill()
                sys.exit(f"the run ended by itself:\n{self._log.read_text()}")
            time.sleep(0.001)

    def freeze_if(self, condition: Callable[[], bool]) -> bool:
        """Stop every rank, and leave them stopped if the condition then holds."""
        ranks = [psutil.Process(rank.pid) for rank in self._ranks]
        for rank in ranks:
            rank.suspend()
        self.wait_until(lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in ranks))
        if not (holds := condition()):
            for rank in ranks:
                rank.resume()
        return holds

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


def kill_at_random(
    start: Callable[[int], Life], folder: Path, aim: str, draw: random.Random
) -> str:
    """Start the run, kill it around the moment aimed at, and say what it was doing."""
    data = cache_folder() / "data"
    drafts = {
        "in tokenising": (data, "*.partial"),
        "in an export": (folder, ".export*.partial"),
        "in a save": (folder, ".checkpoint-*.partial"),
    }
    if aim == "tokenising":
        shutil.rmtree(data, ignore_errors=True)

    def find(moment: str) -> set[tuple[Path, int]]:
        place, pattern = drafts[moment]
        with contextlib.suppress(FileNotFoundError):  # it was published meanwhile
            return {(draft, draft.stat().st_mtime_ns) for draft in place.glob(pattern)}
        return set()

    left_by_earlier_kills = set().union(*map(find, drafts))

    def is_busy(moment: str) -> bool:
        return bool(find(moment) - left_by_earlier_kills)

    step = next(iter(CheckpointStore(folder).steps()), 0)
    life = start(step + 1 if aim == "export" else ENDLESS)
    if aim == "tokenising":
        life.wait_until(lambda: is_busy("in tokenising"))
    elif aim == "export":
        life.wait_until(lambda: is_busy("in an export") or "Finished" in life.output())
    elif aim == "save":  # The ranks are frozen first, so that the save cannot finish meanwhile.
        life.wait_until(
            lambda: is_busy("in a save") and life.freeze_if(lambda: is_busy("in a save"))
        )
    elif aim == "start":
        life.wait_until(lambda: "Optimizer" in life.output())
    else:
        count = draw.randint(1, 3)
        life.wait_until(lambda: life.output().count("tokens/s") >= count)
    time.sleep(draw.uniform(0, 0.01 if aim == "export" else 0.06))
    life.kill()
    return next(filter(is_busy, drafts), "elsewhere")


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
    parser.add_argument("--kills", type=int, default=300)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""  # CUDA cannot be forked, and three ranks need no GPUs
    draw, model = random.Random(args.seed), make_stand_in(CHAT_FILE)
    layouts, aims = itertools.cycle(draw.sample(LAYOUTS, len(LAYOUTS))), itertools.cycle(AIMS)
    with tempfile.TemporaryDirectory() as scratch:
        killed, whole, rows, cache = (
            Path(scratch, name) for name in ("killed", "whole", "rows.jsonl", "cache")
        )
        rows.write_text(CHAT_FILE.read_text() * 10)  # enough to be killed while it is tokenised
        cache.mkdir()
        (cache_folder() / "kernels").mkdir(exist_ok=True)
        (cache / "kernels").symlink_to(cache_folder() / "kernels")
        os.environ["DSTRAIN_CACHE"] = str(cache)
        # At a constant rate the run's length changes no update, so it can end and export often.
        # With a smaller epsilon, Adam magnifies rounding until two unbroken runs on different
        # layouts are further apart than the tolerance. A lost step still shows tenfold.
        arguments = [
            *("--model_name_or_path", str(model), "--dataset", str(rows), "--precision", "fp32"),
            *("--global_batch_size", "7", "--learning_rate", "1e-4", "--weight_decay", "0.1"),
            *("--lr_scheduler_type", "constant", "--allow_changed", "max_steps"),
            *("--adam_epsilon", "1e-2", "--save_steps", "1", "--dataset_num_proc", "1"),
        ]

        def start(steps: int) -> Life:
            return Life([*arguments, "--max_steps", str(steps)], killed, *next(layouts))

        moments = Counter(
            kill_at_random(start, killed, next(aims), draw) for _ in range(args.kills)
        )
        steps = CheckpointStore(killed).steps()[0] + 5
        start(steps).finish()
        Life([*arguments, "--max_steps", str(steps)], whole, 1, "zero0").finish()
        print(f"{args.kills} kills: {', '.join(f'{n} {at}' for at, n in sorted(moments.items()))}.")
        compare(killed, whole, steps)


if __name__ == "__main__":
    main()
