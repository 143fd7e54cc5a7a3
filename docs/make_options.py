"""Prints docs/options.md from RunConfig. Run `make docs/options.md`."""

import itertools

from dstrain.config.flags import describe
from dstrain.config.options import RunConfig, declared
from dstrain.config.spellings import ALIASES
from dstrain.config.traits import Trait

INTRODUCTION = """\
# Options

<!-- Made by `make docs/options.md`; edit dstrain/config/options.py instead. -->

All commands but `export` and `report` take a run file (YAML or JSON), then flags, which win over
it. `dstrain.train` and `dstrain.RunConfig` take the same names as keywords. A boolean is `--flag`,
`--flag true` or `--flag false`. A list has commas between its items. Paths are relative to the
working directory. An unknown option is refused, and so is one that the others leave no effect.

Each option decides the **result**, the **layout** or the **output**. A resume refuses a changed
result option and accepts the others.

The run file may also be [one of Axolotl, LLaMA-Factory or TRL](moving.md).

`--bf16` and `--fp16` stand for `--precision`. `--assistant_only_loss false` and
`--completion_only_loss false` stand for `--train_on all`."""


def page() -> str:
    lines = [INTRODUCTION]
    for group, names in itertools.groupby(RunConfig.model_fields, lambda n: declared(n, "group")):
        lines += ["", f"## {group}", "", "| Option | Decides | Meaning |", "|---|---|---|"]
        for name in names:
            spellings = [name, *(alias for alias, meant in ALIASES.items() if meant == name)]
            meaning = describe(name).replace("<", "&lt;").replace("*", r"\*")
            option = ", ".join(f"`{spelling}`" for spelling in spellings)
            decides = str(Trait(declared(name, "traits") & Trait.DECIDES).name).lower()
            lines.append(f"| {option} | {decides} | {meaning} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
