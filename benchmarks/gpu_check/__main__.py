"""Check dstrain on this machine's GPUs: agreement with plain PyTorch, then speed and memory.

python -m benchmarks.gpu_check [--small] [--output gpu-check.jsonl]
"""

import argparse
import gc
import json
import sys
import tempfile
import time
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu_check import agreement, speed


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--small", action="store_true", help="use tiny models, and fewer layouts")
    parser.add_argument("--output", type=Path, default=Path("gpu-check.jsonl"))
    args = parser.parse_args(arguments)
    if not torch.cuda.is_available():
        parser.error("torch finds no GPU; check the driver, and that torch is a CUDA build")
    results = []
    with tempfile.TemporaryDirectory() as scratch, args.output.open("w", buffering=1) as output:
        folder = Path(scratch)
        checks = agreement.checks(folder, args.small) | speed.checks(folder, args.small)
        for name, check in checks.items():
            results.append(_attempt(name, check))
            print(json.dumps(results[-1]), file=output)
    print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}; see {args.output}\n")
    print("\n".join(map(_describe, results)))
    return int(any(one["error"] for one in results))


def _attempt(name: str, check: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    print(f"\n== {name}", flush=True)
    began, result = time.monotonic(), {"name": name, "gpu": torch.cuda.get_device_name()}
    try:
        result |= check() | {"error": None}
    except Exception as error:  # The other checks may still say something.
        traceback.print_exc()
        result |= {"error": f"{type(error).__name__}: {error}"}
    gc.collect()
    torch.cuda.empty_cache()
    return result | {"seconds": round(time.monotonic() - began, 1)}


def _describe(result: dict[str, Any]) -> str:
    parts = ["FAILED: " + result["error"].splitlines()[0] if result["error"] else "ok"]
    if "skipped" in result:
        parts = [f"skipped: {result['skipped']}"]
    if "tokens_per_second" in result:
        parts.append(f"{result['tokens_per_second']:,.0f} tokens/s")
        parts.append(f"peak {result['peak_bytes'] / 2**30:.1f} GiB")
    if "mfu" in result:
        parts.append(f"estimate {result['estimate_bytes'] / 2**30:.1f} GiB")
        parts.append(f"MFU {result['mfu']:.0%}")
    return f"{result['name']:36}{', '.join(parts)}"


if __name__ == "__main__":
    sys.exit(main())
