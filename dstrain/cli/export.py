"""Turn a checkpoint into a folder that `from_pretrained` loads, in one process."""

import argparse
import re
from collections.abc import Sequence

import dstrain
from dstrain.config.flags import Parser
from dstrain.core.logs.messages import say


def parser() -> Parser:
    parser = Parser("export", __doc__)
    parser.add_argument(
        "checkpoint", help="A checkpoint, also a Trainer's; an output folder, or its `best`."
    )
    parser.add_argument("out", help="The folder to write.")
    parser.add_argument(
        "--dtype", type=str.lower, metavar="fp32|bf16|fp16", help="Default: as trained."
    )
    parser.add_argument(
        "--max_shard_size", type=_size, default="2GB", metavar="SIZE", help="Default: 2GB."
    )
    parser.add_argument("--merge", action="store_true", help="Add a LoRA adapter into its model.")
    parser.add_argument(
        "--merge_into",
        type=str.lower,
        metavar="dequantised|original",
        help="For QLoRA: the base as it was in training (the default), or unquantised.",
    )
    parser.add_argument(
        "--base_model", metavar="FOLDER", help="The base to merge into, if it has moved."
    )
    return parser


def run(arguments: Sequence[str]) -> int:
    args = parser().parse_args(arguments)
    dstrain.export(
        args.checkpoint,
        args.out,
        dtype=args.dtype,
        max_shard_bytes=args.max_shard_size,
        merge=args.merge,
        merge_into=args.merge_into,
        base_model=args.base_model,
    )
    say(f"The model is in {args.out}.")
    return 0


def _size(text: str) -> int:
    size = re.fullmatch(r"(\d+(?:\.\d+)?) ?([kmgt]?)(i?)b?", text.lower())
    if not size:
        raise argparse.ArgumentTypeError(f"{text!r} should be a size such as 500MB or 2GiB")
    return int(float(size[1]) * (1024 if size[3] else 1000) ** " kmgt".index(size[2] or " "))
