"""Train a model, or resume the run in --output_dir. With neither a model nor data, run the demo."""

import argparse
from collections.abc import Sequence

import dstrain
from dstrain.cli import EXIT_UNFINISHED
from dstrain.cli.launching import run_on_ranks
from dstrain.config.flags import Parser
from dstrain.config.options import RunConfig


def run(arguments: Sequence[str]) -> int:
    return run_on_ranks(Parser("train", __doc__), arguments, _train)


def _train(config: RunConfig, _: argparse.Namespace) -> int:
    return EXIT_UNFINISHED if dstrain.train(config).interruption else 0
