"""Print a script that completes dstrain's commands, options and their choices in your shell.

For bash: `source <(dstrain completion bash)`.
"""

import argparse
import importlib
from collections.abc import Sequence

from dstrain import cli
from dstrain.config.ds.reading import shipped_configs
from dstrain.config.flags import Parser

_Grammar = dict[str, dict[str, list[str]]]  # command -> flag -> choices
_BASH = """\
_dstrain() {{
  local word=${{COMP_WORDS[COMP_CWORD]}} before=${{COMP_WORDS[COMP_CWORD-1]}} offers=
  if [[ $COMP_CWORD == 1 ]]; then
    offers="{commands} --help --version"
  elif [[ $word == -* ]]; then
    case ${{COMP_WORDS[1]}} in
{flags}
    esac
  else
    case "${{COMP_WORDS[1]}} $before" in
{choices}
    esac
  fi
  COMPREPLY=($(compgen -W "$offers" -- "$word"))
}}
complete -o default -F _dstrain dstrain"""
_ZSH_START = """\
(( $+functions[compdef] )) || { autoload -U compinit && compinit }
autoload -U bashcompinit && bashcompinit"""


def parser() -> Parser:
    parser = Parser("completion", __doc__)
    parser.add_argument("shell", choices=_SHELLS)
    return parser


def run(arguments: Sequence[str]) -> int:
    write = _SHELLS[parser().parse_args(arguments).shell]
    print(write({command: _flags_of(command) for command in cli._COMMANDS}))
    return 0


def _flags_of(command: str) -> dict[str, list[str]]:
    """Return the choices of each long flag that `--help` lists, in the order of that list."""
    groups = importlib.import_module(f"dstrain.cli.{command}").parser()._action_groups
    flags = {}
    for action in (action for group in groups for action in group._group_actions):
        metavar = action.metavar or ""  # It spells the choices, as in "fp32|bf16|fp16".
        for flag in action.option_strings:
            if flag.startswith("--") and action.help != argparse.SUPPRESS:
                flags[flag] = metavar.split("|") if "|" in metavar else []
    if "--ds_config" in flags:
        flags["--ds_config"] = flags["--deepspeed"] = [*shipped_configs(), "auto"]
    return flags


def _bash(grammar: _Grammar) -> str:
    flags = (f'      {name}) offers="{" ".join(own)}" ;;' for name, own in grammar.items())
    choices = (
        f'      "{name} {flag}") offers="{" ".join(values)}" ;;'
        for name, own in (grammar | {"completion": {"completion": list(_SHELLS)}}).items()
        for flag, values in own.items()
        if values
    )
    return _BASH.format(
        commands=" ".join(grammar), flags="\n".join(flags), choices="\n".join(choices)
    )


def _zsh(grammar: _Grammar) -> str:
    return f"{_ZSH_START}\n{_bash(grammar)}"


def _fish(grammar: _Grammar) -> str:
    rules = [
        f"-n __fish_use_subcommand -f -a '{' '.join(grammar)}'",
        f"-n '__fish_seen_subcommand_from completion' -f -a '{' '.join(_SHELLS)}'",
    ]
    for name, own in grammar.items():
        for flag, values in own.items():
            offers = f" -r -a '{' '.join(values)}'" if values else ""
            rules.append(f"-n '__fish_seen_subcommand_from {name}' -l {flag[2:]}{offers}")
    return "\n".join(f"complete -c dstrain {rule}" for rule in rules)


_SHELLS = {"bash": _bash, "zsh": _zsh, "fish": _fish}
