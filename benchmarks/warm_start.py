"""Imported by a fork server, so that each rank is spared the seconds that a start repeats."""

import functools
import gc
import importlib

import cpuinfo

for _name in (
    *("dstrain.workflows.finetune.run", "datasets", "deepspeed", "deepspeed.ops.adam"),
    *("torch._inductor.compile_fx", "torch.utils.cpp_extension", "transformers.optimization"),
    "transformers.models.llama.modeling_llama",
):
    importlib.import_module(_name)

cpuinfo.get_cpu_info = functools.cache(cpuinfo.get_cpu_info)  # DeepSpeed asks for every kernel.
cpuinfo.get_cpu_info()
gc.freeze()  # DeepSpeed collects garbage many times as it starts.
