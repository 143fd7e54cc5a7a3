"""Finds a device's peak FLOP/s, the denominator of MFU."""

import functools
import statistics
import time

import torch

from dstrain.core.distributed import xla
from dstrain.core.gpus import GPUS, recognise
from dstrain.core.tensors import DTYPES

_MIN_MATMUL_SECONDS = 0.01  # A shorter matmul would not reach the peak rate.
_WINDOW_SECONDS = 0.4


@functools.cache
def peak_flops(device: torch.device, precision: str, tf32: bool) -> float:
    """Return a known GPU's FLOP/s, or else measure it. Ranks that share cores call it together."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return listed_flops(name, precision, tf32) or _measured_flops(device, precision)


def listed_flops(name: str, precision: str, tf32: bool) -> float | None:
    """Return the data sheet's FLOP/s for a GPU of this name, or None if it is not listed."""
    gpu = GPUS.get(recognise(name))
    return gpu.flops(precision, tf32) if gpu else None


def _measured_flops(device: torch.device, precision: str) -> float:
    """Return the median rate of a run of matmuls. The best rate varies far more between starts."""
    size = 96
    while min(_timings(size, device, precision, window=0)) < _MIN_MATMUL_SECONDS:
        size = size * 3 // 2 // 48 * 48
    return 2 * size**3 / statistics.median(_timings(size, device, precision, _WINDOW_SECONDS))


def _timings(size: int, device: torch.device, precision: str, window: float) -> list[float]:
    """Return the seconds of each matmul that fits in the window, and of two at least."""
    left, right, product = torch.full((3, size, size), 0.3, dtype=DTYPES[precision], device=device)
    seconds: list[float] = []
    while len(seconds) < 2 or sum(seconds) < window:
        began = time.perf_counter()
        torch.mm(left, right.T, out=product)
        if device.type == "xla":  # It would otherwise compute only the element that is read.
            xla.run_graph(wait=True)
        product[0, 0].item()  # It waits for the GPU.
        seconds.append(time.perf_counter() - began)
    return seconds
