"""Preparing ten times the rows, starting from the cache, and resuming a stream early and late.

python -m benchmarks.data_scale
"""

import argparse
import contextlib
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

from benchmarks.harness import MODEL, describe_machine

WORDS = ("the", "model", "data", "seed", "and", "global", "batch", "decide", "what", "is", "learnt")


def write_rows(file: Path, count: int) -> None:
    draw = random.Random(count)
    with file.open("w") as rows:
        for _ in range(count):
            print(
                json.dumps({"text": " ".join(draw.choices(WORDS, k=draw.randint(5, 45)))}),
                file=rows,
            )


def prepare(file: Path) -> None:
    """Runs in a process of its own, and prints the seconds from the data's opening to a step."""
    from dstrain import RunConfig
    from dstrain.config.planning.facts import Position
    from dstrain.data.corpus import open_corpus
    from dstrain.workflows.finetune.inputs import open_model

    _, encoder = open_model(RunConfig(model_name_or_path=MODEL, dataset=file))
    started = time.perf_counter()
    next(open_corpus(encoder).training.draws(Position(), 32))
    print(time.perf_counter() - started)


def measure_preparation(file: Path) -> tuple[float, float]:
    """Seconds, and the peak private memory in GiB of the process and its workers."""
    command = [sys.executable, "-m", "benchmarks.data_scale", "--prepare", str(file)]
    job, peak = psutil.Popen(command, stdout=subprocess.PIPE, text=True), 0
    while job.poll() is None:
        with contextlib.suppress(psutil.NoSuchProcess):
            peak = max(peak, sum(one.memory_full_info().uss for one in (job, *job.children())))
        time.sleep(0.5)
    return float(job.stdout.read().splitlines()[-1]), peak / 2**30


def measure_resume(file: Path, rows_behind: int) -> float:
    from dstrain import RunConfig
    from dstrain.config.planning.facts import Position
    from dstrain.data.corpus import open_corpus, training_sources
    from dstrain.data.stream import Cursor
    from dstrain.workflows.finetune.inputs import open_model

    _, encoder = open_model(RunConfig(model_name_or_path=MODEL, dataset=file, streaming=True))
    (source,) = training_sources(encoder)
    last_read = next(itertools.islice(source.rows(), rows_behind - 1, None))
    position = Position(streams=[(rows_behind, *Cursor(0, 0, *last_read.after))])
    started = time.perf_counter()
    next(open_corpus(encoder).training.draws(position, 32))
    return time.perf_counter() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=100_000, help="in the smaller file")
    parser.add_argument("--prepare", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.prepare:
        prepare(args.prepare)
        return
    print(describe_machine("transformers", "tokenizers"))
    with tempfile.TemporaryDirectory() as scratch:
        os.environ["DSTRAIN_CACHE"] = scratch
        file, results = Path(scratch, "rows.jsonl"), []
        for count in (args.rows, 10 * args.rows):
            write_rows(file, count)
            results.append(measure_preparation(file))
            print(f"{count:>9,} rows: {results[-1][0]:.1f} s, {results[-1][1]:.2f} GiB", flush=True)
        time_ratio, memory_ratio = (large / small for small, large in zip(*results, strict=True))
        print(
            f"Ten times the rows: {time_ratio:.1f} times the time, {memory_ratio:.2f} times "
            "the memory"
        )
        print(f"From the cache: {measure_preparation(file)[0]:.1f} s")
        for tenths in (1, 9):
            print(
                f"A stream resumed at {tenths}0%: {measure_resume(file, tenths * args.rows):.1f} s"
            )


if __name__ == "__main__":
    main()
