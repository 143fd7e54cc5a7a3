"""GRPO, KTO, ORPO and distillation: dstrain beside TRL, on the same rows in the same order.

python -m benchmarks.post_training grpo --pairs path/to/preferences.jsonl
"""

import argparse
import importlib
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import peers
from benchmarks.dpo import timing
from benchmarks.harness import MODEL, RANKS, add_precision, describe_machine, launch, report

TEACHER = "HuggingFaceTB/SmolLM2-360M-Instruct"
SAMPLING = {"num_generations": 8, "max_completion_length": 64}
# For each task: the rows of a step, how many examples TRL makes of one, and TRL's trainer.
TASKS = {
    "grpo": (4, SAMPLING["num_generations"], "trl:GRPO"),
    "kto": (8, 2, "trl:KTO"),
    "orpo": (16, 1, "trl.experimental.orpo:ORPO"),
    "distillation": (16, 1, "trl.experimental.gkd:GKD"),
}


def share_of_digits(completions: list[Any], **_: Any) -> list[float]:
    """Nearly every completion gets an advantage from this, so that neither trainer can skip one."""
    texts = [one[0]["content"] for one in completions]
    return [(1 + sum(map(str.isdigit, text))) / (1 + len(text)) for text in texts]


def rows_for(task: str, pairs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    if task == "grpo":
        return [{"prompt": pair["prompt"]} for pair in pairs]
    if task == "distillation":
        return [{"messages": pair["prompt"] + pair["chosen"]} for pair in pairs]
    if task == "kto":
        return [
            {"prompt": pair["prompt"], "completion": pair[side], "label": side == "chosen"}
            for pair in pairs
            for side in ("chosen", "rejected")
        ]
    return pairs


def train_with_dstrain(args: argparse.Namespace) -> tuple[peers.Steps, float]:
    """Return the steps, and the seconds of a reference pass made before the first."""
    from dstrain.models.tasks.references import References

    own: dict[str, Any] = {
        "grpo": {"reward_funcs": share_of_digits, **SAMPLING},
        "distillation": {"teacher_model_name_or_path": TEACHER},
    }
    with timing(References, "complete") as reference:
        steps = peers.train_with_dstrain(
            task=args.task,
            model_name_or_path=MODEL,
            dataset=args.folder / "rows.jsonl",
            ds_config=f"zero{args.stage}" if args.stage else None,
            global_batch_size=TASKS[args.task][0] * (2 if args.task == "kto" else 1),
            shuffle=False,
            precision=args.precision,
            output_dir=args.folder / "out",
            **own.get(args.task, {}),
        )
    return steps, sum(reference)


def train_with_trl(args: argparse.Namespace, micro_size: int) -> tuple[peers.Steps, float]:
    import datasets
    from transformers import AutoTokenizer

    rows, each, where = TASKS[args.task]
    module, name = importlib.import_module(where.partition(":")[0]), where.partition(":")[2]
    teacher = {"teacher_model_init_kwargs": {"dtype": "auto" if args.precision == "bf16" else None}}
    settings: dict[str, Any] = {
        "grpo": SAMPLING | {"shuffle_dataset": False},
        "distillation": teacher | {"lmbda": 0.0},  # It trains on the rows, and samples nothing.
    }
    parts: dict[str, Any] = {
        "grpo": {"reward_funcs": share_of_digits},
        "distillation": {"teacher_model": TEACHER},
    }
    config = getattr(module, f"{name}Config")(
        output_dir=str(args.folder / "out"),
        num_train_epochs=1,
        per_device_train_batch_size=micro_size,
        gradient_accumulation_steps=rows * each // RANKS // micro_size,
        train_sampling_strategy="sequential",
        activation_checkpointing=False,
        **peers.trl_settings(args.stage, args.precision),
        **settings.get(args.task, {}),
    )
    data = datasets.load_dataset("json", data_files=str(args.folder / "rows.jsonl"), split="train")
    parts = parts.get(args.task, {}) | {"processing_class": AutoTokenizer.from_pretrained(MODEL)}
    with mock.patch.object(datasets.Dataset, "shuffle", lambda rows, **_: rows):  # KTO's would.
        build = getattr(module, f"{name}Trainer")
        trainer = build(MODEL, args=config, train_dataset=data, **parts)
    return peers.train_with_trl(trainer, args.stage), 0.0


def run_rank(args: argparse.Namespace) -> None:
    steps, reference = train_with_trl(args, args.trl) if args.trl else train_with_dstrain(args)
    seconds = sum(steps.seconds[args.warmup :]) / args.steps + reference / len(steps.seconds)
    report(seconds=seconds, losses=steps.losses, rate=statistics.mean(steps.rates[args.warmup :]))


def measure(args: argparse.Namespace, micro_size: int) -> dict[str, Any]:
    """Measure TRL with this micro-batch, or with 0 dstrain."""
    lines = args.pairs.read_text().splitlines()[: TASKS[args.task][0] * (args.warmup + args.steps)]
    rows = rows_for(args.task, list(map(json.loads, lines)))
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        names = ("pairs", "stage", "steps", "warmup", "precision")
        flags = [f"--{name}={getattr(args, name)}" for name in names]
        flags += [f"--trl={micro_size}", f"--folder={folder}"]
        ranks = launch("benchmarks.post_training", args.task, *flags)
    return ranks[0] | {"peak_bytes": max(rank["peak_bytes"] for rank in ranks)}


def compare(args: argparse.Namespace) -> None:
    print(describe_machine("torch", "deepspeed", "transformers", "trl"))
    print(f"{args.task}, {MODEL}, stage {args.stage} on {RANKS} ranks, {args.precision}\n")
    print("| Trainer | Seconds a step | Peak GiB a rank | GFLOP/s of a core | Losses |")
    print("|---|---|---|---|---|")
    results = {}
    for size in (0, *args.micro_sizes):
        results[size] = result = measure(args, size)
        name = f"TRL, micro-batches of {size}" if size else "dstrain, defaults"
        figures = f"{result['seconds']:.2f} | {result['peak_bytes'] / 2**30:.2f}"
        figures += f" | {result['rate'] / 1e9:.0f}"
        losses = ", ".join(f"{loss:.5f}" for loss in result["losses"])
        print(f"| {name} | {figures} | {losses} |", flush=True)
    ours = results.pop(0)
    best = min(results.values(), key=lambda result: result["seconds"], default=ours)
    speed, memory = best["seconds"] / ours["seconds"], ours["peak_bytes"] / best["peak_bytes"]
    print(f"\nAgainst TRL's fastest: {speed:.2f} times the speed in {memory:.2f} times the memory.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=TASKS)
    parser.add_argument("--pairs", type=Path, required=True, help="JSONL of preferences")
    parser.add_argument("--stage", type=int, default=2, help="the ZeRO stage; 0 is DDP")
    parser.add_argument("--micro_sizes", type=int, nargs="*", default=[2, 4], help="TRL's, to try")
    parser.add_argument("--steps", type=int, default=2, help="steps measured")
    parser.add_argument("--warmup", type=int, default=1, help="steps run before measuring")
    parser.add_argument("--trl", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = add_precision(parser).parse_args()
    (run_rank if args.folder else compare)(args)


if __name__ == "__main__":
    main()
