"""The estimate of peak memory beside the measured peak, over real runs.

python -m benchmarks.memory --data path/to/data
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from benchmarks.harness import MODEL, describe_machine

_MIB = 2**20
# Models with random weights, made by changing SmolLM2's config.
_NARROW = {
    "hidden_size": 192,
    "intermediate_size": 512,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
}
_CUT = {
    "smol-6": {"num_hidden_layers": 6},
    "even-6": {"num_hidden_layers": 6, "num_attention_heads": 8, "num_key_value_heads": 4},
    "narrow-30": _NARROW,
    "narrow-8": _NARROW | {"num_hidden_layers": 8},
}
_MOE = "moe-64"
_QUESTIONS = "--dataset {data}/gsm8k/test.jsonl --prompt_column question --completion_column answer"
_CHAT = f"{_QUESTIONS} --wrap_in_chat_template"
_TEXT = "--dataset {data}/shakespeare/input.txt"
_SPLIT = f"{_QUESTIONS} --global_batch_size 4 --per_device_train_batch_size 1"
_BLOCKS = f"{_TEXT} --global_batch_size 1 --max_length"
# By name: the model, the ranks, and the options.
CASES = {
    "DDP": ("narrow-30", 1, f"{_CHAT} --global_batch_size 4"),
    "DDP, 50 steps": ("narrow-30", 1, f"{_CHAT} --global_batch_size 4 --max_steps 50"),
    "DDP, accumulating": ("smol-6", 2, _SPLIT),
    "ZeRO-1": ("smol-6", 2, f"{_QUESTIONS} --global_batch_size 2 --ds_config zero1"),
    "ZeRO-2, accumulating": ("smol-6", 2, f"{_SPLIT} --ds_config zero2"),
    "ZeRO-3": ("narrow-30", 2, f"{_CHAT} --global_batch_size 4 --ds_config zero3"),
    "ZeRO-2, offload": (
        "smol-6",
        1,
        f"{_QUESTIONS} --global_batch_size 1 --ds_config zero2_offload",
    ),
    "ZeRO-3, offload": (
        "smol-6",
        1,
        f"{_QUESTIONS} --global_batch_size 1 --ds_config zero3_offload",
    ),
    "LoRA": (MODEL, 1, f"{_CHAT} --global_batch_size 1 --use_peft"),
    "QLoRA": (MODEL, 1, f"{_CHAT} --global_batch_size 1 --use_peft --load_in_4bit"),
    "QLoRA, ZeRO-3": (
        MODEL,
        2,
        f"{_CHAT} --global_batch_size 2 --use_peft --load_in_4bit --ds_config zero3",
    ),
    "LoRA on int8": (MODEL, 1, f"{_CHAT} --global_batch_size 1 --use_peft --load_in_8bit"),
    "8-bit AdamW": ("smol-6", 1, f"{_QUESTIONS} --global_batch_size 1 --optim adamw_8bit"),
    "1,024 tokens, half recompute": (
        "narrow-30",
        1,
        f"{_BLOCKS} 1024 --gradient_checkpointing_layers 15",
    ),
    "Saving at every step": ("smol-6", 1, f"{_QUESTIONS} --global_batch_size 1 --save_steps 1"),
    "Classification": (
        "sentence-transformers/all-MiniLM-L6-v2",
        1,
        "--dataset {data}/banking77/test.csv --label_column category --global_batch_size 32",
    ),
    "Seq2seq": ("google-t5/t5-small", 1, f"{_QUESTIONS} --global_batch_size 2"),
    "DPO": ("narrow-30", 1, "--dataset {data}/gsm8k/preferences.jsonl --global_batch_size 1"),
    "4,096 tokens, all recompute": ("narrow-8", 1, f"{_BLOCKS} 4096 --gradient_checkpointing"),
    "Sequence parallel": ("narrow-8", 2, f"{_BLOCKS} 4096 --sequence_parallel_size 2"),
    "Tensor parallel": ("even-6", 2, f"{_BLOCKS} 1024 --tensor_parallel_size 2"),
    "Expert parallel": (
        _MOE,
        2,
        f"{_TEXT} --global_batch_size 2 --max_length 512 --expert_parallel_size 2",
    ),
}
LIMITS = ("5GiB", "3200MiB", "2560MiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="The folder of public data.")
    parser.add_argument("--part", choices=("runs", "limits", "70b"), help="Default: all three.")
    parser.add_argument("--only", nargs="+", choices=CASES, default=CASES, metavar="CASE")
    arguments = parser.parse_args()
    print(describe_machine("torch", "deepspeed", "transformers"))
    with tempfile.TemporaryDirectory() as scratch:
        folder, data = Path(scratch), arguments.data
        if arguments.part in (None, "runs"):
            compare_runs(arguments.only, data, folder)
        if arguments.part in (None, "limits"):
            train_under_limits(data, folder)
        if arguments.part in (None, "70b"):
            plan_70b(data, folder)


def compare_runs(names: list[str], data: Path, folder: Path) -> None:
    print("\n| Run | Model | Ranks | Estimate, MiB | Measured, MiB | Error |\n" + "|---" * 6 + "|")
    errors = []
    for name in names:
        model, ranks, options = CASES[name]
        record, peak = train(made(model, folder), ranks, _words(options, data), folder)
        estimate = record["memory"]["peak_bytes"]
        errors.append(estimate / peak - 1)
        figures = f"{estimate / _MIB:,.0f} | {peak / _MIB:,.0f} | {errors[-1]:+.1%}"
        print(f"| {name} | {Path(model).name} | {ranks} | {figures} |", flush=True)
    median = statistics.median(map(abs, errors))
    print(f"\nMedian error {median:.1%}; from {min(errors):+.1%} to {max(errors):+.1%}.")


def train_under_limits(data: Path, folder: Path) -> None:
    print("\n| Limit | Chosen | Estimate, MiB | Measured, MiB | Losses |\n|---|---|---|---|---|")
    for limit in LIMITS:
        options = _words(f"{_CHAT} --global_batch_size 4 --ds_config auto", data)
        record, peak = train(MODEL, 2, [*options, "--memory_limit", limit], folder)
        stage = record["ds_config"]["zero_optimization"]["stage"]
        size, tradeoffs = record["options"]["per_device_train_batch_size"], record["tradeoffs"]
        chosen = f"Stage {stage}, micro-batch {size}, {tradeoffs['checkpointed_layers']} recompute"
        chosen += "" if tradeoffs["reuses_memory"] else ", freed memory returned"
        losses = ", ".join(f"{loss:.5f}" for loss in record["losses"])
        figures = f"{record['memory']['peak_bytes'] / _MIB:,.0f} | {peak / _MIB:,.0f} | {losses}"
        print(f"| {limit} | {chosen} | {figures} |", flush=True)


def plan_70b(data: Path, folder: Path) -> None:
    import transformers

    from benchmarks.architectures import llama_70b

    model = folder / "llama-70b"
    llama_70b().save_pretrained(model)
    transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(model)
    options = f"{_TEXT} --global_batch_size 64 --world_size 64 --gpu H100 --ds_config auto --json"
    began = time.monotonic()
    output, peak = dstrain("plan", "--model_name_or_path", str(model), *_words(options, data))
    seconds, plan = time.monotonic() - began, json.loads(output)
    stage, estimate = plan["ds_config"]["zero_optimization"]["stage"], plan["memory"]["peak_bytes"]
    print(
        f"\nPlanning Llama 70B for 64 H100s took {seconds:.1f} s and {peak / _MIB:,.0f} MiB. "
        f"It chose stage {stage}, at {estimate / 2**30:.1f} GiB a rank."
    )


def made(name: str, folder: Path) -> str:
    import transformers

    from benchmarks.architectures import small_moe

    if name not in (*_CUT, _MOE):
        return name
    if not (folder / name).exists():
        config = transformers.AutoConfig.from_pretrained(MODEL, **_CUT.get(name, {}))
        config = small_moe(config.vocab_size) if name == _MOE else config
        transformers.logging.disable_progress_bar()
        model = transformers.AutoModelForCausalLM.from_config(config)
        model.save_pretrained(folder / name)
        transformers.AutoTokenizer.from_pretrained(MODEL).save_pretrained(folder / name)
    return str(folder / name)


def train(model: str, ranks: int, options: list[str], folder: Path) -> tuple[dict[str, Any], int]:
    """What the run wrote down, and the peak of its fullest rank."""
    with tempfile.TemporaryDirectory(dir=folder) as output:
        common = ["--model_name_or_path", model, "--output_dir", output, "--max_steps", "2"]
        _, peak = dstrain("train", "--nproc", str(ranks), *common, *options)
        record = json.loads(Path(output, "run.json").read_text())
        lines = Path(output, "metrics.jsonl").read_text().splitlines()
        record["losses"] = [json.loads(line)["loss"] for line in lines]
        if (config := Path(output, "ds_config.json")).exists():
            record["ds_config"] = json.loads(config.read_text())
    return record, record["memory"]["measured_peak_bytes"] if _has_gpu() else peak


def dstrain(*arguments: str) -> tuple[str, int]:
    """Its output, and the system's count of the largest resident size among its processes."""
    # Through a small process, because a child's count starts at its parent's size.
    counting = (
        "import resource, subprocess, sys; status = subprocess.call(sys.argv[1:]); "
        "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss); sys.exit(status)"
    )
    command = [sys.executable, "-c", counting, sys.executable, "-m", "dstrain", *arguments]
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    ended = subprocess.run(command, capture_output=True, text=True, env=os.environ | {"PATH": path})
    if ended.returncode:
        sys.exit(f"dstrain {' '.join(arguments)} failed:\n{ended.stderr[-4000:]}")
    output, _, kilobytes = ended.stdout.rstrip().rpartition("\n")
    return output, 1024 * int(kilobytes)


def _words(options: str, data: Path) -> list[str]:
    return [word.format(data=data) for word in options.split()]


def _has_gpu() -> bool:
    import torch

    return torch.cuda.is_available()


if __name__ == "__main__":
    main()
