"""How a step's time and memory, and the time to assign its examples, grow with the global batch.

python -m benchmarks.large_batch
"""

import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.data_scale import write_rows
from benchmarks.harness import describe_machine
from dstrain.core.run_files import read_log
from dstrain.data.costs import CostModel
from dstrain.data.examples import Example
from dstrain.data.micro_batches import MicroBatchScheduler
from dstrain.workflows.finetune.demo import CHAT_FILE
from dstrain.workflows.finetune.demo.stand_in import make_stand_in

BATCHES = (4096, 40_960)
RANKS, MICRO_SIZES = 512, (1, 2, 8, 128)
STEPS = 2


def assign(count: int, micro_size: int) -> str:
    """Examples of about 200 tokens, of which 20 are a shared prompt."""
    draw = np.random.default_rng(0)
    lengths = np.clip(draw.lognormal(5, 0.6, count), 8, 1024).astype(int)
    rows = (np.r_[np.arange(20), draw.integers(100, 40_000, length)] for length in lengths)
    examples = [Example.of(row, 20 + len(row) // 4) for row in rows]
    cost_model = CostModel(576, target=0.2, prefix_share=0.05)
    started = time.perf_counter()
    assignment = MicroBatchScheduler(
        RANKS, micro_size, max(map(len, examples)), cost_model, packed=True
    ).assign(examples)
    seconds, times = time.perf_counter() - started, np.array(cost_model.costs(examples).times)
    slowest = sum(max(times[hand].sum() for hand in hands) for hands in assignment)
    return f"{seconds:.2f} s, {slowest * RANKS / times.sum() - 1:.1%} over an even split"


def train(rows: Path, batch: int) -> str:
    out = rows.with_name(f"out-{batch}")
    options = {
        "model_name_or_path": make_stand_in(CHAT_FILE),
        "dataset": rows,
        "output_dir": out,
        "global_batch_size": batch,
        "per_device_train_batch_size": 16,
        "max_steps": STEPS,
        "precision": "fp32",
    }
    flags = [str(word) for name, value in options.items() for word in (f"--{name}", value)]
    subprocess.run(
        [sys.executable, "-m", "dstrain", "train", *flags], check=True, capture_output=True
    )
    *_, before, last = read_log(out / "metrics.jsonl")
    seconds = (last["num_tokens"] - before["num_tokens"]) / last["tokens_per_second"]
    memory = json.loads((out / "run.json").read_text())["memory"]
    peak, estimate = (memory[key] / 2**20 for key in ("measured_peak_bytes", "peak_bytes"))
    return f"{seconds:.1f} s a step, {peak:.0f} MiB of an estimated {estimate:.0f}"


def main() -> None:
    print(describe_machine("torch"))
    for batch in BATCHES:
        for size in MICRO_SIZES:
            print(
                f"Assigning {batch:,} to {RANKS} ranks at micro-batch {size}: {assign(batch, size)}"
            )
    with tempfile.TemporaryDirectory() as folder:
        write_rows(rows := Path(folder, "rows.jsonl"), STEPS * max(BATCHES))
        for batch in BATCHES:
            print(f"Training on {batch:,}: {train(rows, batch)}", flush=True)


if __name__ == "__main__":
    main()
