"""Supervised fine-tuning: dstrain beside TRL's SFTTrainer, on the same rows.

python -m benchmarks.sft --gsm8k path/to/train.jsonl [--cases main lora] [--sweep]

It runs on GPUs where there are any; BENCHMARK_RANKS says how many ranks.
"""

import argparse
import dataclasses
import json
import math
import statistics
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks import peers
from benchmarks.harness import (
    MODEL,
    RANKS,
    add_precision,
    cut_model,
    describe_machine,
    launch,
    report,
)
from benchmarks.sft_cases import CASES, SWEEP, TRL_SETTINGS, Case, write_rows

WARMUP_STEPS = 1


@dataclasses.dataclass(frozen=True)
class Result:
    tokens: int  # of a step's rows, whatever padding a trainer adds
    speeds: list[float]  # of each timed step
    possible: list[float]  # the operations that the ranks could have done in its time
    needed: float | None
    peak_bytes: int
    losses: list[float]

    def cells(self, needed: float | None) -> list[str]:
        steps = zip(self.possible, self.speeds, strict=True)
        return [
            str(self.tokens),
            ", ".join(f"{speed:.0f}" for speed in self.speeds),
            ", ".join(f"{possible * speed / self.tokens / 1e9:.0f}" for possible, speed in steps),
            ", ".join(f"{needed / possible:.0%}" for possible in self.possible) if needed else "",
            f"{self.peak_bytes / 2**30:.2f}",
            ", ".join(f"{loss:.4f}" for loss in self.losses[:2]),
        ]

    def beside(self, trl: "Result") -> str:
        speed = statistics.median(self.speeds) / statistics.median(trl.speeds)
        steadied = statistics.median(trl.possible) / statistics.median(self.possible)
        return (
            f"{speed:.2f} times TRL's speed ({steadied:.2f} at equal matrix rates), "
            f"in {self.peak_bytes / trl.peak_bytes:.2f} times its memory."
        )


def train_with_dstrain(case: Case, options: dict[str, Any], args: Any) -> peers.Steps:
    return peers.train_with_dstrain(
        model_name_or_path=args.model,
        dataset=args.folder / "rows.jsonl",
        global_batch_size=args.rows or case.rows,
        max_steps=WARMUP_STEPS + args.repeats,
        use_peft=case.lora,
        load_in_4bit=case.in_4_bits,
        precision=args.precision,
        output_dir=args.folder / "out",
        **{"ds_config": f"zero{case.stage}"} | options,
    )


def train_with_trl(case: Case, settings: dict[str, Any], args: Any) -> peers.Steps:
    import datasets
    import peft
    import trl

    sizes = settings.pop("sizes", peers.DOCUMENTED_SIZES)
    data = datasets.load_dataset("json", data_files=str(args.folder / "rows.jsonl"), split="train")
    rows = len(data)
    if settings.get("packing"):
        unpacked = datasets.Dataset.from_dict({"input_ids": _tokenised(data, args.model)})
        rows = len(trl.pack_dataset(unpacked, settings["max_length"], "bfd"))
    micro_size = settings.get("per_device_train_batch_size", 8)
    config = trl.SFTConfig(
        output_dir=str(args.folder / "out"),
        max_steps=WARMUP_STEPS + args.repeats,
        gradient_accumulation_steps=math.ceil(rows / RANKS / micro_size),
        **peers.trl_settings(case.stage, args.precision, sizes),
        **{"activation_checkpointing": False} | settings,
    )
    lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, lora_alpha=32, target_modules="all-linear")
    trainer = trl.SFTTrainer(
        args.model,
        config,
        train_dataset=data,
        peft_config=lora if case.lora else None,
        quantization_config=peers.nf4(args.precision) if case.in_4_bits else None,
    )
    return peers.train_with_trl(trainer, case.stage)


def _tokenised(data: Any, model: str) -> list[list[int]]:
    template = _tokenizer(model).apply_chat_template
    return [template(row["prompt"] + row["completion"])["input_ids"] for row in data]


def _tokenizer(model: str) -> Any:
    import transformers

    return transformers.AutoTokenizer.from_pretrained(model)


def run_rank(args: argparse.Namespace) -> None:
    name, side, settings = json.loads(args.contender)
    train = train_with_dstrain if side == "dstrain" else train_with_trl
    report(**dataclasses.asdict(train(CASES[name], settings, args)))


def measure(name: str, side: str, settings: dict[str, Any], args: Any) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        case, file = CASES[name], Path(folder, "rows.jsonl")
        tokens = write_rows(case, args.rows or case.rows, args.gsm8k, _tokenizer(args.model), file)
        model = Path(folder, "model") if case.layers else args.model
        if case.layers:
            cut_model(args.model, case.layers, model)
        own = ("--contender", json.dumps([name, side, settings]), "--model", str(model))
        ranks = launch("benchmarks.sft", *sys.argv[1:], *own, "--folder", folder)
    seconds = ranks[0]["seconds"][WARMUP_STEPS:]
    rates = [sum(each) for each in zip(*(rank["rates"] for rank in ranks), strict=True)]
    return Result(
        tokens,
        speeds=[tokens / one for one in seconds],
        possible=[rate * one for rate, one in zip(rates[WARMUP_STEPS:], seconds, strict=True)],
        needed=ranks[0]["flops"][-1] if ranks[0]["flops"] else None,
        peak_bytes=max(rank["peak_bytes"] for rank in ranks),
        losses=ranks[0]["losses"],
    )


def compare(name: str, args: argparse.Namespace) -> None:
    case = CASES[name]
    ours = {options: json.loads(options) for options in args.dstrain} or case.dstrain
    contenders = [("dstrain", *one) for one in ours.items() if not args.sweep]
    contenders += [("TRL", one, TRL_SETTINGS[one]) for one in args.trl or case.trl]
    print(f"\n| {name} | Tokens | Tokens/s | GFLOP/s | Of that | Peak GiB a rank | First losses |")
    print("|---" * 7 + "|")
    results, needed = {}, None
    for side, title, settings in contenders:
        results[side, title] = one = measure(name, side, settings, args)
        needed = needed or one.needed  # the same on both sides, and only dstrain counts it
        print(f"| {side}, {title} | {' | '.join(one.cells(needed))} |", flush=True)
    theirs = [one for (side, _), one in results.items() if side == "TRL"]
    best = max(theirs, key=lambda one: statistics.median(one.speeds), default=None)
    for (side, title), one in results.items():
        if best and side == "dstrain":
            print(f"\n{title}: {one.beside(best)}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", type=Path, required=True, help="JSONL of question and answer")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["main"])
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--rows", type=int, help="examples a step; a GPU needs hundreds")
    parser.add_argument("--repeats", type=int, default=3, help="steps timed, after one of warm-up")
    parser.add_argument("--sweep", action="store_true", help="try TRL's settings, without dstrain")
    parser.add_argument("--trl", nargs="+", choices=TRL_SETTINGS, help="default: its best")
    parser.add_argument("--dstrain", nargs="+", default=[], help="further options, as JSON")
    parser.add_argument("--contender", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    args = add_precision(parser).parse_args()
    if args.contender:
        run_rank(args)
        return
    args.trl = args.trl or (SWEEP if args.sweep else None)
    print(describe_machine("torch", "deepspeed", "transformers", "trl"))
    print(f"{args.model} on {RANKS} rank(s), {args.precision}")
    for name in args.cases:
        compare(name, args)


if __name__ == "__main__":
    main()
