"""The matrix-multiply rate that a rank's cores give while it trains.

A shared machine's rate can halve from one second to the next, so it is taken all through a step.
"""

import signal
import statistics
import time
from typing import Any, Self

import torch
from torch.utils._python_dispatch import is_in_torch_dispatch_mode

from dstrain.core.distributed.peak_flops import peak_flops

_SECONDS_BETWEEN = 1.0
_SIDE = 768


class Pulse:
    """Once a second it stops the rank for two products, and times the second: its data is warm."""

    def __init__(self, precision: str) -> None:
        self._precision = precision
        dtype = torch.float32 if precision == "fp32" else torch.bfloat16
        self._matrices = torch.full((3, _SIDE, _SIDE), 0.3, dtype=dtype).unbind()
        self._products: list[float] = []
        self._paused = 0.0

    def __enter__(self) -> Self:
        if not torch.cuda.is_available():
            signal.signal(signal.SIGALRM, self._beat)
            signal.siginterrupt(signal.SIGALRM, False)
            # On the clock's second, so that the ranks stop together.
            signal.setitimer(signal.ITIMER_REAL, -time.time() % _SECONDS_BETWEEN, _SECONDS_BETWEEN)
        return self

    def __exit__(self, *_: Any) -> None:
        signal.setitimer(signal.ITIMER_REAL, 0)

    def take(self) -> tuple[float, float]:
        """Since the last call: the rate, and the seconds that measuring it took from training."""
        if torch.cuda.is_available():
            return peak_flops(torch.device("cuda"), self._precision, tf32=False), 0.0
        paused = self._paused
        if not self._products:
            self._beat()
        products, self._products, self._paused = self._products, [], 0.0
        return 2 * _SIDE**3 / statistics.mean(products), paused

    def _beat(self, *_: Any) -> None:
        if is_in_torch_dispatch_mode():  # torch.compile is tracing, on fake tensors.
            return
        left, right, product = self._matrices
        began = time.perf_counter()
        torch.mm(left, right.T, out=product)
        warm = time.perf_counter()
        torch.mm(left, right.T, out=product)
        ended = time.perf_counter()
        self._products.append(ended - warm)
        self._paused += ended - began
