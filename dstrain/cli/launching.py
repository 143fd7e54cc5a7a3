"""What the commands that run on several ranks share."""

import argparse
import os
from collections.abc import Callable, Sequence

from dstrain.config.flags import Parser, count_up_to
from dstrain.config.options import RunConfig
from dstrain.core import limits
from dstrain.core.distributed.environment import SUPERVISED, find_launcher, is_launched
from dstrain.core.distributed.supervisor import supervise
from dstrain.core.errors import UserError


def run_on_ranks(
    parser: Parser, arguments: Sequence[str], work: Callable[[RunConfig, argparse.Namespace], int]
) -> int:
    """Do the command's work as a rank, or start the ranks that `--nproc` asks for."""
    parser.add_argument(
        "--nproc",
        type=count_up_to(limits.PROCESSES),
        metavar="N",
        help="Start N ranks on this machine.",
    )
    parser.add_run_options()
    find_launcher()
    try:
        config, own = parser.parse_run(arguments)
        if own.nproc and is_launched() and SUPERVISED not in os.environ:
            raise UserError("--nproc starts ranks, but a launcher already has\nLeave --nproc out.")
    except UserError:
        if is_launched():  # so that the mistake is reported once, not once for each rank
            from dstrain.core.distributed.ranks import join

            join()
        raise
    if own.nproc and own.nproc > 1 and not is_launched():
        return supervise([parser.command, *arguments], own.nproc)
    return work(config, own)
