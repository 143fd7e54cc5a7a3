"""This package is the command line. A command imports torch only when it needs it.

Each command is a module with `parser()` and `run(arguments)`. A command that runs on several ranks
has `run(config, args)` instead, which `launching.launch` calls on each rank.
"""

import importlib
import io
import os
import sys
import time
from collections.abc import Sequence
from datetime import timedelta

import dstrain
from dstrain.core.distributed.environment import EXIT_RANK_LOST, RankLost
from dstrain.core.errors import UserError, suggest

EXIT_MISTAKE = 2
EXIT_UNFINISHED = 75  # EX_TEMPFAIL: saved, and to be run again
EXIT_CANCELLED = 130

_COMMANDS = {
    "train": "Train a model, or resume the run in --output_dir",
    "plan": "Show whether a run will fit, and how it will be laid out",
    "data": "Show what would be trained on",
    "check": "Take a few steps beside a plain reference, to see that the run is right",
    "profile": "Show where a step's time and memory go",
    "eval": "Score a run's model, or any other, on evaluation rows",
    "predict": "Generate or classify for each row",
    "chat": "Talk to a model, an adapter, a checkpoint or a run's result",
    "export": "Turn a checkpoint into a Hugging Face folder",
    "convert": "Print the dstrain run file for one of Axolotl, LLaMA-Factory or TRL",
    "report": "Plot one run or several on an HTML page",
    "completion": "Print a script that completes commands and options in your shell",
}
_MULTI_RANK = ("train", "check", "profile", "eval", "predict")
_ONLY_PRINT = ("plan", "data", "chat", "convert", "completion")
# `dstrain sft` and its like take the arguments of `trl sft`.
_TRL_COMMANDS = {"sft": "causal_lm", "dpo": "dpo", "kto": "kto", "reward": "reward", "grpo": "grpo"}
_COMMAND_LIST = "\n".join(f"  {name:12}{purpose}" for name, purpose in _COMMANDS.items())
_HELP = f"""\
usage: dstrain COMMAND [RUN_FILE] [--option VALUE ...]

{_COMMAND_LIST}

{", ".join(_TRL_COMMANDS)} train too, and take the arguments of TRL's commands.
`dstrain COMMAND --help` lists a command's options.
`dstrain --version` prints the version."""


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command that `arguments`, or else `sys.argv`, names. Return the exit status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The locale may be ASCII.
    words = list(sys.argv[1:] if arguments is None else arguments)
    # The deepspeed launcher puts --local_rank=N before everything else.
    while words and words[0].replace("-", "_").startswith("__local_rank"):
        words = words[1 if "=" in words[0] else 2 :]
    if not words or words[0] in ("-h", "--help"):
        print(_HELP)
        return 0
    if words[0] == "--version":
        print(f"dstrain {dstrain.__version__}")
        return 0
    try:
        return _run(words[0], words[1:])
    except RankLost as error:  # The ranks can no longer agree on which of them prints it.
        print(f"error: {error}", file=sys.stderr, flush=True)
        return EXIT_RANK_LOST
    except UserError as error:
        _report(error)
        return EXIT_MISTAKE
    except KeyboardInterrupt:
        return EXIT_CANCELLED
    except BrokenPipeError:  # The reader has left, as in `dstrain data --json | head`.
        if words[0] not in _ONLY_PRINT:
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0


def _run(name: str, arguments: Sequence[str]) -> int:
    if name in _TRL_COMMANDS:
        return _run("train", ["--dialect", "trl", "--task", _TRL_COMMANDS[name], *arguments])
    if name not in _COMMANDS:
        raise UserError(f"{name} is not a command; {suggest(name, _COMMANDS)}")
    command = importlib.import_module(f"dstrain.cli.{name}")
    if name not in _MULTI_RANK:
        return command.run(arguments)
    from dstrain.cli.launching import launch

    return launch(command.parser(), arguments, command.run)


def _report(error: UserError) -> None:
    """Print the error on rank 0. The others wait, since a launcher kills all once one exits."""
    torch = sys.modules.get("torch")
    if not (torch and torch.distributed.is_initialized()):
        print(f"error: {error}", file=sys.stderr)
        return
    from dstrain.core.distributed.ranks import join

    try:
        ranks = join()
    except UserError:  # Joining is what failed, and it did so on every rank.
        if torch.distributed.get_rank() == 0:
            print(f"error: {error}", file=sys.stderr, flush=True)
        time.sleep(2)
        return
    if ranks.is_main:
        print(f"error: {error}", file=sys.stderr, flush=True)
    if not ranks.all_arrive(within=timedelta(seconds=10)) and not ranks.is_main:
        print(f"error on rank {ranks.rank}: {error}", file=sys.stderr, flush=True)
