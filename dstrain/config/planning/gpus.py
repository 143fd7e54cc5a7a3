"""GPUs that a plan can be made for by name."""

import re
from dataclasses import replace

from dstrain.config.planning.facts import Machine
from dstrain.core.errors import UserError, suggest

# GiB that CUDA can use, rounded down from the nominal size.
GPUS = {
    **{"T4": 14.5, "V100-16GB": 15.5, "V100-32GB": 31.5},
    **{"A10": 22, "A10G": 22, "L4": 22, "RTX3090": 23.5, "RTX4090": 23.5, "RTX5090": 31},
    **{"A40": 44, "L40S": 44, "A6000": 47, "A100-40GB": 39, "A100-80GB": 79},
    **{"H100": 79, "H200": 139, "B200": 178},
}
_WITHOUT_BF16 = ("T4", "V100")


def with_gpu(machine: Machine, spelling: str) -> Machine:
    def squashed(name: str) -> str:
        return re.sub(r"^nvidia|gb$", "", re.sub(r"[\s_-]", "", name.lower()))

    names = {squashed(name): name for name in GPUS} | {"h10080": "H100"}
    if (name := names.get(squashed(spelling))) is None:
        sizes = [name for name in GPUS if name.lower().startswith(f"{spelling.lower()}-")]
        advice = f"choose from {', '.join(sizes)}" if sizes else suggest(spelling, GPUS)
        raise UserError(
            f"--gpu {spelling} is not known; {advice}\n"
            "For any other, name a similar one and give its memory as --memory_limit."
        )
    return replace(
        machine,
        device="cuda",
        native_bf16=not name.startswith(_WITHOUT_BF16),
        memory_per_rank=int(GPUS[name] * 2**30),
        host_memory_per_rank=None,
    )
