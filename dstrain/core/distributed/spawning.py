"""`dstrain.spawn` runs a function on several ranks of this machine.

The ranks are new interpreters that get the function by value. So the caller's script is not run
again, and a function from a notebook works.
"""

import os
import pickle
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import cloudpickle

from dstrain.core.distributed.environment import is_launched
from dstrain.core.distributed.supervisor import run_ranks
from dstrain.core.errors import UserError, first_line

T = TypeVar("T")
_START = "from dstrain.core.distributed.spawning import _serve; _serve()"


def spawn(
    function: Callable[..., T],
    nproc: int | None = None,
    args: Sequence[Any] = (),
    *,
    port: int | None = None,
    devices: Sequence[int] | None = None,
) -> list[T]:
    """Call `function(*args)` on several ranks of this machine, and return the results by rank.

    If it raises on one rank, all ranks are ended and that exception is raised here.

    Args:
        function: What each rank calls once it has joined the process group. It is sent with
            cloudpickle, as are its arguments and its result.
        nproc: The number of ranks. By default there is one for each of `devices`.
        args: The function's positional arguments.
        port: The rendezvous port. By default a free one is chosen.
        devices: A GPU index for each rank, or `[]` to run on the CPU.

    Example:
        >>> dstrain.spawn(lambda: dstrain.World().rank, nproc=2)
        [0, 1]
    """
    if is_launched():
        raise UserError("spawn starts ranks, but a launcher already has\nCall the function itself.")
    count = nproc or len(devices or ())
    if count < 1 or (devices and len(set(devices)) != count):
        raise UserError("spawn needs one rank or more\nGive nproc, or a device for each rank.")
    try:
        call = cloudpickle.dumps((function, args))
    except (TypeError, pickle.PicklingError) as error:
        raise UserError(
            f"the function cannot be sent to other processes: {first_line(error)}\n"
            "Make that object inside the function."
        ) from None
    variables = {"PYTHONPATH": os.pathsep.join(path or "." for path in sys.path)}
    if devices is not None:
        variables["CUDA_VISIBLE_DEVICES"] = _visible(devices)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "call").write_bytes(call)
        status = run_ranks([sys.executable, "-c", _START, name], count, port, **variables)
        if failures := sorted(folder.glob("failed-*")):
            raise pickle.loads(failures[0].read_bytes())
        results = [folder / f"result-{rank}" for rank in range(count)]
        if missing := [rank for rank, file in enumerate(results) if not file.exists()]:
            raise ChildProcessError(f"rank {missing[0]} left no result; the status is {status}")
        return [pickle.loads(file.read_bytes()) for file in results]


def _visible(devices: Sequence[int]) -> str:
    """Return CUDA_VISIBLE_DEVICES for these indices into the GPUs that this process sees."""
    import torch

    count, seen = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    if absent := [device for device in devices if not 0 <= device < count]:
        raise UserError(f"there is no GPU {absent[0]}, since {count} are visible\nFix `devices`.")
    return ",".join(seen.split(",")[device] if seen else str(device) for device in devices)


def _serve() -> None:
    from dstrain.core.distributed.failure import pickle_error, propagate_errors
    from dstrain.core.distributed.hardware import share_cores
    from dstrain.core.distributed.ranks import join

    folder, rank = Path(sys.argv[1]), int(os.environ["RANK"])
    try:
        with propagate_errors(join()):
            share_cores(join().local.local_size)
            function, args = pickle.loads((folder / "call").read_bytes())
            (folder / f"result-{rank}").write_bytes(cloudpickle.dumps(function(*args)))
            join().gather(None)  # Rank 0 hosts the store, so it must not exit first.
    except Exception as error:
        (folder / f"draft.{rank}").write_bytes(pickle_error(error, rank))
        (folder / f"draft.{rank}").rename(folder / f"failed-{time.time_ns()}")
        sys.exit(1)
