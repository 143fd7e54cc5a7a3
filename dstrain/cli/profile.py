"""Take a few steps of a run, and show where their time and memory go. Nothing is saved."""

import argparse
import contextlib
import json
import sys
import textwrap
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING

from dstrain.cli.launching import add_launch_options
from dstrain.config.flags import Parser, count_up_to
from dstrain.config.options import RunConfig
from dstrain.config.planning.breakdown import size
from dstrain.core import limits
from dstrain.core.logs.messages import say, say_table

if TYPE_CHECKING:
    from dstrain.workflows.profile.findings import Profile

_TITLES = {"data": "data wait", "idle": "idle ranks"}
_NAME_WIDTH = 60


def parser() -> Parser:
    parser = Parser("profile", __doc__)
    for flag, default, text in (
        ("--steps", 2, "Time this many steps, and trace as many more. Default: %(default)s."),
        ("--top", 10, "List this many operators. Default: %(default)s."),
    ):
        count = count_up_to(limits.COUNT)
        parser.add_argument(flag, type=count, default=default, metavar="N", help=text)
    parser.add_argument(
        "--trace",
        default="dstrain-trace.json",
        metavar="FILE",
        help="The trace for Perfetto; .gz compresses it. Default: %(default)s.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON and nothing else.")
    return add_launch_options(parser)


def run(config: RunConfig, args: argparse.Namespace) -> int:
    from dstrain.workflows.profile.run import profile

    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        found = profile(config, steps=args.steps, trace=args.trace)
    if args.json:
        say(json.dumps({"seconds": found.seconds, **asdict(found)}, default=str))
    else:
        show(found, args.top)
    return 0


def show(found: "Profile", top: int) -> None:
    """Print a profile as tables, with its `top` operators by time and by memory."""
    mfu = f", {found.utilisation:.0%} MFU" if found.utilisation else ""
    duration = timedelta(seconds=round(found.step_seconds * found.total_steps))
    say(
        f"\nA step takes {found.step_seconds:.3f} s: {found.tokens_per_second:,.0f} tokens/s"
        f"{mfu}, peak memory {size(found.peak_bytes)} a rank.\n"
        f"The run's {found.total_steps:,} steps would take about {duration}.\n"
    )
    _show_parts(found)
    _show_operators(found, top)
    say("\nAdvice")
    for text in found.advice:
        say(textwrap.fill(f"- {text}", 100, subsequent_indent="  ", break_on_hyphens=False))
    say(f"\nThe trace is in {found.trace}. Open it at https://ui.perfetto.dev.")


def _show_parts(found: "Profile") -> None:
    has_peers, rows = len(found.ranks) > 1, []
    for part, seconds in found.seconds.items():
        by_rank = sorted((times[part], rank) for rank, times in enumerate(found.ranks))
        ends = [f"{value:.3f} (rank {rank})" for value, rank in (by_rank[0], by_rank[-1])]
        share = f"{found.shares[part]:.1%}"
        rows.append([_TITLES.get(part, part), f"{seconds:.3f}", share, *ends * has_peers])
    total = ["all", f"{sum(found.seconds.values()):.3f}", "", *["", ""] * has_peers]
    header = ["A traced step", "Seconds", "Share", *["Least", "Most"] * has_peers]
    say_table(header, [*rows, total])


def _show_operators(found: "Profile", top: int) -> None:
    total = sum(op.seconds for op in found.operators)
    rows = []
    for op in found.operators[:top]:
        share = f"{op.seconds / total:.1%}"
        rows.append([op.name[:_NAME_WIDTH], f"{op.seconds:.3f}", share, f"{op.calls:,.0f}"])
    say("")
    say_table(["Top operators by time", "Seconds", "Share", "Calls"], rows)
    largest = sorted(found.operators, key=lambda op: (-op.bytes_at_peak, -op.allocated_bytes))
    rows = [
        [op.name[:_NAME_WIDTH], size(op.bytes_at_peak), size(op.allocated_bytes)]
        for op in largest[:top]
        if op.allocated_bytes
    ]
    say("")
    say_table(["Top operators by memory", "Held at the peak", "Allocated in a step"], rows)
