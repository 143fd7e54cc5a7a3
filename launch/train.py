"""`dstrain train` as a script, for the `deepspeed` and `torchrun` launchers."""

import sys

from dstrain.cli import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
