"""Running dstrain and its peers so that they give the same figures."""

import contextlib
import json
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

from benchmarks.harness import RANKS
from benchmarks.pulse import Pulse

# The sizes that the transformers documentation gives, and ones that trade memory for speed.
DOCUMENTED_SIZES = {
    "reduce_bucket_size": "auto",
    "stage3_prefetch_bucket_size": "auto",
    "stage3_param_persistence_threshold": "auto",
}
GENEROUS_SIZES = {
    "reduce_bucket_size": 30_000_000,
    "stage3_prefetch_bucket_size": 30_000_000,
    "stage3_param_persistence_threshold": 1_000_000_000,
}


@dataclass
class Steps:
    """A value for each step. Tokens are the examples' own, over all ranks."""

    losses: list[float] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    flops: list[float] = field(default_factory=list)  # as dstrain counts them
    rates: list[float] = field(default_factory=list)  # of this rank's matrix products, meanwhile

    def add(
        self, loss: float, tokens_so_far: float, seconds: float, pulse: tuple[float, float]
    ) -> None:
        rate, paused = pulse
        self.rates.append(rate)
        self.losses.append(loss)
        self.tokens.append(int(tokens_so_far) - sum(self.tokens))
        self.seconds.append(seconds - paused)


def train_with_dstrain(precision: str, **options: Any) -> Steps:
    import dstrain
    from dstrain.loop.loop import Loop

    steps, tell, pulses = Steps(), Loop._call_hook, []
    pulse, training = Pulse(precision), contextlib.ExitStack()

    def measuring(loop: Loop, hook: str, *arguments: Any) -> None:
        tell(loop, hook, *arguments)
        if hook == "on_start":
            training.enter_context(pulse)
        elif hook == "on_log":  # where the loop's clock stands still
            pulses.append(pulse.take())

    with mock.patch.object(Loop, "_call_hook", measuring), training:
        folder = Path(dstrain.train(precision=precision, **options).output_dir)
    lines = map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
    for line, taken in zip(lines, pulses, strict=True):
        seconds = (line["num_tokens"] - sum(steps.tokens)) / line["tokens_per_second"]
        steps.add(line["loss"], line["num_tokens"], seconds, taken)
        steps.flops.append(line["model_flops_per_second"] * seconds)
    return steps


def trl_settings(stage: int, precision: str, sizes: dict[str, Any] = DOCUMENTED_SIZES) -> Any:
    """What every TRL config is given. Stage 0 is DDP."""
    import torch

    let_accelerate_see_cpu_ranks()
    if stage == 3:  # the model is partitioned as it loads, before the Trainer starts DeepSpeed
        import deepspeed

        deepspeed.init_distributed()
    batch = ("train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps")
    ds_config = dict.fromkeys((*batch, "gradient_clipping"), "auto") | {
        "bf16": {"enabled": "auto"},
        "zero_optimization": {"stage": stage, "overlap_comm": True, **sizes},
    }
    return {
        "deepspeed": ds_config if stage else None,
        "ddp_find_unused_parameters": False,
        "bf16": precision == "bf16",
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
    }


def nf4(precision: str) -> Any:
    """Return the BitsAndBytesConfig that quantises as dstrain's --load_in_4bit does."""
    import transformers

    return transformers.BitsAndBytesConfig(
        load_in_4bit=True,
        bnb_4bit_quant_type="nf4",
        bnb_4bit_use_double_quant=True,
        bnb_4bit_compute_dtype={"fp32": "float32", "bf16": "bfloat16"}[precision],
    )


def train_with_trl(trainer: Any, stage: int) -> Steps:
    import torch
    import transformers

    steps = Steps()

    class Clock(transformers.TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            pulse.take()
            self.last = time.perf_counter()

        def on_log(self, *_: Any, logs: dict[str, float], **__: Any) -> None:
            if "loss" in logs:
                seconds = time.perf_counter() - self.last
                steps.add(float(logs["loss"]), logs.get("num_tokens", 0), seconds, pulse.take())
                self.last = time.perf_counter()

    trainer.add_callback(Clock())
    with Pulse("bf16" if trainer.args.bf16 else "fp32") as pulse:
        trainer.train()
    assert trainer.args.world_size == RANKS
    if stage:
        assert trainer.model_wrapped.zero_optimization_stage() == stage
    else:
        assert isinstance(trainer.model_wrapped, torch.nn.parallel.DistributedDataParallel)
    return steps


def let_accelerate_see_cpu_ranks() -> None:
    """Without a GPU, accelerate takes several DeepSpeed ranks for one process."""
    import accelerate
    import torch

    if not torch.cuda.is_available():
        ranks = ("gloo", accelerate.DistributedType.MULTI_CPU)
        accelerate.PartialState._prepare_backend = lambda *_, **__: ranks
