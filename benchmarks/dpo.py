"""DPO on ZeRO-3: dstrain beside TRL's DPOTrainer, on the same pairs in the same order.

python -m benchmarks.dpo --pairs path/to/preferences.jsonl
"""

import argparse
import contextlib
import json
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import MODEL, RANKS, describe_machine, launch, report
from benchmarks.peers import TRL_ZERO3, let_accelerate_see_cpu_ranks

PAIRS_PER_STEP = 8
DSTRAIN = "dstrain, defaults"
_UNCHECKPOINTED = {"activation_checkpointing": False}
TRL_SETTINGS: dict[str, dict[str, Any]] = {
    "TRL, defaults": {"per_device_train_batch_size": 4},
    "TRL, tuned, 4 pairs": {**_UNCHECKPOINTED, "per_device_train_batch_size": 4},
    "TRL, tuned, 2 pairs": {**_UNCHECKPOINTED, "per_device_train_batch_size": 2},
    "TRL, tuned, 1 pair": {**_UNCHECKPOINTED, "per_device_train_batch_size": 1},
    "TRL, precomputed, 2 pairs": {
        **_UNCHECKPOINTED,
        "per_device_train_batch_size": 2,
        "precompute_ref_log_probs": True,
    },
}
# Each step's loss and seconds, and the seconds of a reference pass made before the first.
Timings = tuple[list[float], list[float], float]


@contextlib.contextmanager
def timing(owner: type, method: str) -> Iterator[list[float]]:
    original, seconds = getattr(owner, method), []

    def timed(*arguments: Any, **keywords: Any) -> Any:
        began = time.perf_counter()
        result = original(*arguments, **keywords)
        seconds.append(time.perf_counter() - began)
        return result

    with mock.patch.object(owner, method, timed):
        yield seconds


def train_with_dstrain(rows: Path, output: Path, precision: str) -> Timings:
    import dstrain
    from dstrain.tasks.references import References

    with timing(References, "complete") as reference:
        dstrain.train(
            model_name_or_path=MODEL,
            dataset=rows,
            ds_config="zero3",
            global_batch_size=PAIRS_PER_STEP,
            shuffle=False,
            precision=precision,
            output_dir=output,
        )
    lines = list(map(json.loads, (output / "metrics.jsonl").read_text().splitlines()))
    seconds = [
        (line["num_tokens"] - before["num_tokens"]) / line["tokens_per_second"]
        for before, line in zip([{"num_tokens": 0}, *lines], lines, strict=False)
    ]
    return [line["loss"] for line in lines], seconds, sum(reference)


def train_with_trl(rows: Path, output: Path, precision: str, name: str) -> Timings:
    import datasets
    import transformers
    import trl

    losses, seconds = [], []

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            self.last = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                losses.append(float(logs["loss"]))
                seconds.append(time.perf_counter() - self.last)
                self.last += seconds[-1]

    let_accelerate_see_cpu_ranks()
    settings = TRL_SETTINGS[name]
    config = trl.DPOConfig(
        output_dir=str(output),
        deepspeed=TRL_ZERO3,
        num_train_epochs=1,
        gradient_accumulation_steps=PAIRS_PER_STEP
        // RANKS
        // settings["per_device_train_batch_size"],
        train_sampling_strategy="sequential",
        bf16=precision == "bf16",
        logging_steps=1,
        save_strategy="no",
        **settings,
    )
    data = datasets.load_dataset("json", data_files=str(rows), split="train")
    with timing(trl.DPOTrainer, "_precompute_ref_logps") as reference:
        trainer = trl.DPOTrainer(MODEL, args=config, train_dataset=data, callbacks=[Clock()])
        trainer.train()
    assert (trainer.model_wrapped.zero_optimization_stage(), config.world_size) == (3, RANKS)
    return losses, seconds, sum(reference)


def run_rank(args: argparse.Namespace) -> None:
    job = (args.folder / "rows.jsonl", args.folder / "out", args.precision)
    is_ours = args.contender == DSTRAIN
    losses, seconds, reference = (
        train_with_dstrain(*job) if is_ours else train_with_trl(*job, args.contender)
    )
    per_step = sum(seconds[args.warmup :]) / args.steps + reference / len(seconds)
    report(pairs_per_second=PAIRS_PER_STEP / per_step, losses=losses)


def measure(contender: str, args: argparse.Namespace) -> dict[str, Any]:
    with tempfile.TemporaryDirectory() as folder:
        rows = args.pairs.read_text().splitlines(keepends=True)
        Path(folder, "rows.jsonl").write_text(
            "".join(rows[: PAIRS_PER_STEP * (args.warmup + args.steps)])
        )
        ranks = launch(
            "benchmarks.dpo",
            *("--contender", contender, "--folder", folder, "--pairs", str(args.pairs)),
            *("--steps", str(args.steps), "--warmup", str(args.warmup)),
            *("--precision", args.precision),
        )
    return ranks[0] | {"peak_bytes": max(rank["peak_bytes"] for rank in ranks)}


def compare(args: argparse.Namespace) -> None:
    print(describe_machine("torch", "deepspeed", "transformers", "trl"))
    print(f"{MODEL}, ZeRO-3 on {RANKS} ranks, {args.precision}, {args.steps} steps measured\n")
    print("| Trainer | Pairs/s | Peak GiB a rank | Losses |\n|---|---|---|---|")
    results = {}
    peers = [name for name in TRL_SETTINGS if any(part in name for part in args.only)]
    for contender in (DSTRAIN, *peers):
        try:
            results[contender] = result = measure(contender, args)
        except MemoryError:
            print(f"| {contender} | out of memory | | |", flush=True)
            continue
        losses = ", ".join(f"{loss:.5f}" for loss in result["losses"])
        print(
            f"| {contender} | {result['pairs_per_second']:.3f} "
            f"| {result['peak_bytes'] / 2**30:.2f} | {losses} |",
            flush=True,
        )
    best = max(results.keys() - {DSTRAIN}, key=lambda name: results[name]["pairs_per_second"])
    speed, memory = (
        results[DSTRAIN][figure] / results[best][figure]
        for figure in ("pairs_per_second", "peak_bytes")
    )
    print(f"\nAgainst {best}: {speed:.2f} times the speed in {memory:.2f} times the memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=Path, required=True, help="JSONL of preferences")
    parser.add_argument("--steps", type=int, default=2, help="steps measured")
    parser.add_argument("--warmup", type=int, default=1, help="steps run before measuring")
    parser.add_argument("--precision", choices=["fp32", "bf16"], help="default: bf16 if native")
    parser.add_argument("--only", nargs="+", default=[""], help="parts of TRL settings' names")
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
