"""Real architectures with random weights on one GPU: dstrain, and the Hugging Face Trainer."""

import contextlib
import json
import random
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import dstrain
from benchmarks import architectures
from dstrain.core.distributed import hardware
from tests.rig import oracle, tiny

_WARMUP_STEPS = 2
_TRAINER_MICRO_BATCH = 4
_NO_HUB = {"use_kernels": False}  # transformers would download kernels for a GPU.


@dataclass(frozen=True)
class _Case:
    config: Any
    lora: bool
    batch_size: int
    longest: int  # Examples have from a quarter of this many tokens up to all of them.
    steps: int
    folder: Path

    @property
    def precision(self) -> str:
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"

    def files(self) -> tuple[str, str]:
        """Return the model's folder and the rows' file, which the first call makes."""
        model, rows = self.folder / "model", self.folder / "rows.jsonl"
        if not rows.exists():
            with torch.device("cuda"):  # A CPU would take minutes to draw 8B weights.
                made = transformers.AutoModelForCausalLM.from_config(
                    self.config, dtype=torch.bfloat16
                )
            made.save_pretrained(model)
            tiny.word_tokenizer().save_pretrained(model)
            del made
            torch.cuda.empty_cache()
            draw = random.Random(0)
            tiny.write_rows(rows, [self._row(draw) for _ in range(self.batch_size * self.steps)])
        return str(model), str(rows)

    def _row(self, draw: random.Random) -> dict[str, str]:
        words = draw.choices(tiny.WORDS, k=draw.randrange(self.longest // 4, self.longest))
        cut = len(words) // 3
        return {"prompt": " ".join(words[:cut]), "completion": " " + " ".join(words[cut:])}


def checks(folder: Path, small: bool) -> dict[str, Callable[[], dict[str, Any]]]:
    full = _Case(architectures.llama_1b(), False, 64, 1024, 8, folder / "full")
    lora = _Case(architectures.llama_8b(), True, 32, 1024, 6, folder / "lora")
    if small:
        full, lora = (
            _Case(tiny.llama_config(), one.lora, 8, 32, 3, one.folder) for one in (full, lora)
        )
    return {
        f"{name}, {trainer}": partial(measure, case)
        for name, case in (("full fine-tune", full), ("LoRA", lora))
        for trainer, measure in (("dstrain", _with_dstrain), ("Trainer", _with_trainer))
    }


class _Measured(Exception):
    """This ends a run before its checkpoint, which would take longer than its steps."""


class _Lines(dstrain.Callback):
    def __init__(self) -> None:
        self.lines: list[dict[str, float]] = []

    def on_log(self, progress: dstrain.Progress, metrics: dict[str, float]) -> None:
        self.lines.append(metrics)
        if progress.step == progress.total_steps:
            raise _Measured


def _with_dstrain(case: _Case) -> dict[str, Any]:
    (model, rows), log, output = case.files(), _Lines(), case.folder / "dstrain"
    with contextlib.suppress(_Measured):
        dstrain.train(
            model_name_or_path=model,
            dataset=rows,
            output_dir=output,
            global_batch_size=case.batch_size,
            shuffle=False,
            use_peft=case.lora,
            precision=case.precision,
            gradient_checkpointing="auto",
            callbacks=[log],
        )
    timed = log.lines[_WARMUP_STEPS:]
    return {
        "first_loss": log.lines[0]["loss"],
        "tokens_per_second": statistics.median(line["tokens_per_second"] for line in timed),
        "mfu": statistics.median(line["utilisation"] for line in timed),
        "peak_bytes": hardware.peak_memory()[0],
        "estimate_bytes": json.loads((output / "run.json").read_text())["memory"]["peak_bytes"],
    }


class _Clock(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        torch.cuda.synchronize()
        self.ends.append(time.perf_counter())


def _with_trainer(case: _Case) -> dict[str, Any]:
    """Train on the same steps with padded batches, and fp32 master weights as dstrain has."""
    folder, rows = case.files()
    examples = oracle.read_examples(folder, rows)
    data = [
        {"input_ids": tokens.tolist(), "labels": [-100] * start + tokens[start:].tolist()}
        for tokens, start in examples
    ]
    hardware.reset_peak_memory()
    dtype = torch.bfloat16 if case.lora and case.precision == "bf16" else torch.float32
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, **_NO_HUB)
    if case.lora:
        lora = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear")
        model = peft.get_peft_model(model, lora)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder, pad_token="<unk>")
    arguments = transformers.TrainingArguments(
        str(case.folder / "trainer"),
        max_steps=case.steps,
        per_device_train_batch_size=_TRAINER_MICRO_BATCH,
        gradient_accumulation_steps=case.batch_size // _TRAINER_MICRO_BATCH,
        train_sampling_strategy="sequential",
        logging_steps=1,
        save_strategy="no",
        **{case.precision: True},
    )
    arguments._n_gpu = 1  # With several GPUs in sight, it would use DataParallel.
    collator, clock = transformers.DataCollatorForSeq2Seq(tokenizer), _Clock()
    trainer = transformers.Trainer(model, arguments, collator, data, callbacks=[clock])
    try:
        trainer.train()
    except torch.OutOfMemoryError:
        return {"skipped": "the Trainer runs out of memory on this GPU"}
    tokens = sum(len(tokens) for tokens, _ in examples[_WARMUP_STEPS * case.batch_size :])
    return {
        "first_loss": trainer.state.log_history[0]["loss"],
        "tokens_per_second": tokens / (clock.ends[-1] - clock.ends[_WARMUP_STEPS - 1]),
        "peak_bytes": hardware.peak_memory()[0],
    }
