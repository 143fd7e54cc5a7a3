"""Print the dstrain run file that does what a run file of Axolotl, LLaMA-Factory or TRL does."""

from collections.abc import Sequence
from typing import Any

import yaml

from dstrain.config.flags import Parser
from dstrain.config.options import RunConfig
from dstrain.core.errors import UserError


def parser() -> Parser:
    parser = Parser("convert", __doc__)
    parser.add_run_options()
    return parser


def run(arguments: Sequence[str]) -> int:
    config, args = parser().parse_run(arguments, prefers_trl=True)
    if not args.run_file:
        raise UserError("convert needs a run file\nName one of Axolotl, LLaMA-Factory or TRL.")
    values = config.as_json()
    options = {name: values[name] for name in RunConfig.model_fields if config.is_given(name)}
    print(
        yaml.dump(options, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=100), end=""
    )
    return 0


class _Dumper(yaml.SafeDumper):
    def represent_list(self, items: Any) -> Any:
        is_flat = not any(isinstance(item, dict | list) for item in items)
        return self.represent_sequence("tag:yaml.org,2002:seq", items, flow_style=is_flat)

    def represent_str(self, text: str) -> Any:
        return self.represent_scalar("tag:yaml.org,2002:str", text, "|" if "\n" in text else None)


_Dumper.add_representer(list, _Dumper.represent_list)
_Dumper.add_representer(str, _Dumper.represent_str)
