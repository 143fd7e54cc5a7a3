"""DeepSpeed's kernels are JIT-compiled on first use, with stale locks and damage handled."""

import ctypes.util
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from pathlib import Path
from typing import Any

import deepspeed
import torch
from deepspeed.accelerator import get_accelerator
from filelock import FileLock
from torch.utils import cpp_extension

from dstrain.core.distributed.hardware import cpu_features
from dstrain.core.distributed.ranks import Ranks
from dstrain.core.errors import first_line
from dstrain.core.files import cache_folder, checksum, fingerprint, write_atomically
from dstrain.core.logs.messages import notice, say
from dstrain.core.process import override

LOCK_TIMEOUT_SECONDS = 30
_FOLDER_VARIABLE = "TORCH_EXTENSIONS_DIR"


def compile_op(op: str, ranks: Ranks) -> str | None:
    """Build and load the op on every rank. Return why that failed on any rank, or None."""
    return next(filter(None, ranks.gather(ranks.one_first(lambda: _load(op)))), None)


def _load(op: str) -> str | None:
    builder = get_accelerator().create_op_builder(f"{op}Builder")
    try:
        if deepspeed.git_version_info.installed_ops.get(builder.name):
            builder.load(verbose=False)
            return None
        with _build_environment() as root:
            return _missing_tool(op) or _build(builder, op, root / builder.name)
    except Exception as error:  # DeepSpeed's builders raise bare Exceptions among others
        errors = re.findall(r"error: .*", str(error))
        return f"its build failed ({errors[0] if errors else first_line(error)})"


def _build(builder: Any, op: str, folder: Path) -> str | None:
    folder.mkdir(parents=True, exist_ok=True)
    marker = folder / "dstrain-is-building"
    built = [folder, folder.with_name("pin_memory")] if op == "AsyncIO" else [folder]
    # The system releases this lock when its holder dies. torch's is a plain file that stays behind.
    with FileLock(folder / "dstrain.lock"):
        for torch_lock in (one / "lock" for one in built):
            if marker.exists():  # left by a build of ours that was killed
                torch_lock.unlink(missing_ok=True)
            if not _is_released(torch_lock):
                return f"{torch_lock} is held; delete it unless another program is building"
        checksums = folder / "dstrain.checksums"
        if checksums.exists() and checksums.read_bytes() != _checksums(folder).encode():
            notice(f"the kernel in {folder} is damaged, and is built again")
            for file in (*folder.glob("*.so"), *folder.glob("*.o")):
                file.unlink()
        if not any(folder.glob("*.so")):
            say(f"Building DeepSpeed's {op} kernel. This happens once and can take minutes.")
        marker.touch()
        log_path = folder / "build.log"  # The builder needs a real descriptor for stderr.
        try:
            with log_path.open("w") as log, redirect_stdout(log), redirect_stderr(log):
                builder.load(verbose=False)
        finally:
            marker.unlink()
        write_atomically(checksums, _checksums(folder))
    return None


def _checksums(folder: Path) -> str:
    return " ".join(map(checksum, sorted(folder.glob("*.so"))))


def _is_released(lock: Path) -> bool:
    deadline = time.monotonic() + LOCK_TIMEOUT_SECONDS
    while lock.exists() and time.monotonic() < deadline:
        time.sleep(0.2)
    return not lock.exists()


@contextmanager
def _build_environment() -> Iterator[Path]:
    # Kernels are built for the exact processor, and a home folder is often shared by several kinds.
    setup = [torch.__version__, deepspeed.__file__, deepspeed.__version__, sorted(cpu_features())]
    root = Path(os.environ.get(_FOLDER_VARIABLE) or cache_folder() / "kernels" / fingerprint(setup))
    # pip puts ninja beside Python. It must be that one whether or not the environment is
    # activated, because another version of ninja would build everything again.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ.get("PATH", "")])
    with ExitStack() as undo:
        override(os.environ, undo, PATH=path, **{_FOLDER_VARIABLE: str(root)})
        yield root


def _missing_tool(op: str) -> str | None:
    compiler = os.environ.get("CXX", "c++")
    if _version_of(*compiler.split()) is None:
        return f"the C++ compiler {compiler} does not run; install g++ or set CXX"
    if not shutil.which("ninja"):
        return "ninja is missing; run `pip install ninja`"
    if op == "AsyncIO" and not ctypes.util.find_library("aio"):
        return "libaio is missing; install libaio-dev"
    if op.startswith("Fused") and torch.cuda.is_available() and torch.version.cuda:
        nvcc = _version_of(str(Path(cpp_extension.CUDA_HOME or "", "bin", "nvcc")))
        return cuda_mismatch(nvcc, torch.version.cuda)
    return None


def cuda_mismatch(nvcc_banner: str | None, torch_cuda: str) -> str | None:
    release = re.search(r"release ((\d+)\.\d+)", nvcc_banner or "")
    if release and release[2] == torch_cuda.partition(".")[0]:
        return None
    found = f"nvcc is from CUDA {release[1]}" if release else "nvcc is missing"
    return f"{found}, and torch needs CUDA {torch_cuda}; point CUDA_HOME at that toolkit"


def _version_of(*program: str) -> str | None:
    try:
        return subprocess.check_output([*program, "--version"], stderr=subprocess.PIPE, text=True)
    except (OSError, subprocess.CalledProcessError):
        return None
