"""Prints docs/run-files.md from the dialects' tables. Run `make docs/run-files.md`."""

from collections import defaultdict
from collections.abc import Iterator

from dstrain.config.dialects import (
    axolotl_data,
    llamafactory_data,
    llamafactory_v1,
    training_arguments,
)
from dstrain.config.dialects.recognising import DIALECTS
from dstrain.config.dialects.table import NoEffect, Refused, Renamed, Ruled, Table

INTRODUCTION = """\
# The keys of other trainers' run files

<!-- Made by `make docs/run-files.md`; edit dstrain/config/dialects/ instead. -->

[Moving over](moving.md) says how these files are used. Each key is of one of three kinds. It is
**translated** into options. Or it has **no effect** on what is learnt, and is listed in a notice.
Or it is **refused**, unless it is off or has its default, because dstrain cannot follow it. A `*`
stands for any text. Any [option](options.md) of dstrain's own may be added to such a file."""


def tables(keys: Table) -> Iterator[str]:
    kinds: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, key in keys.items():
        match key:
            case Renamed(option, tasks):
                text = "The same name" if option == name else f"`--{option}`"
                kinds["Becomes"][text + f", for {', '.join(tasks)}" * bool(tasks)].append(name)
            case Ruled(becomes):
                kinds["Becomes"][becomes].append(name)
            case NoEffect(topic):
                kinds["No effect"][topic].append(name)
            case Refused(why):
                kinds["Refused, since"][why].append(name)
    for heading, rows in kinds.items():
        yield f"\n| Keys | {heading} |\n|---|---|"
        for text, names in rows.items():
            yield f"| {', '.join(f'`{name}`' for name in names)} | {text} |"


def page() -> Iterator[str]:
    yield INTRODUCTION
    yield "\n## TrainingArguments\n\nTRL and LLaMA-Factory take these as well as their own."
    yield from tables(shared := training_arguments.KEYS)
    entries = {"axolotl": axolotl_data.ENTRY, "llamafactory": llamafactory_data.ENTRY}
    entries |= {"llamafactoryv1": llamafactory_v1.ENTRY}
    for name, dialect in DIALECTS.items():
        defaults = (f"`{key}: {str(value).lower()}`" for key, value in dialect.defaults.items())
        yield f"\n## {dialect.title}\n\nWhere the file is silent: {', '.join(defaults)}."
        inherits = shared.keys() <= dialect.keys.keys()
        yield from tables({k: v for k, v in dialect.keys.items() if not (inherits and k in shared)})
        if name in entries:
            yield f"\n### {dialect.title}'s data set entries"
            yield from tables(entries[name])
        if name == "axolotl":
            types = ", ".join(f"`{kind}`" for kind in axolotl_data.TYPES if kind)
            yield (
                f"\n`type` may be {types}; a mapping of fields and formats; or, for pairs and KTO, "
                "`chatml.*` and `llama3.*`."
            )


if __name__ == "__main__":
    print("\n".join(page()))
