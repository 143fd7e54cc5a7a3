"""The jobs that benchmarks.sft runs, and the settings that it tries on either side."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.peers import GENEROUS_SIZES

Settings = dict[str, dict[str, Any]]


def _packed(length: int, rows: int) -> dict[str, Any]:
    return {"packing": True, "max_length": length, "per_device_train_batch_size": rows}


def _padded(rows: int) -> dict[str, Any]:
    return {"max_length": None, "per_device_train_batch_size": rows}


# All but the defaults go without checkpointing. The steps of accumulation follow from the rows.
TRL_SETTINGS: Settings = {
    "defaults": {"activation_checkpointing": True},
    "padded x 1": _padded(1) | {"sizes": GENEROUS_SIZES},
    "packed 512 x 4": _packed(512, 4),
    "packed 512 x 2": _packed(512, 2),
    "packed 512 x 2, large buckets": _packed(512, 2) | {"sizes": GENEROUS_SIZES},
    "packed 512 x 1, large buckets": _packed(512, 1) | {"sizes": GENEROUS_SIZES},
    "packed 1024 x 1, large buckets": _packed(1024, 1) | {"sizes": GENEROUS_SIZES},
    "one long example": _padded(1) | {"activation_checkpointing": True},
}
SWEEP = list(TRL_SETTINGS)[:-1]
BEST = "packed 512 x 1, large buckets"  # of the sweep, on a CPU


@dataclass(frozen=True)
class Case:
    """Every step of a case trains on the same rows, on both sides."""

    stage: int = 3  # 0 is DDP
    rows: int = 16
    lora: bool = False
    in_4_bits: bool = False
    system_prompt_tokens: int = 0
    example_tokens: int = 0  # join problems into examples of this length
    layers: int | None = None  # keep only this many
    trl: tuple[str, ...] = (BEST,)
    dstrain: Settings = field(default_factory=lambda: {"defaults": {}})


def _gathering(elements: int) -> dict[str, Any]:
    sizes = {"reduce_bucket_size": elements, "stage3_prefetch_bucket_size": elements}
    zero = {"stage": 3, "stage3_param_persistence_threshold": 10_000, **sizes}
    return {"ds_config": {"zero_optimization": zero}}


CASES = {
    "main": Case(
        trl=(BEST, "packed 512 x 2"),
        dstrain={"defaults": {}, "a memory limit": {"memory_limit": "3.2GiB"}},
    ),
    "prefix": Case(system_prompt_tokens=500, trl=("padded x 1",)),
    "lora": Case(rows=8, lora=True),
    "qlora": Case(
        rows=8, stage=0, lora=True, in_4_bits=True, trl=("packed 512 x 1, large buckets",)
    ),
    "ddp": Case(rows=8, stage=0),
    "zero2": Case(rows=8, stage=2),
    "buckets": Case(  # so few rows that messages take much of a step
        rows=2,
        trl=(),
        dstrain={f"{size:,}": _gathering(size) for size in (330_000, 2_600_000, 21_000_000)}
        | {"defaults": {}},
    ),
    "long": Case(
        rows=2,
        example_tokens=8192,
        layers=4,
        trl=("one long example",),
        dstrain={"checkpointing": {"gradient_checkpointing": True, "max_length": 8192}},
    ),
}


def write_rows(case: Case, count: int, gsm8k: Path, tokenizer: Any, file: Path) -> int:
    """Returns how many tokens they have."""
    problems = list(map(json.loads, gsm8k.read_text().splitlines()))

    def text_of(tokens: int, start: int) -> str:
        solved = (f"{one['question']}\n{one['answer']}" for one in problems[start : start + 200])
        return str(tokenizer.decode(tokenizer.encode("\n\n".join(solved), verbose=False)[:tokens]))

    def conversation(problem: dict[str, str]) -> dict[str, Any]:
        system = [{"role": "system", "content": text_of(case.system_prompt_tokens, start=-201)}]
        question = [{"role": "user", "content": problem["question"]}]
        return {
            "prompt": system * bool(case.system_prompt_tokens) + question,
            "completion": [{"role": "assistant", "content": problem["answer"]}],
        }

    if case.example_tokens:  # both sides add a stop token
        rows = [{"text": text_of(case.example_tokens - 1, 100 * row)} for row in range(count)]
    else:
        rows = list(map(conversation, problems[:count]))
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))
    if case.example_tokens:
        return sum(len(tokenizer.encode(row["text"])) + 1 for row in rows)
    chats = (tokenizer.apply_chat_template(row["prompt"] + row["completion"]) for row in rows)
    return sum(len(chat["input_ids"]) for chat in chats)
