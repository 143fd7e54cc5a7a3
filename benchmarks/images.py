"""LoRA on SmolVLM with pictures of digits: dstrain beside TRL, and its memory for many images.

python -m benchmarks.images
"""

import argparse
import inspect
import json
import statistics
import tempfile
import time
from concurrent.futures import Future
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks import peers
from benchmarks.harness import RANKS, add_precision, describe_machine, launch, report

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "Which digit is this? Answer with the digit alone."
BATCH, SIDE = 8, 512


def write_rows(folder: Path, count: int) -> None:
    import numpy as np
    from PIL import Image
    from sklearn.datasets import load_digits

    digits, rows = load_digits(), []
    for number in range(count):
        at, file = number % len(digits.target), folder / f"{number}.png"
        Image.fromarray(np.uint8(255 - 15 * digits.images[at])).resize((128, 128)).save(file)
        prompt = [{"role": "user", "content": QUESTION}]
        reply = [{"role": "assistant", "content": str(digits.target[at])}]
        rows.append(json.dumps({"images": [str(file)], "prompt": prompt, "completion": reply}))
    (folder / "rows.jsonl").write_text("\n".join(rows))


def train_with_dstrain(args: argparse.Namespace) -> tuple[peers.Steps, float]:
    """Return the steps, and the seconds that all but the first waited for their data."""
    waits, result = [], Future.result

    def timed(future: Future[Any], *arguments: Any) -> Any:
        began, value = time.perf_counter(), result(future, *arguments)
        caller = inspect.currentframe().f_back  # type: ignore[union-attr]
        if caller and caller.f_code.co_name == "__iter__":
            waits.append(time.perf_counter() - began)
        return value

    with mock.patch.object(Future, "result", timed):
        steps = peers.train_with_dstrain(
            model_name_or_path=MODEL,
            dataset=args.folder / "rows.jsonl",
            image_max_pixels=SIDE**2,
            use_peft=True,
            global_batch_size=BATCH,
            max_steps=1 + args.steps,
            shuffle=False,
            precision=args.precision,
            output_dir=args.folder / "out",
        )
    assert len(waits) > args.steps, "the loader no longer waits on a Future"
    return steps, sum(waits[1:])


def train_with_trl(args: argparse.Namespace) -> tuple[peers.Steps, float]:
    import datasets
    import peft
    import transformers
    import trl

    config = trl.SFTConfig(
        output_dir=str(args.folder / "out"),
        max_steps=1 + args.steps,
        max_length=None,
        per_device_train_batch_size=args.trl,
        gradient_accumulation_steps=BATCH // RANKS // args.trl,
        train_sampling_strategy="sequential",
        activation_checkpointing=False,
        model_init_kwargs={"dtype": "bfloat16" if args.precision == "bf16" else "float32"},
        **peers.trl_settings(0, args.precision),
    )
    data = datasets.load_dataset("json", data_files=str(args.folder / "rows.jsonl"), split="train")
    one_tile = {"do_image_splitting": False, "size": {"longest_edge": SIDE}}
    layers = {"target_modules": r".*text_model.*_proj", "modules_to_save": ["connector"]}
    trainer = trl.SFTTrainer(
        MODEL,
        args=config,
        train_dataset=data.cast_column("images", datasets.List(datasets.Image("RGB"))),
        processing_class=transformers.AutoProcessor.from_pretrained(MODEL, **one_tile),
        peft_config=peft.LoraConfig(r=16, lora_alpha=32, task_type="CAUSAL_LM", **layers),
    )
    return peers.train_with_trl(trainer, 0), 0.0


def run_rank(args: argparse.Namespace) -> None:
    steps, waited = train_with_trl(args) if args.trl else train_with_dstrain(args)
    seconds, rate = sum(steps.seconds[1:]), statistics.mean(steps.rates[1:])
    report(speed=BATCH * args.steps / seconds, waiting=waited / seconds, rate=rate)


def measure(args: argparse.Namespace, micro_size: int, images: int) -> None:
    """Measure TRL with this micro-batch, or with 0 dstrain."""
    with tempfile.TemporaryDirectory() as folder:
        write_rows(Path(folder), images)
        flags = [f"--{name}={getattr(args, name)}" for name in ("steps", "precision")]
        ranks = launch("benchmarks.images", *flags, f"--trl={micro_size}", f"--folder={folder}")
    name = f"TRL, micro-batches of {micro_size}" if micro_size else "dstrain"
    first, peak = ranks[0], max(rank["peak_bytes"] for rank in ranks) / 2**30
    waiting = "" if micro_size else f"{first['waiting']:.2%}"
    figures = f"{first['speed']:.2f} | {peak:.2f} | {waiting} | {first['rate'] / 1e9:.0f}"
    print(f"| {name} | {images:,} | {figures} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--micro_sizes", type=int, nargs="*", default=[1, 4], help="TRL's, to try")
    parser.add_argument("--steps", type=int, default=3, help="steps measured, after one of warm-up")
    parser.add_argument("--trl", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = add_precision(parser).parse_args()
    if args.folder:
        run_rank(args)
        return
    print(describe_machine("torch", "transformers", "trl"), f"; {args.precision}\n", sep="")
    print(
        "| Trainer | Images | Examples/s | Peak GiB a rank | Waiting for data | GFLOP/s of a core |"
    )
    print("|---|---|---|---|---|---|")
    for micro_size, images in (
        (0, 1000),
        *((size, 1000) for size in args.micro_sizes),
        (0, 10_000),
    ):
        measure(args, micro_size, images)


if __name__ == "__main__":
    main()
