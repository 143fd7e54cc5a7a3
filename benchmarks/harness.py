"""What the benchmarks share: launching ranks, collecting their figures, naming the machine."""

import argparse
import importlib.metadata
import json
import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RANKS = int(os.environ.get("BENCHMARK_RANKS", 2))
_FIGURES = "BENCHMARK_FIGURES"


def launch(module: str, *arguments: str) -> list[dict[str, Any]]:
    """Run `module` on every rank and return what each one passed to `report`."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        command += [f"--nproc-per-node={RANKS}", "-m", module, *arguments]
        environment = os.environ | {
            _FIGURES: folder,
            "PYTHONWARNINGS": "ignore::FutureWarning",  # the peers print one a collective
            "OMP_NUM_THREADS": str(max(1, len(os.sched_getaffinity(0)) // RANKS)),
            # The peers find ninja only on PATH.
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
        }
        ranks = subprocess.run(command, env=environment, capture_output=True, text=True)
        if "exitcode: -9" in ranks.stderr:
            raise MemoryError(f"the system killed a rank of {module}")
        if ranks.returncode:
            sys.exit(f"{module} failed:\n{ranks.stdout[-2000:]}{ranks.stderr[-6000:]}")
        return [json.loads(file.read_text()) for file in sorted(Path(folder).iterdir())]


def report(**figures: Any) -> None:
    """Hand this rank's figures, and its peak memory, back to `launch`."""
    import torch

    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    peak = torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident
    file = Path(os.environ[_FIGURES]) / f"{os.environ['RANK']}.json"
    file.write_text(json.dumps({**figures, "peak_bytes": peak}))


def add_precision(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    from dstrain.core.distributed.hardware import has_native_bf16

    default = "bf16" if has_native_bf16() else "fp32"
    parser.add_argument("--precision", choices=["fp32", "bf16"], default=default)
    return parser


def cut_model(name: str, layers: int, folder: Path) -> None:
    """Save the model with only its first layers, for a job that would take too long whole."""
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model = transformers.AutoModelForCausalLM.from_pretrained(name, num_hidden_layers=layers)
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def describe_machine(*packages: str) -> str:
    import cpuinfo
    import torch

    if torch.cuda.is_available():
        device = torch.cuda.get_device_name()
    else:
        device = f"{cpuinfo.get_cpu_info()['brand_raw']}, {len(os.sched_getaffinity(0))} cores"
    versions = (f"{name} {importlib.metadata.version(name)}" for name in packages)
    return f"{device}; {', '.join(versions)}"
