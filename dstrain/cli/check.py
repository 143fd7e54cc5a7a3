"""Take a few steps of a run beside a plain reference. The exit status is 0 only if they agree."""

import argparse
import contextlib
import json
import sys
import textwrap
from dataclasses import asdict, astuple

from dstrain.cli.launching import add_launch_options
from dstrain.config.flags import Parser, count_up_to
from dstrain.config.options import RunConfig
from dstrain.core import limits
from dstrain.core.logs.messages import one_line, say
from dstrain.workflows.check.findings import CheckResult

EXIT_FAILED = 1


def parser() -> Parser:
    parser = Parser("check", __doc__)
    parser.add_argument(
        "--layers",
        type=count_up_to(limits.COUNT),
        metavar="N",
        help="Keep this many of the model's layers. Default: as many as the reference can take.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON and nothing else.")
    return add_launch_options(parser)


def run(config: RunConfig, args: argparse.Namespace) -> int:
    from dstrain.core.distributed.ranks import join
    from dstrain.workflows.check.run import check

    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        result = check(config, layers=args.layers)
    say(json.dumps({"passed": result.passed, **asdict(result)}) if args.json else _table(result))
    join().gather(None)  # Let rank 0 print first: a launcher kills it once another rank fails.
    return 0 if result.passed else EXIT_FAILED


def _table(result: CheckResult) -> str:
    rows = [("Check", "Result", "Detail"), *map(astuple, result.findings)]
    wrapper = textwrap.TextWrapper(100, break_long_words=False, break_on_hyphens=False)
    wrapper.subsequent_indent = " " * 22
    lines = []
    for name, verdict, detail in rows:
        wrapper.initial_indent = f"{name:14}{verdict:8}"
        lines.append(wrapper.fill(one_line(detail)))
    failed = ", ".join(finding.name for finding in result.failures)
    verdict = f"Failed: {failed}." if failed else "The run agrees with the reference."
    return "\n".join(["", *lines, "", *(f"Note: {note}." for note in result.notes), verdict])
