"""How fast a device can multiply matrices: what utilisation is a share of."""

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
_SECONDS_A_PRODUCT = 0.01  # a shorter one would not show the full rate
_PRODUCTS = 9


@functools.cache
def peak_flops(device: torch.device, precision: str, tf32: bool) -> float:
    """From the table for a known GPU, else measured. Ranks that share cores measure at once."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return listed_flops(name, precision, tf32) or max(measured_flops(device, precision))


def listed_flops(name: str, precision: str, tf32: bool) -> float | None:
    rates = next((rates for part, rates in _GPUS.items() if re.search(rf"{part}(?!0)", name)), None)
    if rates is None or "MIG" in name or "Laptop" in name:
        return None
    return 1e12 * rates[0 if precision != "fp32" else 1 if tf32 else 2]


def measured_flops(device: torch.device, precision: str, products: int = _PRODUCTS) -> list[float]:
    """The rate of each of some products. On a busy machine only the best is the device's own."""
    size = 96
    while min(_time_products(size, device, precision, count=2)) < _SECONDS_A_PRODUCT:
        size = size * 3 // 2 // 48 * 48
    return [2 * size**3 / seconds for seconds in _time_products(size, device, precision, products)]


def _time_products(size: int, device: torch.device, precision: str, count: int) -> list[float]:
    left, right, product = torch.full((3, size, size), 0.3, dtype=DTYPES[precision], device=device)
    seconds = []
    for _ in range(count):
        began = time.perf_counter()
        torch.mm(left, right.T, out=product)[0, 0].item()  # which waits for a GPU
        seconds.append(time.perf_counter() - began)
    return seconds
