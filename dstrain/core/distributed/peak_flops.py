"""Finds a device's peak FLOP/s, the denominator of MFU."""

import functools
import re
import time

import torch

from dstrain.core.tensors import DTYPES

# Dense TFLOP/s from the makers' data sheets: in bf16 or fp16, in TF32, and in fp32.
# A card takes the first name that is part of its own.
_GPUS = {
    "B200": (2250, 1100, 75),
    "H200 NVL": (835, 417, 60),
    "H200": (989, 494, 67),
    "H100 NVL": (835, 417, 60),
    "H100 PCIe": (756, 378, 51),
    "H100": (989, 494, 67),
    "A100": (312, 156, 19.5),
    "L40S": (362, 183, 91.6),
    "V100-SXM": (125, 15.7, 15.7),
    "Tesla T4": (65, 8.1, 8.1),
    "RTX 4090": (165, 82.6, 82.6),
    "MI300X": (1307, 653, 163),
}
_MIN_MATMUL_SECONDS = 0.01  # A shorter matmul would not reach the peak rate.


@functools.cache
def peak_flops(device: torch.device, precision: str, tf32: bool) -> float:
    """Return a known GPU's FLOP/s, or else measure it. Ranks that share cores call it together."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return listed_flops(name, precision, tf32) or _measured_flops(device, precision)


def listed_flops(name: str, precision: str, tf32: bool) -> float | None:
    """Return the data sheet's FLOP/s for a GPU of this name, or None if it is not listed."""
    rates = next((rates for part, rates in _GPUS.items() if re.search(rf"{part}(?!0)", name)), None)
    if rates is None or "MIG" in name or "Laptop" in name:
        return None
    return 1e12 * rates[0 if precision != "fp32" else 1 if tf32 else 2]


def _measured_flops(device: torch.device, precision: str) -> float:
    """Return the best rate of several matmuls, since a busy machine slows the others."""
    size = 96
    while _best_seconds(size, device, precision, count=2) < _MIN_MATMUL_SECONDS:
        size = size * 3 // 2 // 48 * 48
    return 2 * size**3 / _best_seconds(size, device, precision, count=9)


def _best_seconds(size: int, device: torch.device, precision: str, count: int) -> float:
    left, right, product = torch.full((3, size, size), 0.3, dtype=DTYPES[precision], device=device)
    seconds = []
    for _ in range(count):
        began = time.perf_counter()
        torch.mm(left, right.T, out=product)[0, 0].item()  # `item` waits for the GPU.
        seconds.append(time.perf_counter() - began)
    return min(seconds)
