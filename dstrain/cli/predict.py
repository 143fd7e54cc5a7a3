"""Write a JSON line for each row, in order, with the model's prediction.

Given a run, it takes the run's model and evaluation rows. --model_name_or_path and --dataset name
others.
"""

import argparse

import dstrain
from dstrain.cli.launching import add_launch_options
from dstrain.config.flags import Parser
from dstrain.config.options import RunConfig
from dstrain.core.logs.messages import say


def parser() -> Parser:
    parser = Parser("predict", __doc__, takes_folder=True)
    parser.add_argument("--output", required=True, metavar="FILE", help="The file to write.")
    return add_launch_options(parser)


def run(_: RunConfig, args: argparse.Namespace) -> int:
    file = dstrain.predict(args.run_file, output=args.output, **args.flags)
    say(f"The predictions are in {file}.")
    return 0
