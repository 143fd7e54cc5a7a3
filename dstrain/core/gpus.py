"""The GPUs that dstrain knows by name, with the figures of their makers' data sheets."""

import re
from typing import NamedTuple


class GPU(NamedTuple):
    pattern: str  # It matches the name that the driver gives.
    gib: float  # what CUDA can use, rounded down from the nominal size
    teraflops: tuple[float, float, float]  # dense: in bf16 or fp16, in TF32, and in fp32
    link: float  # GB/s that it can send to the other GPUs of its machine
    has_bf16: bool = True

    def flops(self, precision: str, tf32: bool) -> float:
        return 1e12 * self.teraflops[0 if precision != "fp32" else 1 if tf32 else 2]


# A driver's name takes the first pattern that it matches.
GPUS = {
    "T4": GPU(r"\bT4\b", 14.5, (65, 8.1, 8.1), 16, has_bf16=False),
    "V100-16GB": GPU("V100-SXM.*16GB", 15.5, (125, 15.7, 15.7), 150, has_bf16=False),
    "V100-32GB": GPU("V100-SXM", 31.5, (125, 15.7, 15.7), 150, has_bf16=False),
    "A10": GPU(r"\bA10$", 22, (125, 62.5, 31.2), 32),
    "A10G": GPU(r"\bA10G\b", 22, (70, 35, 31.5), 32),
    "L4": GPU(r"\bL4\b", 22, (121, 60, 30.3), 32),
    "RTX3060": GPU("RTX 3060$", 11.5, (25.5, 12.7, 12.7), 32),
    "RTX4070": GPU("RTX 4070$", 11.5, (58.3, 29.1, 29.1), 32),
    "RTX3090": GPU("RTX 3090$", 23.5, (71, 35.6, 35.6), 32),
    "RTX4090": GPU("RTX 4090", 23.5, (165, 82.6, 82.6), 32),
    "RTX5090": GPU("RTX 5090", 31, (209, 104.8, 104.8), 64),
    "A40": GPU(r"\bA40\b", 44, (150, 74.8, 37.4), 32),
    "L40S": GPU("L40S", 44, (362, 183, 91.6), 32),
    "A6000": GPU("RTX A6000", 47, (155, 77.4, 38.7), 32),
    "A100-40GB": GPU(r"\bA100\b.*40GB", 39, (312, 156, 19.5), 300),
    "A100-80GB": GPU(r"\bA100\b", 79, (312, 156, 19.5), 300),
    "H100-PCIe": GPU("H100 PCIe", 79, (756, 378, 51), 64),
    "H100-NVL": GPU("H100 NVL", 93, (835, 417, 60), 64),
    "H100": GPU("H100", 79, (989, 494, 67), 450),
    "H200-NVL": GPU("H200 NVL", 139, (835, 417, 60), 64),
    "H200": GPU("H200", 139, (989, 494, 67), 450),
    "B200": GPU("B200", 178, (2250, 1100, 75), 900),
    "MI300X": GPU("MI300X", 191, (1307, 653, 163), 448),
}


def recognise(driver_name: str) -> str:
    """Return the key in GPUS of the card that the driver names, or "" for any other."""
    if "MIG" in driver_name or "Laptop" in driver_name:  # These have a part of the listed rates.
        return ""
    return next((name for name, gpu in GPUS.items() if re.search(gpu.pattern, driver_name)), "")
