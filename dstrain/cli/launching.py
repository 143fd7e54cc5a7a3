"""Starts the ranks that `--nproc` asks for, or runs a command as one of them."""

import argparse
import contextlib
import os
import sys
from collections.abc import Callable, Sequence

from dstrain.config.flags import Parser, count_up_to
from dstrain.config.options import RunConfig
from dstrain.core import limits
from dstrain.core.distributed.environment import SUPERVISED, find_launcher, is_launched
from dstrain.core.distributed.supervisor import run_ranks
from dstrain.core.errors import UserError
from dstrain.core.logs.messages import muted


def add_launch_options(parser: Parser) -> Parser:
    """Add `--nproc` and the run options to a command's parser, and return the parser."""
    count = count_up_to(limits.PROCESSES)
    parser.add_argument("--nproc", type=count, metavar="N", help="Start N ranks on this machine.")
    parser.add_run_options()
    return parser


def launch(
    parser: Parser, arguments: Sequence[str], run: Callable[[RunConfig, argparse.Namespace], int]
) -> int:
    """Call `run` as a rank, or start ranks that repeat the command. Return the exit status."""
    find_launcher()
    try:
        with muted():  # Its notices are for the process that does the work.
            _, args = parser.parse_run(arguments)
        if args.nproc and is_launched() and SUPERVISED not in os.environ:
            raise UserError("--nproc starts ranks, but a launcher already has\nLeave --nproc out.")
    except UserError:
        if is_launched():  # Join the group, so that only rank 0 reports the mistake.
            from dstrain.core.distributed.ranks import join

            join()
        raise
    if args.nproc and args.nproc > 1 and not is_launched():
        return run_ranks([sys.executable, "-m", "dstrain", parser.command, *arguments], args.nproc)
    with muted() if parser.takes_folder else contextlib.nullcontext():  # These read it again.
        config, args = parser.parse_run(arguments)
    return run(config, args)
