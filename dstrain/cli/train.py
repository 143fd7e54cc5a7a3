"""Train a model, or resume the run in --output_dir. With neither a model nor data, run the demo."""

import contextlib
import os
from collections.abc import Sequence

import dstrain
from dstrain.cli import EXIT_UNFINISHED
from dstrain.config.flags import Parser, positive_integer
from dstrain.distributed.environment import SUPERVISED, find_launcher, is_launched
from dstrain.distributed.supervisor import supervise
from dstrain.errors import UserError


def run(arguments: Sequence[str]) -> int:
    parser = Parser("train", __doc__)
    parser.add_argument(
        "--nproc", type=positive_integer, metavar="N", help="Start N ranks on this machine."
    )
    parser.add_run_options()
    find_launcher()
    launched = is_launched()
    with _failing_together() if launched else contextlib.nullcontext():
        config, own = parser.parse_run(arguments)
        if own.nproc and launched and SUPERVISED not in os.environ:
            raise UserError("--nproc starts ranks, but a launcher already has\nLeave --nproc out.")
    if own.nproc and own.nproc > 1 and not launched:
        return supervise(["train", *arguments], own.nproc)
    return EXIT_UNFINISHED if dstrain.train(config).interruption else 0


def _failing_together() -> contextlib.AbstractContextManager[None]:
    """So that a mistake in the flags is reported once, not once for each rank."""
    from dstrain.distributed.ranks import join

    return join().together()
