"""Ten times the steps: do they take ten times as long, in the same memory?

python -m benchmarks.endurance --gsm8k path/to/train.jsonl
"""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from benchmarks import peers
from benchmarks.harness import MODEL, add_precision, cut_model, describe_machine, launch, report

LAYERS, EXAMPLES_PER_STEP = 2, 4


def run_rank(args: argparse.Namespace) -> None:
    steps = peers.train_with_dstrain(
        model_name_or_path=args.folder / "model",
        dataset=args.gsm8k,
        prompt_column="question",
        completion_column="answer",
        wrap_in_chat_template=True,
        ds_config="zero3",
        global_batch_size=EXAMPLES_PER_STEP,
        max_steps=1 + 10 * args.steps,
        precision=args.precision,
        output_dir=args.folder / "out",
    )
    lines = map(json.loads, (args.folder / "out" / "metrics.jsonl").read_text().splitlines())
    peaks = [line["peak_memory_bytes"] for line in lines]
    estimate = json.loads((args.folder / "out" / "run.json").read_text())["memory"]["peak_bytes"]
    report(seconds=steps.seconds, tokens=steps.tokens, peaks=peaks, estimate=estimate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="JSONL of question and answer")
    parser.add_argument("--steps", type=int, default=20, help="in the short stretch")
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = add_precision(parser).parse_args()
    if args.folder:
        run_rank(args)
        return
    with tempfile.TemporaryDirectory() as folder:
        cut_model(MODEL, LAYERS, Path(folder, "model"))
        run, *_ = launch("benchmarks.endurance", *sys.argv[1:], "--folder", folder)
    print(describe_machine("torch", "deepspeed", "transformers"))
    print(f"The estimate is {run['estimate'] / 2**30:.2f} GiB a rank.\n")
    print("| Steps | Tokens | Seconds | Tokens of the heaviest | Peak GiB a rank |\n" + "|---" * 5)
    for count in (args.steps * factor for factor in (1, 3, 5, 7, 10)):
        tokens, seconds = (run[name][1 : 1 + count] for name in ("tokens", "seconds"))
        print(
            f"| {count} | {sum(tokens):,} | {sum(seconds):.1f} | {max(tokens):,} "
            f"| {run['peaks'][count] / 2**30:.2f} |"
        )


if __name__ == "__main__":
    main()
