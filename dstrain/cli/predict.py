"""Write a JSON line for each row, in order, with the model's prediction.

Given a run, it takes the run's model and evaluation rows. --model_name_or_path and --dataset name
others.
"""

import argparse
from collections.abc import Sequence

import dstrain
from dstrain.cli.launching import run_on_ranks
from dstrain.config.flags import Parser
from dstrain.config.options import RunConfig
from dstrain.core.logs.messages import say


def run(arguments: Sequence[str]) -> int:
    parser = Parser("predict", __doc__, takes_folder=True)
    parser.add_argument("--output", required=True, metavar="FILE", help="The file to write.")
    return run_on_ranks(parser, arguments, _predict)


def _predict(_: RunConfig, own: argparse.Namespace) -> int:
    file = dstrain.predict(own.run_file, output=own.output, **own.flags)
    say(f"The predictions are in {file}.")
    return 0
