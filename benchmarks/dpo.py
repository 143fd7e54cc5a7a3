"""DPO on ZeRO-3: dstrain beside TRL's DPOTrainer, on the same pairs in the same order.

python -m benchmarks.dpo --pairs path/to/preferences.jsonl
"""

import argparse
import contextlib
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import peers
from benchmarks.harness import MODEL, RANKS, add_precision, describe_machine, launch, report

PAIRS_PER_STEP = 8
STAGE = 3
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
# The steps, and the seconds of a reference pass made before the first.
Timings = tuple[peers.Steps, float]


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
    from dstrain.models.tasks.references import References

    with timing(References, "complete") as reference:
        steps = peers.train_with_dstrain(
            model_name_or_path=MODEL,
            dataset=rows,
            ds_config="zero3",
            global_batch_size=PAIRS_PER_STEP,
            shuffle=False,
            precision=precision,
            output_dir=output,
        )
    return steps, sum(reference)


def train_with_trl(rows: Path, output: Path, precision: str, name: str) -> Timings:
    import datasets
    import trl

    settings = TRL_SETTINGS[name]
    micro_size = settings["per_device_train_batch_size"]
    config = trl.DPOConfig(
        output_dir=str(output),
        num_train_epochs=1,
        gradient_accumulation_steps=PAIRS_PER_STEP // RANKS // micro_size,
        train_sampling_strategy="sequential",
        **peers.trl_settings(STAGE, precision),
        **settings,
    )
    data = datasets.load_dataset("json", data_files=str(rows), split="train")
    with timing(trl.DPOTrainer, "_precompute_ref_logps") as reference:
        steps = peers.train_with_trl(trl.DPOTrainer(MODEL, args=config, train_dataset=data), STAGE)
    return steps, sum(reference)


def run_rank(args: argparse.Namespace) -> None:
    job = (args.folder / "rows.jsonl", args.folder / "out", args.precision)
    is_ours = args.contender == DSTRAIN
    steps, reference = train_with_dstrain(*job) if is_ours else train_with_trl(*job, args.contender)
    per_step = sum(steps.seconds[args.warmup :]) / args.steps + reference / len(steps.seconds)
    report(pairs_per_second=PAIRS_PER_STEP / per_step, losses=steps.losses)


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
    theirs = [name for name in TRL_SETTINGS if any(part in name for part in args.only)]
    for contender in (DSTRAIN, *theirs):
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
    parser.add_argument("--only", nargs="+", default=[""], help="parts of TRL settings' names")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = add_precision(parser).parse_args()
    if args.contender:
        run_rank(args)
        return
    compare(args)


if __name__ == "__main__":
    main()
