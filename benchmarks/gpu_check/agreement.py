"""A tiny Llama on each layout, beside the tests' oracle: one CPU process in plain PyTorch."""

import json
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import peft
import torch
import transformers

import dstrain
from dstrain.workflows.preflight import is_installed
from tests.rig import oracle, quantised, tiny

# A loss and a gradient norm may be off by these shares. docs/architecture.md explains bf16's.
_TOLERANCES = {"fp32": (1e-5, 1e-5), "bf16": (2**-8, 5 * 2**-8), "fp16": (2**-8, 5 * 2**-8)}
_LORA = {"use_peft": True, "lora_r": 8}
_IN_8_BITS = {"optim": "adamw_8bit", "learning_rate": 1e-3, "adam_epsilon": 1e-4}


def checks(folder: Path, small: bool) -> dict[str, Callable[[], dict[str, Any]]]:
    half = "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    cases: dict[str, dict[str, Any]] = {
        "DDP, fp32": {"precision": "fp32"},
        f"DDP, LoRA, {half}": {"precision": half, **_LORA},
        f"ZeRO-3, {half}": {"precision": half, "ds_config": "zero3"},
    }
    if not small:
        cases |= {
            f"DDP, {half}": {"precision": half},
            "DDP, fp16": {"precision": "fp16"},
            f"ZeRO-1, {half}": {"precision": half, "ds_config": "zero1"},
            "ZeRO-2, fp32": {"precision": "fp32", "ds_config": "zero2"},
            "ZeRO-3, offload, fp32": {"precision": "fp32", "ds_config": "zero3_offload"},
            "DDP, activations offloaded, fp32": {
                "precision": "fp32",
                "activation_offloading": True,
            },
            "DDP, QLoRA, fp32": {"precision": "fp32", **_LORA, **quantised.NF4},
            "DDP, LoRA on int8, fp32": {"precision": "fp32", **_LORA, **quantised.INT8},
            f"ZeRO-3, QLoRA, {half}": {
                "precision": half,
                "ds_config": "zero3",
                **_LORA,
                **quantised.NF4,
            },
            f"ZeRO-2, 8-bit AdamW, {half}": {"precision": half, "ds_config": "zero2", **_IN_8_BITS},
        }
    job = _job(folder)
    found = {name: partial(_agrees, job | options, folder, 1) for name, options in cases.items()}
    if (count := torch.cuda.device_count()) > 1:
        for name in (f"DDP, LoRA, {half}", f"ZeRO-3, {half}"):
            found[f"{name}, {count} GPUs"] = partial(_agrees, job | cases[name], folder, count)
        for axis in ("sequence", "tensor"):
            split = job | {"precision": half, "ds_config": "zero2", f"{axis}_parallel_size": 2}
            found[f"ZeRO-2, {axis} parallel, {half}"] = partial(_agrees, split, folder, 2)
    return dict(found)


def _job(folder: Path) -> dict[str, Any]:
    """SGD shows each gradient as it is. The rows share a prefix, which is computed once."""
    rows = [row | {"prompt": f"w1 w2 w3 w4 w5 {row['prompt']}"} for row in tiny.pairs(23)]
    config = tiny.llama_config(
        hidden_size=64, intermediate_size=96, num_attention_heads=4, num_key_value_heads=2
    )
    return {
        "model_name_or_path": tiny.save_model(folder / "tiny", config),
        "dataset": tiny.write_rows(folder / "tiny.jsonl", rows),
        "shuffle": False,
        "global_batch_size": 10,
        "per_device_train_batch_size": 2,
        "max_steps": 4,
        "optim": "sgd",
        "learning_rate": 0.1,
    }


def _agrees(options: dict[str, Any], folder: Path, ranks: int) -> dict[str, Any]:
    if options.get("ds_config") and not is_installed("deepspeed"):
        return {"skipped": "DeepSpeed is not installed"}
    is_quantised = options.get("load_in_4bit") or options.get("load_in_8bit")
    if (is_quantised or options["optim"] != "sgd") and not is_installed("bitsandbytes"):
        return {"skipped": "bitsandbytes is not installed"}
    run = _train(options, folder, ranks)
    lines = list(map(json.loads, (run / "metrics.jsonl").read_text().splitlines()))
    network = transformers.AutoModelForCausalLM.from_pretrained(options["model_name_or_path"])
    if is_quantised:
        for module in network.model.layers.modules():
            if isinstance(module, torch.nn.Linear):
                module.weight.data = quantised.round_trip(module.weight.data, options)
    if options.get("use_peft"):  # The oracle starts from the adapter that dstrain draws.
        start = _train(options | {"learning_rate": 0, "max_steps": 1}, folder, 1)
        network = peft.PeftModel.from_pretrained(network, start, is_trainable=True)
    plain = torch.optim.SGD if options["optim"] == "sgd" else None  # The default is AdamW.
    expected = oracle.train(**options, network=network, make_optimizer=plain)
    wanted, errors = {"loss": expected.losses, "grad_norm": expected.grad_norms}, {}
    for (key, values), tolerance in zip(
        wanted.items(), _TOLERANCES[options["precision"]], strict=True
    ):
        error = max(abs(line[key] / value - 1) for line, value in zip(lines, values, strict=True))
        if not error <= tolerance:
            raise AssertionError(
                f"{key} is off by {error:.1e} of itself; {tolerance:.1e} is allowed"
            )
        errors[f"{key}_error"] = error
    return errors


def _train(options: dict[str, Any], folder: Path, ranks: int) -> Path:
    output = Path(tempfile.mkdtemp(dir=folder))
    train = partial(dstrain.train, **options, output_dir=output)
    dstrain.spawn(train, ranks) if ranks > 1 else train()
    return output
