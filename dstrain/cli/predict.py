"""Write a JSON line for each row of --dataset, in order, with the model's prediction."""

import argparse
from collections.abc import Sequence

import dstrain
from dstrain.cli.ranks import run_on_ranks
from dstrain.config.flags import Parser
from dstrain.config.options import RunConfig
from dstrain.messages import say


def run(arguments: Sequence[str]) -> int:
    parser = Parser("predict", __doc__)
    parser.add_argument("--output", required=True, metavar="FILE", help="The file to write.")
    return run_on_ranks(parser, arguments, _predict)


def _predict(config: RunConfig, own: argparse.Namespace) -> int:
    say(f"The predictions are in {dstrain.predict(config, output=own.output)}.")
    return 0
