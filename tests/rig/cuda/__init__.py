"""A simulated CUDA device for a CPU build of torch. docs/gpus.md says what it can show.

The library has to be loaded before torch is, so this module imports neither torch nor the rest of
the rig at its top.
"""

import ctypes
import importlib.metadata
import importlib.util
import os
import subprocess
import zlib
from pathlib import Path

from filelock import FileLock

_SOURCE = Path(__file__).with_name("device.cpp")
_TORCH = Path(importlib.util.find_spec("torch").origin).parent


def can_simulate():
    return (_TORCH / "lib/libtorch_cpu.so").exists() and not any(_TORCH.glob("lib/libtorch_cuda*"))


def build():
    """Compile the device, once for each version of it and of torch, and return the library."""
    from dstrain.core.files import cache_folder

    version = f"{importlib.metadata.version('torch')}-{zlib.crc32(_SOURCE.read_bytes()):x}"
    library = cache_folder() / "kernels" / f"simulated-cuda-{version}.so"
    with FileLock(f"{library}.lock"):
        if not library.exists():
            paths = [f"-I{_TORCH}/include", f"-L{_TORCH}/lib", "-lc10", "-ltorch_cpu"]
            command = ["c++", "-std=c++20", "-shared", "-fPIC", _SOURCE, *paths]
            subprocess.run([*command, "-o", draft := library.with_suffix(".draft")], check=True)
            draft.rename(library)
    return library


def start(index=0, count=1):
    """Give this process GPU `index` of `count`. Call it before anything imports torch."""
    for name in ("libc10.so", "libtorch_cpu.so"):
        ctypes.CDLL(str(_TORCH / "lib" / name))
    library = ctypes.CDLL(str(build()))
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)

    from tests.rig.cuda import kernels, nccl, quantisation, runtime

    quantisation.install()
    runtime.install(library, index, count)
    kernels.install()
    nccl.install()


def serve(rank, size, port, pipe):
    """The main function of a pool's rank that has a GPU of its own."""
    start(rank, size)

    from tests.rig import pool

    pool.serve(rank, size, port, pipe)
