"""Supervised fine-tuning on ZeRO-3: dstrain beside TRL's SFTTrainer.

python -m benchmarks.sft --gsm8k path/to/train.jsonl
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import MODEL, RANKS, describe_machine, launch, report
from benchmarks.peers import TRL_ZERO3, let_accelerate_see_cpu_ranks

EXAMPLES_PER_STEP = 16

_PACKED = {"packing": True, "activation_checkpointing": False}
# Two rows of 1,024 tokens, or four of 512, hold about as much as a rank's eight examples.
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "TRL, defaults": {},
    "TRL, packed 1024 x 2": {**_PACKED, "max_length": 1024, "per_device_train_batch_size": 2},
    "TRL, packed 512 x 4": {**_PACKED, "max_length": 512, "per_device_train_batch_size": 4},
}
DSTRAIN = "dstrain, defaults"

# For each step: the tokens trained so far on all ranks, and the seconds on a running clock.
Timeline = list[tuple[int, float]]


def train_with_dstrain(rows: Path, output: Path, steps: int, precision: str) -> Timeline:
    import dstrain

    dstrain.train(
        model_name_or_path=MODEL,
        dataset=rows,
        ds_config="zero3",
        global_batch_size=EXAMPLES_PER_STEP,
        max_steps=steps,
        precision=precision,
        output_dir=output,
    )
    timeline: Timeline = [(0, 0.0)]
    for line in map(json.loads, (output / "metrics.jsonl").read_text().splitlines()):
        tokens, seconds = timeline[-1]
        elapsed = (line["num_tokens"] - tokens) / line["tokens_per_second"]
        timeline.append((line["num_tokens"], seconds + elapsed))
    return timeline[1:]


def train_with_trl(rows: Path, output: Path, steps: int, precision: str, name: str) -> Timeline:
    import datasets
    import transformers
    import trl

    timeline: Timeline = []

    class Clock(transformers.TrainerCallback):
        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                timeline.append((int(logs["num_tokens"]), time.perf_counter()))

    let_accelerate_see_cpu_ranks()
    config = trl.SFTConfig(
        output_dir=str(output),
        deepspeed=TRL_ZERO3,
        max_steps=steps,
        bf16=precision == "bf16",
        logging_steps=1,
        save_strategy="no",
        **TRL_SETTINGS[name],
    )
    data = datasets.load_dataset("json", data_files=str(rows), split="train")
    trainer = trl.SFTTrainer(MODEL, config, train_dataset=data, callbacks=[Clock()])
    trainer.train()
    assert (trainer.model_wrapped.zero_optimization_stage(), config.world_size) == (3, RANKS)
    return timeline


def run_rank(args: argparse.Namespace) -> None:
    job = (
        args.folder / "rows.jsonl",
        args.folder / "out",
        args.warmup + args.steps,
        args.precision,
    )
    if args.contender == DSTRAIN:
        timeline = train_with_dstrain(*job)
    else:
        timeline = train_with_trl(*job, args.contender)
    (tokens_before, start), (tokens, end) = timeline[args.warmup - 1], timeline[-1]
    trained = tokens - tokens_before
    report(tokens_per_second=trained / (end - start), tokens_per_step=trained / args.steps)


def write_conversations(gsm8k: Path, file: Path) -> None:
    with file.open("w") as rows:
        for problem in map(json.loads, gsm8k.read_text().splitlines()):
            prompt = [{"role": "user", "content": problem["question"]}]
            completion = [{"role": "assistant", "content": problem["answer"]}]
            print(json.dumps({"prompt": prompt, "completion": completion}), file=rows)


def measure(contender: str, args: argparse.Namespace) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as folder:
        write_conversations(args.gsm8k, Path(folder) / "rows.jsonl")
        ranks = launch(
            "benchmarks.sft",
            *("--contender", contender, "--folder", folder, "--gsm8k", str(args.gsm8k)),
            *("--steps", str(args.steps), "--warmup", str(args.warmup)),
            *("--precision", args.precision),
        )
    return ranks[0] | {"peak_bytes": max(rank["peak_bytes"] for rank in ranks)}


def compare(args: argparse.Namespace) -> None:
    print(describe_machine("torch", "deepspeed", "transformers", "trl"))
    print(f"{MODEL}, ZeRO-3 on {RANKS} ranks, {args.precision}, {args.steps} steps measured\n")
    print("| Trainer | Tokens a step | Tokens/s | Peak GiB a rank |\n|---|---|---|---|")
    results = {}
    peers = [name for name in TRL_SETTINGS if args.only in name]
    for contender in (*peers, DSTRAIN):
        results[contender] = result = measure(contender, args)
        print(
            f"| {contender} | {result['tokens_per_step']:.0f} | {result['tokens_per_second']:.0f} "
            f"| {result['peak_bytes'] / 2**30:.2f} |",
            flush=True,
        )
    best = max(peers, key=lambda name: results[name]["tokens_per_second"])
    speed, memory = (
        results[DSTRAIN][figure] / results[best][figure]
        for figure in ("tokens_per_second", "peak_bytes")
    )
    print(f"\nAgainst {best}: {speed:.2f} times the speed in {memory:.2f} times the memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="JSONL of question and answer")
    parser.add_argument("--steps", type=int, default=3, help="steps measured")
    parser.add_argument("--warmup", type=int, default=2, help="steps run before measuring")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 if native")
    parser.add_argument(
        "--only", default="", help="run only the TRL settings with this in their name"
    )
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.contender:
        run_rank(args)
        return
    from dstrain.distributed.hardware import has_native_bf16

    args.precision = args.precision or ("bf16" if has_native_bf16() else "fp32")
    compare(args)


if __name__ == "__main__":
    main()
