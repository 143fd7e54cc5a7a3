"""Take a few steps of a run beside a plain reference. The exit status is 0 only if they agree."""

import argparse
import contextlib
import json
import sys
import textwrap
from collections.abc import Sequence
from dataclasses import asdict, astuple

from dstrain.cli.launching import run_on_ranks
from dstrain.config.flags import Parser, count_up_to
from dstrain.config.options import RunConfig
from dstrain.core import limits
from dstrain.core.logs.messages import one_line, say
from dstrain.workflows.check.findings import CheckResult

EXIT_FAILED = 1


def run(arguments: Sequence[str]) -> int:
    parser = Parser("check", __doc__)
    parser.add_argument(
        "--layers",
        type=count_up_to(limits.COUNT),
        metavar="N",
        help="Keep this many of the model's layers. Default: as many as the reference can take.",
    )
    parser.add_argument("--json", action="store_true", help="Print JSON and nothing else.")
    return run_on_ranks(parser, arguments, _check)


def _check(config: RunConfig, own: argparse.Namespace) -> int:
    from dstrain.core.distributed.ranks import join
    from dstrain.workflows.check.run import check

    with contextlib.redirect_stdout(sys.stderr if own.json else sys.stdout):
        result = check(config, layers=own.layers)
    say(json.dumps({"passed": result.passed, **asdict(result)}) if own.json else _table(result))
    join().gather(None)  # a launcher ends rank 0 as soon as another leaves with a failure
    return 0 if result.passed else EXIT_FAILED


def _table(result: CheckResult) -> str:
    rows = [("Check", "Result", "Detail"), *map(astuple, result.findings)]
    lines = [
        textwrap.fill(
            one_line(detail),
            100,
            initial_indent=f"{name:14}{verdict:8}",
            subsequent_indent=" " * 22,
            break_long_words=False,
            break_on_hyphens=False,
        )
        for name, verdict, detail in rows
    ]
    failed = ", ".join(finding.name for finding in result.failures)
    verdict = f"Failed: {failed}." if failed else "The run agrees with the reference."
    return "\n".join(["", *lines, "", *(f"Note: {note}." for note in result.notes), verdict])
