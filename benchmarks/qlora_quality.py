"""What quantising costs: the test loss of LoRA, of QLoRA, and of QLoRA's two merged exports.

python -m benchmarks.qlora_quality --gsm8k path/to/gsm8k [--folder keep/the/runs/here]
"""

import argparse
import tempfile
from pathlib import Path
from typing import Any

import dstrain

RUNS: dict[str, dict[str, Any]] = {"QLoRA": {"load_in_4bit": True}, "LoRA": {}}


def compare(args: argparse.Namespace, folder: Path) -> None:
    rows = (args.gsm8k / "test.jsonl").read_text().splitlines(keepends=True)[: args.test_rows]
    (test := folder / "test.jsonl").write_text("".join(rows))
    scoring = {"prompt_column": "question", "completion_column": "answer", "eval_dataset": test}
    losses = {}
    for name, options in RUNS.items():
        losses[name] = dstrain.train(
            model_name_or_path=args.model,
            dataset=args.gsm8k / "train.jsonl",
            use_peft=True,
            global_batch_size=args.rows,
            max_steps=args.steps,
            learning_rate=args.learning_rate,
            output_dir=folder / name,
            **scoring | options,
        ).metrics["eval_loss"]
    for base in ("dequantised", "original"):
        if not (merged := folder / base).exists():
            dstrain.export(folder / "QLoRA", merged, merge=True, merge_into=base)
        scores = dstrain.evaluate(model_name_or_path=merged, **scoring)
        losses[f"QLoRA, merged into the {base} base"] = scores["eval_loss"]
    print(f"\n| {args.model} | Test loss |\n|---|---|")
    print("\n".join(f"| {name} | {loss:.4f} |" for name, loss in losses.items()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="has train.jsonl and test.jsonl")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M")
    parser.add_argument("--steps", type=int, default=40)
    parser.add_argument("--rows", type=int, default=4, help="examples a step")
    parser.add_argument("--test_rows", type=int, default=100)
    parser.add_argument("--learning_rate", type=float, default=5e-4)
    parser.add_argument("--folder", type=Path, help="a second call resumes the runs in it")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        (folder := args.folder or Path(scratch)).mkdir(parents=True, exist_ok=True)
        compare(args, folder)


if __name__ == "__main__":
    main()
