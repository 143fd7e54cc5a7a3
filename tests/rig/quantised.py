"""Quantised models as transformers and bitsandbytes make them, with no code of dstrain's."""

import json
import warnings
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.pytorch_utils import Conv1D

CAUSAL = transformers.AutoModelForCausalLM
NF4 = {"load_in_4bit": True}
FP4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "fp4", "use_bnb_nested_quant": False}
INT8 = {"load_in_8bit": True}


def bnb_config(options, **more):
    return transformers.BitsAndBytesConfig(
        load_in_4bit=options.get("load_in_4bit", False),
        load_in_8bit=options.get("load_in_8bit", False),
        bnb_4bit_quant_type=options.get("bnb_4bit_quant_type", "nf4"),
        bnb_4bit_use_double_quant=options.get("use_bnb_nested_quant", True),
        **more,
    )


def in_training_precision(model):
    """On a CPU with AVX512-BF16, bitsandbytes would repack its weights and multiply in bf16."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False
    return model


def load_quantised(base, options, auto=CAUSAL, **more):
    settings = {"quantization_config": bnb_config(options, **more), "dtype": torch.float32}
    return in_training_precision(auto.from_pretrained(base, **settings))


def save_with_tokenizer(model, base, folder):
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return str(folder)


def decoded(codes, state):
    """Look each half byte up in its codebook, where bitsandbytes' kernels would compile code."""
    absmax = state.absmax
    if state.nested:
        each = state.state2.absmax.repeat_interleave(256)[: len(absmax)]
        absmax = state.state2.code[absmax.long()] * each + state.offset
    count, codes = state.shape.numel(), codes.data.view(torch.uint8).flatten().long()
    values = state.code[torch.stack([codes >> 4, codes & 15], dim=1).flatten()[:count]]
    return (values * absmax.repeat_interleave(state.blocksize)[:count]).view(state.shape)


def round_trip(weight, options):
    import bitsandbytes.functional as bnb

    if options.get("load_in_8bit"):
        codes, scales, _ = bnb.int8_vectorwise_quant(weight.flatten(0, -2).half())
        return bnb.int8_vectorwise_dequant(codes, scales).view(weight.shape)
    config = bnb_config(options)
    settings = {"compress_statistics": config.bnb_4bit_use_double_quant}
    return decoded(*bnb.quantize_4bit(weight, quant_type=config.bnb_4bit_quant_type, **settings))


@torch.no_grad()
def save_dequantised(base, folder, options, auto=CAUSAL, skipped=(), **more):
    """Save a plain model that has the values which transformers gives the quantised one."""
    plain = auto.from_pretrained(base, dtype=torch.float32)
    for name, module in load_quantised(base, options, auto, **more).named_modules():
        weight = getattr(module, "weight", None)
        if getattr(weight, "quant_state", None) is not None:
            values = decoded(weight, weight.quant_state)
        elif getattr(weight, "SCB", None) is not None:
            values = weight.data * weight.SCB[:, None] / 127
        else:
            continue
        if not name.endswith(tuple(skipped)):
            own = plain.get_submodule(name)
            own.weight.copy_(values.T if isinstance(own, Conv1D) else values)
    for name, weight in plain.named_parameters():
        if "expert" in name and weight.ndim == 3:  # transformers leaves these.
            weight.copy_(round_trip(weight, options))
    return save_with_tokenizer(plain, base, folder)


def rewrite(base, folder, change, quantization_config):
    """Copy a model, with `change(key, tensor)` giving the tensors that stand for each."""
    with warnings.catch_warnings(action="ignore"):
        transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    config = json.loads(Path(base, "config.json").read_text())
    config |= {"quantization_config": quantization_config} if quantization_config else {}
    Path(folder, "config.json").write_text(json.dumps(config))
    tensors = {}
    for key, tensor in load_file(Path(base, "model.safetensors")).items():
        tensors |= change(key, tensor) or {key: tensor}
    contiguous = {key: tensor.contiguous() for key, tensor in tensors.items()}
    save_file(contiguous, Path(folder, "model.safetensors"), {"format": "pt"})
    return str(folder)
