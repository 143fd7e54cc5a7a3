"""Train a model, or resume the run in --output_dir. With neither a model nor data, run the demo."""

import argparse

import dstrain
from dstrain.cli import EXIT_UNFINISHED
from dstrain.cli.launching import add_launch_options
from dstrain.config.flags import Parser
from dstrain.config.options import RunConfig


def parser() -> Parser:
    return add_launch_options(Parser("train", __doc__))


def run(config: RunConfig, _: argparse.Namespace) -> int:
    return EXIT_UNFINISHED if dstrain.train(config).interruption else 0
