"""Score a run's model on its evaluation rows, or --model_name_or_path on --eval_dataset."""

import argparse
import contextlib
import json
import math
import sys

import dstrain
from dstrain.cli.launching import add_launch_options
from dstrain.config.flags import Parser
from dstrain.config.options import RunConfig
from dstrain.core.logs.messages import say


def parser() -> Parser:
    parser = Parser("eval", __doc__, takes_folder=True)
    parser.add_argument("--json", action="store_true", help="Print JSON and nothing else.")
    return add_launch_options(parser)


def run(_: RunConfig, args: argparse.Namespace) -> int:
    with contextlib.redirect_stdout(sys.stderr if args.json else sys.stdout):
        metrics = dstrain.evaluate(args.run_file, **args.flags)
    if args.json:
        say(json.dumps({key: x if math.isfinite(x) else None for key, x in metrics.items()}))
    else:
        width = max(map(len, metrics))
        say("\n".join(f"{name:{width}}  {value:.4f}" for name, value in metrics.items()))
    return 0
